//! The all-reduce in the calling thread: the steps of `all_reduce.cu`, for one stripe.

use genever_transport::{Buffer, Group, Place, Poster, QueueOptions, Result, Window};

use crate::plan::{Plan, Vectors};

const SCATTERED: usize = 0;
const GATHERED: usize = 1;

#[derive(Debug)]
pub struct Runner {
    poster: Poster,
    rank: usize,
    ranks: usize,
    round: u64,
}

impl Runner {
    pub fn new(group: &Group) -> Result<Self> {
        let poster = Poster::new(group, &QueueOptions { signals: 2, ..QueueOptions::default() })?;
        Ok(Self { poster, rank: group.rank(), ranks: group.ranks(), round: 0 })
    }

    pub fn run(
        &mut self,
        window: &Window,
        memory: &Buffer,
        vectors: Vectors,
        plan: Plan,
    ) -> Result<()> {
        self.round += 1;
        let offset = |vector: usize, owner: usize| {
            (vector + size_of::<f32>() * plan.part_of(owner).start) as u64
        };
        let bytes = |owner: usize| (size_of::<f32>() * plan.part_of(owner).len()) as u64;
        let (rank, length) = (self.rank, plan.part_of(self.rank).len());

        self.exchange(SCATTERED, |peer| {
            (
                window.at(offset(vectors.input, peer)),
                window.at(offset(vectors.scratch, rank)),
                bytes(peer),
            )
        })?;
        let part = |vector, owner| (memory.address() + offset(vector, owner)) as *mut f32;
        // SAFETY: the parts lie in the memory. Peers have finished writing the scratch vector, and write
        // neither it nor our part of the output before they have our sums.
        unsafe {
            let sums = std::slice::from_raw_parts_mut(part(vectors.output, rank), length);
            sums.fill(0.0);
            for from in 0..plan.ranks {
                let terms = part(if from == rank { vectors.input } else { vectors.scratch }, from);
                sums.iter_mut()
                    .zip(std::slice::from_raw_parts(terms, length))
                    .for_each(|(sum, term)| *sum += term);
            }
        }
        let sums = window.at(offset(vectors.output, rank));
        self.exchange(GATHERED, |_| (sums, sums, bytes(rank)))?;
        self.peers().try_for_each(|peer| self.poster.wait(self.poster.flush(0, peer)?))
    }

    /// Starting after this rank, so that not all address the same peer at once.
    fn peers(&self) -> impl Iterator<Item = usize> {
        (1..self.ranks).map(|distance| (self.rank + distance) % self.ranks)
    }

    /// Puts to each peer, then waits until every peer has done the same.
    fn exchange(
        &self,
        signal: usize,
        transfer: impl Fn(usize) -> (Place, Place, u64),
    ) -> Result<()> {
        for peer in self.peers() {
            self.poster.put(0, peer, transfer(peer), Some((self.poster.signal(0, signal)?, 1)))?;
        }
        self.poster.wait_signal(0, signal, self.round * (self.ranks as u64 - 1))
    }
}
