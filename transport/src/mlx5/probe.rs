//! The tests that a doorbell, the rings' memory and counters really work.
//!
//! Each rank writes a pattern of the largest MTU to the next rank of its rail and adds to a word there. On a GPU
//! a kernel posts both with the device header's code, so the GPU's stores to the register are what is tried.

use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_gin_abi::mlx5::opcode;
use genever_kernels::channel::Handle;
use genever_kernels::probe::{Probe, Prober};
use genever_rdma::{MemoryOrdering, TrafficClass, ZeroBasedRegion};
use zerocopy::IntoBytes;

use super::connect::{Faced, Gathering, Options, Patience, connect_pairs};
use super::pairs::QueuePairs;
use super::uar::UarPool;
use super::{Mlx5Backend, RingPlace};
use crate::bootstrap::Setup;
use crate::error::{Error, Result};
use crate::memory::{Address, Buffer};
use crate::queue::{Layout, QueueShape, ValueTables};
use crate::topology::ProbePeers;
use crate::wqe::{Place, Slot, WqeBuilder};

const BYTES: usize = 4096;
const SOURCE: usize = 0;
const LANDING: usize = BYTES;
const COUNTER: usize = 2 * BYTES;
/// Adding these carries from one byte to the next, which shows the byte order that the card counts in.
const BEFORE: u64 = 0xff;
const ADDEND: u64 = 1;

/// The two queues of the probe's set.
const TO_NEXT: usize = 0;
const FROM_PREVIOUS: usize = 1;
const DEPTH: usize = 128;

/// What all of a group's probes share.
pub(super) struct DoorbellProbe {
    /// On a GPU: the kernel that posts.
    pub prober: Option<Prober>,
    pub class: TrafficClass,
    pub peers: ProbePeers,
    /// How long the card may take once the requests are posted.
    pub deadline: Duration,
    /// When the probes stop trying to resolve addresses.
    pub resolve_by: Option<Instant>,
}

/// The queue pairs and memory of one probe. The fields are dropped in this order.
struct ProbeResources {
    set: Arc<QueuePairs>,
    region: ZeroBasedRegion,
    memory: Buffer,
}

impl ProbeResources {
    /// The memory is of the kind that holds the group's signals and counters.
    fn new(backend: &Mlx5Backend, uars: &Arc<UarPool>, shape: &QueueShape) -> Result<Self> {
        let memory = backend.common.space.allocate(COUNTER + size_of::<u64>())?;
        memory.write(SOURCE, &pattern(backend.member.rank))?;
        memory.write(COUNTER, BEFORE.as_bytes())?;
        let own = Address { at: memory.address(), kind: memory.kind() };
        // SAFETY: the region is dropped before the memory.
        let region = unsafe {
            backend.register_memory(own, memory.length() as u64, MemoryOrdering::Strict)?
        };
        let set = QueuePairs::new(backend, uars, Layout::V2, shape, &ValueTables::default())?;
        Ok(Self { set, region, memory })
    }
}

fn pattern(rank: usize) -> Vec<u8> {
    (rank..rank + BYTES).map(|index| (index % 251) as u8 + 1).collect()
}

impl DoorbellProbe {
    /// Succeeds on all ranks or on none. Returns where the rings were.
    pub fn run(
        &self,
        setup: &mut Setup,
        backend: &Mlx5Backend,
        uars: Result<&Arc<UarPool>>,
    ) -> Result<RingPlace> {
        let rank = backend.member.rank;
        let ProbePeers { next, previous } = self.peers;
        let resources = uars.and_then(|uars| ProbeResources::new(backend, uars, &self.shape()));
        let offer = |ProbeResources { set, region, .. }: &ProbeResources| {
            (
                [TO_NEXT, FROM_PREVIOUS].map(|position| set.queues[position].number),
                region.remote_key(),
            )
        };
        let offers = setup
            .all_gather("creating queues", resources.as_ref().map(offer).map_err(Clone::clone))?;
        let resources = resources?;

        let face = |peer: usize, position: usize| Faced {
            peer,
            number: offers[peer].0[position],
            turn: rank,
        };
        let faced = [face(next, FROM_PREVIOUS), face(previous, TO_NEXT)];
        connect_pairs(backend, &resources.set, &faced, self.resolve_by, setup)?;
        let proxy = backend.proxy_for(&resources.set);
        if let Some(proxy) = proxy {
            proxy.add(&resources.set);
        }
        let sent = self
            .post(backend, &resources, offers[next].1)
            .and_then(|()| self.wait(setup, &resources.set, TO_NEXT, ["write", "add"], next));
        if let Some(proxy) = proxy {
            proxy.remove(&resources.set);
        }
        setup.agree("the probe", sent)?;
        setup.agree("the probe's check", verify(&resources.memory, previous))?;
        Ok(resources.set.rings.place)
    }

    fn shape(&self) -> QueueShape {
        QueueShape {
            ranks: 2,
            peers: [TO_NEXT, FROM_PREVIOUS].into(),
            contexts: 1,
            depth: DEPTH,
            has_companions: false,
            class: self.class,
        }
    }

