//! The test that a doorbell and the rings' memory really work.
//!
//! Each rank writes a pattern of the largest MTU to the next rank and adds to a word there. On a GPU a kernel
//! posts both with the device header's code, so the GPU's stores to the register are what is tried.

use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_gin_abi::mlx5::opcode;
use genever_kernels::channel::Handle;
use genever_kernels::probe::{Probe, Prober};
use genever_rdma::{MemoryOrdering, TrafficClass, ZeroBasedRegion};
use zerocopy::IntoBytes;

use super::bells::Bells;
use super::set::Set;
use super::{Fabric, Meeting, RingPlace};
use crate::error::{Error, Result};
use crate::memory::Buffer;
use crate::queue::{Draft, Layout, Shape, Tables};
use crate::window::{Address, Place};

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
pub(super) struct Trial {
    /// On a GPU.
    pub prober: Option<Prober>,
    pub class: TrafficClass,
    /// How long the card may take once the requests are posted.
    pub deadline: Duration,
}

/// The fields are dropped in this order.
struct Bench {
    set: Arc<Set>,
    region: ZeroBasedRegion,
    memory: Buffer,
}

fn pattern(rank: usize) -> Vec<u8> {
    (rank..rank + BYTES).map(|index| (index % 251) as u8 + 1).collect()
}

impl Trial {
    /// Succeeds on all ranks or on none. Returns where the rings were.
    pub fn run(
        &self,
        meeting: &mut Meeting,
        fabric: &Fabric,
        bells: Result<&Arc<Bells>>,
    ) -> Result<RingPlace> {
        let (rank, ranks) = (fabric.rank, fabric.sites.len());
        let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
        let bench = bells.and_then(|bells| self.prepare(fabric, bells));
        let offer = |Bench { set, region, .. }: &Bench| {
            ([TO_NEXT, FROM_PREVIOUS].map(|place| set.queues[place].number), region.remote_key())
        };
        let offers =
            meeting.share("creating queues", bench.as_ref().map(offer).map_err(Clone::clone))?;
        let bench = bench?;

        let connect = |place: usize, peer: usize, faced: usize| -> Result<()> {
            let path = fabric.path(peer, self.class)?;
            let turn = (peer != rank).then_some(rank as u32);
            Ok(bench.set.pairs[place].connect(&path, offers[peer].0[faced], turn)?)
        };
        let connected = connect(TO_NEXT, next, FROM_PREVIOUS)
            .and_then(|()| connect(FROM_PREVIOUS, previous, TO_NEXT));
        meeting.share("connecting queues", connected)?;
        let _assisting = fabric.assist(&bench.set);
        let sent = self
            .post(fabric, &bench, offers[next].1)
            .and_then(|()| self.wait(meeting, &bench.set, next));
        meeting.share("the probe", sent)?;
        meeting.share("the probe's check", verify(&bench.memory, previous))?;
        Ok(bench.set.rings.place)
    }

    fn prepare(&self, fabric: &Fabric, bells: &Arc<Bells>) -> Result<Bench> {
        let memory = bells.space.allocate(COUNTER + size_of::<u64>())?;
        memory.write(SOURCE, &pattern(fabric.rank))?;
        memory.write(COUNTER, BEFORE.as_bytes())?;
        let own = Address { at: memory.address(), kind: memory.kind() };
        // SAFETY: the region is dropped before the memory.
        let region =
            unsafe { fabric.register(own, memory.length() as u64, MemoryOrdering::Strict)? };
        let shape = Shape {
            ranks: 2,
            peers: [TO_NEXT, FROM_PREVIOUS].into(),
            contexts: 1,
            depth: DEPTH,
            has_companions: false,
            class: self.class,
        };
        Ok(Bench {
            set: Set::new(fabric, bells, Layout::V2, &shape, &Tables::default())?,
            region,
            memory,
        })
    }

    fn post(
        &self,
        fabric: &Fabric,
        Bench { set, region, .. }: &Bench,
        remote_key: u32,
    ) -> Result<()> {
        let (local_key, sink_key) = (region.local_key(), fabric.sink_key());
        let Some(prober) = &self.prober else {
            let at = |key, offset: usize| Place { key, offset: offset as u64 };
            let transfer = (at(local_key, SOURCE), at(remote_key, LANDING), BYTES as u64);
            let add = Draft::add(at(remote_key, COUNTER), ADDEND, sink_key);
            for (index, wqe) in
                (0..).zip(Draft::transfer(opcode::RDMA_WRITE, transfer).chain([add]))
            {
                // SAFETY: without a GPU the set is in host memory, and nobody else has it.
                unsafe {
                    wqe.write(&set.queues[TO_NEXT], index);
                    set.publish(TO_NEXT, index + 1);
                }
            }
            return Ok(());
        };
        let status = set.bells.space.allocate_pinned(size_of::<u64>())?;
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
            queue: set.structures.address() + set.directory.description(TO_NEXT) as u64,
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

    fn wait(&self, meeting: &Meeting, set: &Set, next: usize) -> Result<()> {
        let start = Instant::now();
        loop {
            let late = start.elapsed() > self.deadline
                || (meeting.aborted)()
                || meeting.switchboard.is_doomed();
            let progress = set.survey()?[TO_NEXT];
            let request = if progress.completed == 0 { "write" } else { "add" };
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
            return Err(Error::Remote(format!("the probe's {request} to rank {next} {outcome}")));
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
