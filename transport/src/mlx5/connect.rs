//! Connecting the queue pairs of a set to those that they face, with enhanced connection establishment (ECE).
//!
//! ECE settles which of the cards' options a connection uses, such as selective repeat. The lower rank offers
//! its card's options, the higher one connects and answers with those that it has taken, and the lower one
//! connects with the answer. All queue pairs of a card make the same offer, so an answer depends only on the offer.

use std::collections::BTreeMap;
use std::time::Instant;

use super::Mlx5Backend;
use super::pairs::QueuePairs;
use crate::error::{Error, Result};

/// What a queue pair is connected to.
#[derive(Clone, Copy)]
pub(super) struct Faced {
    pub peer: usize,
    pub number: u32,
    /// Queue pairs with consecutive turns take different ports of a bond.
    pub turn: usize,
}

/// When to stop trying to resolve the peers' addresses.
#[derive(Clone, Copy)]
pub(super) struct Patience<'a> {
    pub deadline: Option<Instant>,
    pub must_stop: &'a dyn Fn() -> bool,
}

/// A rank's ECE options: its answers, by the offer that they answer. Its own offer is the answer to 0.
pub(super) type Options = BTreeMap<u32, u32>;

/// The other ranks, as the set-up of a group or of a set reaches them.
pub(super) trait Gathering {
    /// Returns every rank's options. If any rank brings an error, all fail.
    fn gather(&mut self, mine: Result<Options>) -> Result<Vec<Options>>;

    fn must_stop(&self) -> bool;
}

/// Connects each queue pair of `set` to the entry of `faced` at its position. Every rank must call this, and it
/// succeeds on all or on none. No attempt to resolve an address is repeated after `deadline`.
pub(super) fn connect_pairs(
    backend: &Mlx5Backend,
    set: &QueuePairs,
    faced: &[Faced],
    deadline: Option<Instant>,
    peers: &mut impl Gathering,
) -> Result<()> {
    let rank = backend.member.rank;
    // Connects the queue pairs for whose peers `asked` gives options, and returns what became of those.
    let connect = |peers: &dyn Gathering, asked: &dyn Fn(usize) -> Result<Option<u32>>| {
        let patience = Patience { deadline, must_stop: &|| peers.must_stop() };
        let mut taken = Options::new();
        for (pair, &Faced { peer, number, turn }) in set.pairs.iter().zip(faced) {
            let Some(ece) = asked(peer)? else { continue };
            let path = backend.path(peer, set.shape.class, patience)?;
            let turn = (peer != rank).then_some(turn as u32);
            taken.insert(ece, pair.connect_with_ece(&path, number, turn, ece)?);
        }
        Ok(taken)
    };
    if !backend.uses_ece {
        let connected = connect(peers, &|_| Ok(Some(0)));
        return peers.gather(connected).map(drop);
    }
    let find = |all: &[Options], peer: usize, offer: u32| {
        let missing = || Error::Internal(format!("rank {peer} has sent no ECE options"));
        all[peer].get(&offer).copied().map(Some).ok_or_else(missing)
    };
    let offer = set.pairs.first().map_or(0, |pair| pair.ece());
    let offers = peers.gather(Ok([(0, offer)].into()))?;
    let answered =
        connect(peers, &|peer| if peer < rank { find(&offers, peer, 0) } else { Ok(None) });
    let answers = peers.gather(answered)?;
    let connected = connect(peers, &|peer| {
        // A connection within one card crosses no network, and needs no options.
        if peer > rank { find(&answers, peer, offer) } else { Ok((peer == rank).then_some(0)) }
    });
    peers.gather(connected).map(drop)
}