    fn post(
        &self,
        backend: &Mlx5Backend,
        ProbeResources { set, region, .. }: &ProbeResources,
        remote_key: u32,
    ) -> Result<()> {
        let (local_key, sink_key) = (region.local_key(), backend.sink_key());
        let Some(prober) = &self.prober else {
            let at = |key, offset: usize| Place { key, offset: offset as u64 };
            let transfer = (at(local_key, SOURCE), at(remote_key, LANDING), BYTES as u64);
            let add = WqeBuilder::add(at(remote_key, COUNTER), ADDEND, sink_key);
            let wqes = WqeBuilder::transfer(opcode::RDMA_WRITE, transfer).chain([add]);
            // SAFETY: without a GPU the set is in host memory, and nobody else has it.
            unsafe { post_on_cpu(set, TO_NEXT, wqes) };
            return Ok(());
        };
        let status = set.uars.space.allocate_pinned(size_of::<u64>())?;
        let timeout_ns = self.deadline.as_nanos() as u64;
        let probe = Probe {
            device: Handle {
                queues: 0,
                status: status.address(),
                timeout_ns,
                contexts: 0,
                signals: 0,
                rank: 0,
                ranks: 0,
            },
            queue: set.structures.address() + set.array.description(TO_NEXT) as u64,
            source: SOURCE as u64,
            landing: LANDING as u64,
            counter: COUNTER as u64,
            addend: ADDEND,
            bytes: BYTES as u32,
            local_key: local_key.into(),
            remote_key: remote_key.into(),
            sink_key: sink_key.into(),
        };
        // SAFETY: the set and the status outlive the kernel.
        unsafe { prober.post(&probe) }.map_err(Error::from)
    }

    /// Proves that a WAIT holds a companion queue back, which counters rely on. The companion is rung first. It
    /// waits for a write of the main queue and adds to the word written. Succeeds on all ranks or on none.
    pub fn try_counters(&self, setup: &mut Setup, backend: &Mlx5Backend) -> Result<()> {
        let outcome = self.count_once(setup, backend);
        setup.agree("the probe of counters", outcome)
    }

    fn count_once(&self, setup: &Setup, backend: &Mlx5Backend) -> Result<()> {
        const MAIN: usize = 0;
        const COMPANION: usize = 1;
        let shape =
            QueueShape { ranks: 1, peers: [0].into(), has_companions: true, ..self.shape() };
        let resources = ProbeResources::new(backend, &backend.for_cpu, &shape)?;
        let ProbeResources { set, region, memory } = &resources;
        let patience = Patience { deadline: self.resolve_by, must_stop: &|| setup.must_stop() };
        let path = backend.path(backend.member.rank, self.class, patience)?;
        set.pairs.iter().try_for_each(|pair| pair.connect(&path, pair.number(), None))?;

        let source = Place { key: region.local_key(), offset: COUNTER as u64 };
        let word = Place { key: region.remote_key(), offset: LANDING as u64 };
        let wait = WqeBuilder::wait(set.queues[MAIN].completion_number, 0);
        let write =
            WqeBuilder::transfer(opcode::RDMA_WRITE, (source, word, size_of::<u64>() as u64));
        // SAFETY: the CPU's sets are in host memory, and nobody else has this one.
        unsafe {
            post_on_cpu(set, COMPANION, [wait, WqeBuilder::add(word, ADDEND, backend.sink_key())]);
            post_on_cpu(set, MAIN, write);
        }
        self.wait(setup, set, COMPANION, ["WAIT", "add"], backend.member.rank)?;
        let mut sum = 0_u64;
        memory.read(LANDING, sum.as_mut_bytes())?;
        if sum != BEFORE + ADDEND {
            return Err(Error::System(
                "the card executed an add before the WAIT ahead of it had ended".into(),
            ));
        }
        Ok(())
    }

    /// Waits for the two `requests` to `peer` of the queue at `position`.
    fn wait(
        &self,
        setup: &Setup,
        set: &QueuePairs,
        position: usize,
        requests: [&str; 2],
        peer: usize,
    ) -> Result<()> {
        let start = Instant::now();
        loop {
            let late = start.elapsed() > self.deadline || setup.must_stop();
            let progress = set.read_progress()?[position];
            let request = requests[usize::from(progress.completed > 0)];
            let outcome = match progress.failure {
                Some(syndrome) => format!("failed: {syndrome}"),
                None if progress.completed == 2 => return Ok(()),
                None if late => format!(
                    "did not complete within {:?}: the card missed its doorbell, cannot reach the rings, or its \
                     packets are dropped",
                    self.deadline
                ),
                None => {
                    std::thread::sleep(Duration::from_micros(200));
                    continue;
                }
            };
            return Err(Error::Remote(format!("the probe's {request} to rank {peer} {outcome}")));
        }
    }
}

impl Gathering for Setup<'_> {
    fn gather(&mut self, mine: Result<Options>) -> Result<Vec<Options>> {
        self.all_gather("connecting queues", mine)
    }

    fn must_stop(&self) -> bool {
        Setup::must_stop(self)
    }
}

/// Posts the first WQEs of the queue at `position`.
///
/// # Safety
/// The set must be in host memory, and the caller's alone.
unsafe fn post_on_cpu(
    set: &QueuePairs,
    position: usize,
    wqes: impl IntoIterator<Item = WqeBuilder>,
) {
    let queue = &set.queues[position];
    for (index, wqe) in (0..).zip(wqes) {
        // SAFETY: passed on to the caller.
        unsafe {
            wqe.write(queue.number, queue.requests, queue.depth, index);
            set.publish(position, index + 1);
        }
    }
}

fn verify(memory: &Buffer, previous: usize) -> Result<()> {
    let (mut landed, mut sum) = (vec![0; BYTES], 0_u64);
    memory.read(LANDING, &mut landed)?;
    memory.read(COUNTER, sum.as_mut_bytes())?;
    if landed != pattern(previous) {
        return Err(Error::System(format!(
            "the probe's write from rank {previous} completed, but its bytes are not in memory \
             (check that PCIe ACS and the IOMMU let the card reach the GPU)"
        )));
    }
    if sum != BEFORE + ADDEND {
        return Err(Error::System(format!(
            "the card does not add in the host's byte order: {BEFORE:#x} + {ADDEND} gave {sum:#x}"
        )));
    }
    Ok(())
}
