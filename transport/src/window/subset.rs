//! Telling all ranks which of its host's peers a rank has chosen, in few bytes.

use serde::{Deserialize, Serialize};

/// Some of a rank's candidates. Mostly that is all of them or none, and then this names no rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Subset {
    Only(Vec<usize>),
    AllBut(Vec<usize>),
}

impl Subset {
    /// Returns those of `candidates` for which `is_member` holds.
    pub fn new(
        candidates: impl IntoIterator<Item = usize>,
        is_member: impl Fn(usize) -> bool,
    ) -> Self {
        let (members, others): (Vec<_>, Vec<_>) =
            candidates.into_iter().partition(|&rank| is_member(rank));
        if members.len() <= others.len() { Self::Only(members) } else { Self::AllBut(others) }
    }

    /// Whether `candidate`, which must be one of the candidates, is a member.
    pub fn contains(&self, candidate: usize) -> bool {
        match self {
            Self::Only(members) => members.contains(&candidate),
            Self::AllBut(others) => !others.contains(&candidate),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shorter_list_is_sent_and_means_the_same() {
        for count in 0..=128 {
            let subset = Subset::new(0..128, |rank| rank < count);
            assert!((0..128).all(|rank| subset.contains(rank) == (rank < count)));
            assert_eq!(postcard::to_stdvec(&subset).unwrap().len(), 2 + count.min(128 - count));
        }
    }
}
