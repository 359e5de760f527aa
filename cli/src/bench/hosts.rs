//! `--hosts`: laying a job's ranks out as several hosts on one machine.

use anyhow::{Result, ensure};

/// What the user has asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hosts {
    /// So many hosts, whose sizes differ by at most one rank.
    Count(usize),
    /// The number of ranks of each host.
    Sizes(Vec<usize>),
}

/// Where one rank is.
#[derive(Debug, PartialEq, Eq)]
pub struct Seat {
    pub host: usize,
    pub local_rank: usize,
}

impl Hosts {
    pub fn parse(text: &str) -> Result<Self, String> {
        let number =
            |part: &str| part.trim().parse::<u16>().ok().filter(|&it| it > 0).map(usize::from);
        match text.split(['+', ',']).map(number).collect::<Option<Vec<_>>>().as_deref() {
            Some(&[count]) => Ok(Self::Count(count)),
            Some(sizes) => Ok(Self::Sizes(sizes.to_vec())),
            None => {
                Err("expected a number of hosts such as 4, or their ranks such as 3+1+4".to_owned())
            }
        }
    }

    /// The number of ranks if the user gives none.
    pub fn default_ranks(&self) -> usize {
        match self {
            Self::Count(count) => 2 * count,
            Self::Sizes(sizes) => sizes.iter().sum(),
        }
    }

    /// Returns where `rank` is. Each host has consecutive ranks.
    pub fn seat(&self, rank: usize, ranks: usize) -> Result<Seat> {
        let sizes = match self {
            &Self::Count(count) => {
                ensure!(
                    count <= ranks,
                    "--hosts {count} needs at least as many ranks, and there are {ranks}"
                );
                (0..count).map(|host| ranks / count + usize::from(host < ranks % count)).collect()
            }
            Self::Sizes(sizes) => {
                let sum = self.default_ranks();
                ensure!(sum == ranks, "--hosts lists {sum} ranks, and there are {ranks}");
                sizes.clone()
            }
        };
        let mut seat = Seat { host: 0, local_rank: rank };
        while seat.local_rank >= sizes[seat.host] {
            seat = Seat { host: seat.host + 1, local_rank: seat.local_rank - sizes[seat.host] };
        }
        Ok(seat)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seats(text: &str, ranks: usize) -> Vec<(usize, usize)> {
        let hosts = Hosts::parse(text).unwrap();
        (0..ranks)
            .map(|rank| hosts.seat(rank, ranks).unwrap())
            .map(|it| (it.host, it.local_rank))
            .collect()
    }

    #[test]
    fn hosts_take_consecutive_ranks() {
        assert_eq!(seats("2", 5), [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]);
        for typed in ["2+1+1", "2,1,1", " 2 + 1 + 1 "] {
            assert_eq!(seats(typed, 4), [(0, 0), (0, 1), (1, 0), (2, 0)]);
        }
    }
}
