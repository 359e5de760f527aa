//! Running calls in kernels. All schedules are uploaded once, so a call is one launch.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use genever_kernels::RawStream;
use genever_kernels::collective::{Batch, Extension, Job, Launcher};
use genever_transport::{
    Buffer, Endpoint, EndpointOptions, Error, Link, Peers, Result, RingMemory,
};

use crate::Request;
use crate::encode::{Code, Entry};
use crate::pairs::{self, Pairs};
use crate::plan::{Plan, Planner, Region};
use crate::schedule::Schedule;
use crate::short::ShortCalls;

/// Up to this length, the copies of a phase run side by side. A longer one keeps a whole block busy.
const SHORT_BYTES: u32 = 32 << 10;

/// The schedules, as the collective kernel reads them.
#[derive(Debug)]
struct Uploaded {
    entries: HashMap<Schedule, Entry>,
    code: Buffer,
}

#[derive(Debug)]
pub struct Runner {
    /// Declared first, so that dropping it waits for the kernels before their memory is freed.
    pub launcher: Launcher,
    endpoint: Arc<Endpoint>,
    schedules: Uploaded,
    short: Option<ShortCalls>,
    pairs: Option<Pairs>,
}

impl Runner {
    /// Creates queues to `peers`, and loads the kernels. Every rank must call this.
    pub fn new(planner: &Planner, peers: Vec<usize>, timeout: Duration) -> Result<Self> {
        let Planner { group, repertoire, .. } = planner;
        let most_peers =
            group.all_gather("counting peers", peers.len())?.into_iter().max().unwrap_or(0);
        let contexts = repertoire.contexts(most_peers);
        let options = EndpointOptions { contexts, signals: 0, timeout: Some(timeout) };
        // Where the CPU or a NIC moves all payloads, the engine kernel would only pass the WQEs on.
        let needs_no_kernel = repertoire.topology.pinned || group.link(group.rank()) == Link::Verbs;
        let rings = if needs_no_kernel { RingMemory::Pinned } else { RingMemory::Gpu };
        let endpoint = Endpoint::with_sole_senders_to(group, &options, &Peers::List(peers), rings)?;
        group.agree("loading the collective kernels", Self::load(planner, endpoint))
    }

    fn load(planner: &Planner, endpoint: Endpoint) -> Result<Self> {
        let Planner { group, repertoire, memory, .. } = planner;
        let context = group.space().context();
        let context =
            context.ok_or_else(|| Error::Internal("GPU memory without a GPU".to_owned()))?;
        let (topology, channels) = (&repertoire.topology, repertoire.scratch.channels);
        let mut written = Code::default();
        let entries = repertoire
            .programs
            .iter()
            .map(|(&schedule, program)| (schedule, written.add(program)))
            .collect();
        let code = group.space().allocate_private(written.image.len())?;
        code.write(0, &written.image)?;
        Ok(Self {
            launcher: Launcher::new(context)?,
            schedules: Uploaded { entries, code },
            short: ShortCalls::new(group, &endpoint, topology, memory.for_short_calls(), channels)?,
            pairs: Pairs::new(group, &endpoint, &topology.cluster, memory.for_pairs(), channels)?,
            endpoint: Arc::new(endpoint),
        })
    }

    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    pub fn can_transfer(&self, planner: &Planner, peer: usize) -> bool {
        let (rank, cluster) = (planner.group.rank(), &planner.repertoire.topology.cluster);
        self.pairs.is_some()
            && (peer == rank || pairs::link(cluster, rank as u32, peer as u32).is_some())
    }

