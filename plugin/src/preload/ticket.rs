//! Bounding the scratch memory of a job with many communicators, under `auto`.
//!
//! Short calls, where Genever gains most, need little. So only a few communicators of a GPU get all of
//! `GENEVER_SCRATCH`, and most of those are kept for the network, where long calls gain too.

use parking_lot::Mutex;

/// The scratch memory of a communicator without a ticket.
pub const SMALL_SCRATCH_BYTES: usize = 10 << 20;
/// A GPU's tickets for communicators within a host, and for those that span hosts.
const TICKETS: [usize; 2] = [1, 3];

static TAKEN: Mutex<Vec<(usize, bool)>> = Mutex::new(Vec::new());

/// The right to the full scratch memory. Dropping it gives that back.
pub struct Ticket((usize, bool));

impl Ticket {
    pub fn take(gpu: usize, spans_hosts: bool) -> Option<Self> {
        let (kind, mut taken) = ((gpu, spans_hosts), TAKEN.lock());
        let is_left =
            taken.iter().filter(|&&it| it == kind).count() < TICKETS[usize::from(spans_hosts)];
        is_left.then(|| {
            taken.push(kind);
            Self(kind)
        })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut taken = TAKEN.lock();
        if let Some(index) = taken.iter().position(|&it| it == self.0) {
            taken.swap_remove(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gpu_has_its_own_tickets_and_gets_them_back() {
        let take_all = |gpu, spans_hosts| {
            Vec::from_iter(std::iter::from_fn(|| Ticket::take(gpu, spans_hosts)))
        };
        let mut held = [take_all(0, false), take_all(0, true), take_all(1, true)];
        assert_eq!(held.each_ref().map(Vec::len), [1, 3, 3]);
        held[1].pop();
        assert_eq!(
            [take_all(0, false).len(), take_all(0, true).len(), take_all(1, true).len()],
            [0, 1, 0]
        );
    }
}
