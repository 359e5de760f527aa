//! Sends and receives: the lanes of each pair of ranks, and launches of `kernels/cuda/pairs.cu`.

use std::time::{Duration, Instant};

use genever_kernels::collective::{
    self as kernel, Batch, Direction, INLINE_TRANSFERS, LANES_OF_A_BLOCK, PAIR_COUNTER_BYTES,
    PAIR_SLOTS, PairJob,
};
use genever_transport::{Buffer, Endpoint, Error, Group, Result};
use zerocopy::{FromZeros, IntoBytes};

use crate::plan::Area;
use crate::schedule::Cluster;
use crate::{Request, Transfer};

const MAX_LANES: usize = 16;
/// A pair gets a further lane only while slots stay this long.
const GOOD_SLOT_BYTES: usize = 32 << 10;
const MAX_SLOT_BYTES: usize = 256 << 10;
/// Slots are whole cache lines.
const MIN_SLOT_BYTES: usize = 128;

/// Returns the index of `peer`'s lanes in the area of `rank`, if the two have any. Ranks of one host do, and so do
/// those that are each other's agents, which have queues to each other.
pub fn link(cluster: &Cluster, rank: u32, peer: u32) -> Option<usize> {
    let (host, their_host) = (cluster.host_of(rank), cluster.host_of(peer));
    if host == their_host {
        let (own, theirs) = (cluster.position(rank), cluster.position(peer));
        return (own != theirs).then_some((theirs - u32::from(theirs > own)) as usize);
    }
    let are_agents =
        cluster.agent(their_host, rank, 0) == peer && cluster.agent(host, peer, 0) == rank;
    are_agents.then_some(cluster.widest().len() - 1 + their_host - usize::from(their_host > host))
}

#[derive(Debug)]
pub struct Pairs {
    job: PairJob,
    rank: u32,
    max_blocks: usize,
    /// The transfers of the next launch, as they were asked for and then as the kernel reads them.
    asked: Vec<(usize, kernel::Transfer)>,
    listed: Vec<kernel::Transfer>,
    /// Lists that were too long for the kernel's argument: those of plain launches, and those of graphs.
    overflows: [Vec<Buffer>; 2],
    /// By link: whether this rank has posted a message to it.
    has_posted: Vec<bool>,
    counts: Buffer,
}

impl Pairs {
    /// Returns `None` if the areas have no room for a lane to every link.
    pub fn new(
        group: &Group,
        endpoint: &Endpoint,
        cluster: &Cluster,
        [stored, posted]: [Area; 2],
        max_blocks: usize,
    ) -> Result<Option<Self>> {
        let links = (cluster.widest().len() + cluster.hosts() - 2).max(1);
        let slot_bytes = |lanes: usize| {
            let room =
                (posted.bytes / (links * lanes)).saturating_sub(PAIR_COUNTER_BYTES) / PAIR_SLOTS;
            room.min(MAX_SLOT_BYTES) / MIN_SLOT_BYTES * MIN_SLOT_BYTES
        };
        // A launch may have a list for each link and direction, and one of copies.
        let most_lanes =
            MAX_LANES.min(max_blocks).min(max_blocks * LANES_OF_A_BLOCK / (2 * links + 1));
        let lanes = (1..=most_lanes).rfind(|&lanes| {
            slot_bytes(lanes) >= if lanes > 1 { GOOD_SLOT_BYTES } else { MIN_SLOT_BYTES }
        });
        let Some(lanes) = lanes else { return Ok(None) };
        let counts = group.space().allocate_private(2 * links * lanes * size_of::<u64>())?;
        let mut job =
            PairJob::new(endpoint.device_handle(), stored.for_kernel(), posted.for_kernel());
        (job.counts, job.slot_bytes, job.lanes) =
            (counts.address(), slot_bytes(lanes) as u32, lanes as u32);
        Ok(Some(Self {
            job,
            rank: group.rank() as u32,
            max_blocks,
            asked: Vec::with_capacity(INLINE_TRANSFERS),
            listed: Vec::with_capacity(INLINE_TRANSFERS),
            overflows: Default::default(),
            has_posted: vec![false; links],
            counts,
        }))
    }