    /// Launches checked `requests`: the collectives in their order, and then all sends and receives at once. With
    /// `branches`, the next call of this launches the sends and receives, beside what the streams have got meanwhile.
    ///
    /// # Safety
    /// The streams must exist, and the requests' buffers must be valid whenever the kernels run.
    pub unsafe fn enqueue(
        &mut self,
        planner: &Planner,
        requests: &[Request],
        streams: &[RawStream],
        branches: bool,
    ) -> Result<()> {
        let Self { launcher, endpoint, schedules, short, pairs } = self;
        if let Some(pairs) = pairs {
            // SAFETY: the caller of the last batch has vouched for the buffers.
            launcher.on_branch(|batch| unsafe { pairs.launch(&planner.group, batch) })?;
        }
        let mut pairs =
            pairs.as_mut().filter(|_| requests.iter().any(|it| it.transfer().is_some()));
        if let Some(pairs) = &mut pairs {
            pairs.prepare(&planner.repertoire.topology.cluster, requests, |peer| {
                planner.memory.mapping.has(peer)
            })?;
            if pairs.has_overflows() && launcher.is_idle()? {
                pairs.free_overflows();
            }
        }
        if !requests.is_empty() {
            endpoint.prepare();
        }
        short.iter_mut().for_each(ShortCalls::reset);
        // SAFETY: the caller vouches for the buffers and the streams; the rest outlives the launcher.
        unsafe {
            launcher.batch(streams, |batch| {
                for request in requests {
                    match (request, &mut *short) {
                        (Request::Collective(call), Some(short))
                            if call.count > 0 && short.takes(call) =>
                        {
                            short.add(batch, call)?
                        }
                        (_, short) => {
                            let Some(plan) = planner.plan(request) else { continue };
                            short.iter_mut().try_for_each(|short| short.launch(batch))?;
                            schedules.launch(batch, endpoint, &plan)?;
                        }
                    }
                }
                short.iter_mut().try_for_each(|short| short.launch(batch))?;
                match pairs {
                    Some(_) if branches => Ok(batch.branch_off()?),
                    Some(pairs) => pairs.launch(&planner.group, batch),
                    None => Ok(()),
                }
            })
        }
    }

    pub fn wait(&self) -> Result<()> {
        self.endpoint.supervise(|| Ok(self.launcher.is_idle()?))
    }

    /// Waits for the kernels, and for the receivers of what they have sent. After a failure it aborts the kernels,
    /// since dropping the launcher would wait for ever if a peer has died.
    pub fn close(&self, planner: &Planner) {
        let Planner { group, memory, .. } = planner;
        let wait_for_receivers = |pairs: &Pairs| {
            let read = |offset, bytes: &mut [u8]| memory.read_posted_pairs(offset, bytes);
            pairs.wait_for_receivers(&self.endpoint, group.settings().timeout, read)
        };
        match self.wait() {
            // A peer that has gone takes nothing more, and its end is reported elsewhere.
            Ok(()) => _ = self.pairs.as_ref().map(wait_for_receivers),
            Err(_) => self.endpoint.abort(),
        }
    }
}

impl Uploaded {
    /// # Safety
    /// The plan's regions must be valid whenever the kernel runs.
    unsafe fn launch(&self, batch: &Batch, endpoint: &Endpoint, plan: &Plan) -> Result<()> {
        let Plan { call, schedule, program, geometry, scratch, regions, queue_region } = plan;
        let entry = self.entries[schedule];
        let job = Job {
            device: endpoint.device_handle(),
            regions: regions.map(Region::for_kernel),
            program: self.code.address() + entry.start,
            total_bytes: geometry.total_bytes as u64,
            part_bytes: geometry.part_bytes as u64,
            piece_bytes: geometry.piece_bytes as u64,
            slot_bytes: geometry.piece_bytes as u64,
            half_bytes: scratch.main.half_bytes as u64,
            lane_bytes: scratch.main.channel_bytes as u64,
            phase_count: entry.phase_count,
            step_count: entry.step_count,
            widening: geometry.widening as u32,
            datatype: call.datatype as u32,
            operation: call.operation as u32,
            registered: program.outline.registered.into(),
        };
        let mut extension = Extension::plain(&job);
        extension.queue_region = queue_region.for_kernel();
        extension.slots_at = geometry.queue_slots_at as u64;
        extension.slot_bytes = geometry.queue_slot_bytes() as u64;
        extension.half_bytes = scratch.for_queues().half_bytes as u64;
        extension.channel_bytes = scratch.for_queues().channel_bytes as u64;
        extension.first_queue_slot = program.outline.first_queue_slot;
        extension.variants = program.variants.len() as u32;
        extension.short_bytes = SHORT_BYTES;
        let blocks = geometry.rounds().min(scratch.channels) as u32;
        // SAFETY: passed on to the caller.
        unsafe { batch.schedule(blocks, &job, &extension) }.map_err(Error::from)
    }
}