    /// Prepares the launch of the sends and receives among `requests`, whose peers must have links or be this
    /// rank. `is_mapped` says which peers the kernel stores to.
    pub fn prepare(
        &mut self,
        cluster: &Cluster,
        requests: &[Request],
        is_mapped: impl Fn(u32) -> bool,
    ) -> Result<()> {
        let rank = self.rank;
        let to_itself = |it: &&Transfer| it.peer == rank as usize;
        let receives = requests
            .iter()
            .filter_map(|it| if let Request::Receive(it) = it { Some(it) } else { None });
        let mut targets = receives.filter(to_itself);
        self.asked.clear();
        for request in requests {
            let (asked, sends) = match request {
                Request::Send(asked) => (asked, true),
                Request::Receive(asked) if !to_itself(&asked) => (asked, false),
                _ => continue,
            };
            let (mut transfer, peer) = (kernel::Transfer::new_zeroed(), asked.peer as u32);
            (transfer.buffer, transfer.bytes, transfer.peer) =
                (asked.address, asked.bytes as u64, peer as u16);
            if let Some((own, theirs)) = link(cluster, rank, peer).zip(link(cluster, peer, rank)) {
                (transfer.link, transfer.their_link) = (own as u16, theirs as u16);
                transfer.direction = if sends { Direction::Send } else { Direction::Receive };
                self.has_posted[own] |= sends && !is_mapped(peer);
            } else {
                let target = targets
                    .next()
                    .filter(|target| target.bytes == asked.bytes)
                    .ok_or_else(|| unmatched(rank))?;
                (transfer.target, transfer.direction) = (target.address, Direction::Copy);
            }
            if asked.bytes > 0 {
                self.asked.push((self.asked.len(), transfer));
            }
        }
        if targets.next().is_some() {
            return Err(unmatched(rank));
        }
        self.list();
        Ok(())
    }

    /// Puts the head of each list first, and links the other transfers behind it.
    fn list(&mut self) {
        let key = |it: &kernel::Transfer| (it.peer, it.direction);
        self.asked.sort_unstable_by_key(|(order, it)| (key(it), *order));
        let lists = || self.asked.chunk_by(|a, b| key(&a.1) == key(&b.1));
        self.listed.clear();
        self.listed.extend(lists().map(|list| list[0].1));
        self.job.lists = self.listed.len() as u32;
        for (mut last, list) in lists().enumerate() {
            for &(_, transfer) in &list[1..] {
                self.listed[last].next = self.listed.len() as u32;
                last = self.listed.len();
                self.listed.push(transfer);
            }
        }
        let longest = self.listed.iter().map(|it| it.bytes).max().unwrap_or(0);
        self.job.used_lanes =
            longest.div_ceil(self.job.slot_bytes.into()).min(self.job.lanes.into()) as u32;
    }

    /// Launches what has been prepared.
    ///
    /// # Safety
    /// The transfers' buffers must be valid whenever the kernel runs.
    pub unsafe fn launch(&mut self, group: &Group, batch: &Batch) -> Result<()> {
        let (mut job, mut inline) = (self.job, &self.listed[..]);
        if inline.len() > INLINE_TRANSFERS {
            let overflow = group.space().allocate_private(inline.as_bytes().len())?;
            overflow.write(0, inline.as_bytes())?;
            (job.overflow, inline) = (overflow.address(), &[]);
            self.overflows[usize::from(batch.is_captured())].push(overflow);
        }
        let blocks = (job.lists * job.used_lanes).min(self.max_blocks as u32);
        if blocks == 0 {
            return Ok(());
        }
        // SAFETY: passed on to the caller. The areas and the lists outlive the launch.
        unsafe { batch.pairs(blocks, &job, inline) }.map_err(Error::from)
    }

    /// Returns true if plain launches have left long lists behind.
    pub fn has_overflows(&self) -> bool {
        !self.overflows[0].is_empty()
    }

    /// Frees those lists. No launch may be running.
    pub fn free_overflows(&mut self) {
        self.overflows[0].clear();
    }

    /// Waits, for at most `timeout`, until the receivers have taken all that was posted to them. They signal each
    /// piece that they take, and would report this rank as lost if it had closed. No launch may be running.
    ///
    /// `read` reads the area of posted messages.
    pub fn wait_for_receivers(
        &self,
        endpoint: &Endpoint,
        timeout: Duration,
        read: impl Fn(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let (lanes, start) = (self.job.lanes as usize, Instant::now());
        let lane_bytes = PAIR_COUNTER_BYTES + PAIR_SLOTS * self.job.slot_bytes as usize;
        for lane in (0..self.has_posted.len() * lanes).filter(|lane| self.has_posted[lane / lanes])
        {
            let (mut sent, mut taken) = (0u64, 0u64);
            self.counts.read(2 * lane * size_of::<u64>(), sent.as_mut_bytes())?;
            while taken < sent && start.elapsed() < timeout {
                endpoint.check()?;
                read(lane * lane_bytes + size_of::<u64>(), taken.as_mut_bytes())?;
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        Ok(())
    }
}

fn unmatched(rank: u32) -> Error {
    Error::Usage(format!(
        "rank {rank}'s sends to itself and its receives from itself must pair up within one group, in number and length"
    ))
}
