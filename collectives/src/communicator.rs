//! A group's collectives: its queues, its registered buffers, and planning each call.

use std::sync::{Arc, Weak};
use std::time::Duration;

use genever_kernels::RawStream;
use genever_telemetry::{Calls, Outcome, trace};
use genever_transport::{
    Endpoint, EndpointOptions, Error, Group, Link, MemoryKind, Peers, Result, RingMemory, Window,
};

use crate::plan::{InWindow, Mapping, Plan, Region};
use crate::repertoire::Repertoire;
use crate::schedule::Schedule;
use crate::scratch::ScratchMemory;
use crate::{Call, Collective, cpu, gpu};

/// Runs collectives on a group. Calls take effect in the order in which they are made, whichever streams
/// they name. Results have the same bits on every rank, and on every run of the same call.
///
/// Dropping it waits for the calls that are still running.
#[derive(Debug)]
pub struct Communicator {
    /// Declared first, so that all calls have ended before the windows are dropped.
    runner: Runner,
    registered: Vec<Registered>,
    memory: ScratchMemory,
    repertoire: Repertoire,
    registrations: u64,
    served: Calls,
    group: Group,
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a communicator has one, and it stays in place")]
enum Runner {
    Cpu(cpu::Runner),
    Gpu(gpu::Runner),
}

/// Names a registered buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registration(u64);

#[derive(Debug)]
struct Registered {
    name: Registration,
    window: Window,
    mapping: Mapping,
    address: u64,
    length: u64,
}

impl Communicator {
    /// Allocates scratch memory and creates queues. Every rank must call this. A kernel gives up on a
    /// peer after `timeout`.
    pub fn new(group: &Group, timeout: Duration) -> Result<Self> {
        let _step = trace::step("preparing collectives");
        let (memory, repertoire) = ScratchMemory::new(group)?;
        let runner = Runner::new(group, &memory, &repertoire, timeout)?;
        tracing::info!(
            "rank {}: collectives {}, in {} channels",
            group.rank(),
            repertoire.topology,
            repertoire.scratch.channels
        );
        Ok(Self {
            runner,
            registered: Vec::new(),
            memory,
            repertoire,
            registrations: 0,
            served: Calls::new(Outcome::Served, &Collective::NAMES),
            group: group.clone(),
        })
    }

    /// The group.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// Whether every rank's kernels store straight to every other rank's memory.
    pub fn is_mapped(&self) -> bool {
        self.repertoire.topology.mapped
    }

    /// The number of channels, which is how many blocks a call can use.
    #[doc(alias = "channels")]
    pub fn lanes(&self) -> usize {
        self.repertoire.scratch.channels
    }

    /// How much scratch memory the calls use.
    pub fn scratch_bytes(&self) -> usize {
        self.repertoire.scratch.bytes()
    }

    /// The `GENEVER_SCRATCH` that the ranks have agreed on.
    pub(crate) fn scratch_limit(&self) -> usize {
        self.memory.limit
    }

    /// Returns how many bytes of payload this rank sends to other hosts, or fetches from them, for `call`.
    /// [`Group::locations`] says what a host is.
    pub fn bytes_between_hosts(&self, call: &Call) -> Result<u64> {
        call.check(self.group.rank(), self.group.ranks())?;
        let (schedule, _) =
            schedule_and_buffers(call, &self.group, &self.repertoire, &self.registered);
        Ok(self.repertoire.bytes_between_hosts(schedule, call))
    }

    /// Registers a buffer, so that calls within it skip the staging copies. Every rank must call this.
    /// As with NCCL's symmetric windows, a later call must use the same offsets on every rank.
    ///
    /// Calls are staged all the same over `tcp` on GPUs, and where several hosts have several ranks.
    ///
    /// # Safety
    /// As for [`Group::register`], until the buffer is deregistered or the communicator dropped.
    pub unsafe fn register(&mut self, address: u64, length: u64) -> Result<Registration> {
        let group = &self.group;
        // SAFETY: passed on to the caller.
        let window = unsafe { group.register(address, length, group.space().kind())? };
        let is_wanted = self.repertoire.topology.can_use_windows();
        let mapping = Mapping::new(group, &window, is_wanted).and_then(|mapping| {
            // The buffer must be mapped wherever the scratch memory is. Otherwise data would go
            // through a queue, and its signal, which is stored directly, could overtake it.
            let is_missing = |rank| self.memory.mapping.has(rank) && !mapping.has(rank);
            match is_wanted && (0..group.ranks() as u32).any(is_missing) {
                true => Err(Error::Usage(format!(
                    "peers cannot map the buffer at {address:#x}: allocate it with ncclMemAlloc"
                ))),
                false => Ok(mapping),
            }
        });
        let mapping = group.agree("mapping a buffer", mapping)?;
        self.registrations += 1;
        let name = Registration(self.registrations);
        self.registered.push(Registered { name, window, mapping, address, length });
        Ok(name)
    }

    /// Waits for the calls so far, and forgets a buffer. Every rank must do so before its next call.
    pub fn deregister(&mut self, name: Registration) -> Result<()> {
        let ended = self.wait();
        self.registered.retain(|registered| registered.name != name);
        ended
    }

    /// Queues a call on `stream`. On host memory it runs at once, and the stream is ignored.
    ///
    /// # Safety
    /// The stream must exist. The buffers must have the lengths that the call implies, in the group's
    /// kind of memory, and nothing else may use them until the call has run. Unless the call works in
    /// place they must not overlap.
    pub unsafe fn enqueue(&mut self, call: &Call, stream: RawStream) -> Result<()> {
        let (rank, ranks) = (self.group.rank(), self.group.ranks());
        call.check(rank, ranks)?;
        self.check()?;
        let (kind, size) = (call.collective as usize, call.size(ranks));
        self.served.count(kind, size);
        let _span = trace::span(Collective::NAMES[kind], Some(size));
        if call.count == 0 {
            return Ok(());
        }
        let (schedule, [input, output]) =
            schedule_and_buffers(call, &self.group, &self.repertoire, &self.registered);
        let (program, geometry) = self.repertoire.fit(schedule, call);
        let plan = Plan {
            call,
            schedule,
            program,
            geometry,
            scratch: self.repertoire.scratch,
            regions: [input, output, self.memory.main()],
            queue_region: self.memory.for_queues(),
        };
        // SAFETY: the caller vouches for the buffers and the stream, and the windows outlive the runner.
        unsafe {
            match &mut self.runner {
                Runner::Cpu(runner) => runner.run(&plan),
                Runner::Gpu(runner) => runner.enqueue(&plan, stream),
            }
        }
    }

    /// Waits for the calls so far. If a peer fails meanwhile, they are aborted.
    pub fn wait(&self) -> Result<()> {
        match &self.runner {
            Runner::Cpu(runner) => runner.check(),
            Runner::Gpu(runner) => runner.wait(),
        }
    }

    /// Returns an error if calls can no longer run, because a peer has failed or a kernel has timed
    /// out.
    pub fn check(&self) -> Result<()> {
        match &self.runner {
            Runner::Cpu(runner) => runner.check(),
            Runner::Gpu(runner) => runner.endpoint().check(),
        }
    }

    /// Returns a handle with which any thread can check and abort the kernels, even while a call is
    /// blocked in CUDA.
    pub fn monitor(&self) -> Monitor {
        Monitor(match &self.runner {
            Runner::Cpu(_) => Weak::new(),
            Runner::Gpu(runner) => Arc::downgrade(runner.endpoint()),
        })
    }
}

/// Chooses the schedule for a checked call, and locates its input and its output.
fn schedule_and_buffers<'a>(
    call: &Call,
    group: &Group,
    repertoire: &Repertoire,
    registered: &'a [Registered],
) -> (Schedule, [Region<'a>; 2]) {
    let (inputs, outputs) = call.collective.multiples(group.ranks());
    let region = |address: u64, multiple: usize| {
        let length = (call.bytes() * multiple) as u64;
        let before = if multiple < inputs.max(outputs) { group.rank() as u64 * length } else { 0 };
        let base = address.wrapping_sub(before);
        let holder = registered.iter().find(|it| it.holds(address, length));
        Region { base, window: holder.map(|it| it.locate(base)) }
    };
    let (input, output) = (region(call.input, inputs), region(call.output, outputs));
    let mut schedule = repertoire.topology.choose(call);
    if let Schedule::Flat(spec) = &mut schedule {
        spec.registered = repertoire.topology.uses_windows(call)
            && output.window.is_some()
            && (call.collective == Collective::Broadcast || input.window.is_some());
        spec.registered &= spec.works_in_place() || input.base != output.base;
    }
    (schedule, [input, output])
}

impl Runner {
    /// Creates queues to those peers of the schedules that are not mapped. Every rank must call this.
    fn new(
        group: &Group,
        memory: &ScratchMemory,
        repertoire: &Repertoire,
        timeout: Duration,
    ) -> Result<Self> {
        let unmapped = repertoire.peers().into_iter().filter(|&peer| !memory.mapping.has(peer));
        let peers: Vec<_> = unmapped.map(|peer| peer as usize).collect();
        if group.space().kind() == MemoryKind::Host {
            return cpu::Runner::new(group, &Peers::List(peers)).map(Self::Cpu);
        }
        let most_peers =
            group.all_gather("counting peers", peers.len())?.into_iter().max().unwrap_or(0);
        let contexts = repertoire.contexts(most_peers);
        let options = EndpointOptions { contexts, signals: 0, timeout: Some(timeout) };
        // Where the CPU or a NIC moves all payloads, the engine kernel would only pass the WQEs on.
        let needs_no_kernel = repertoire.topology.pinned || group.link(group.rank()) == Link::Verbs;
        let rings = if needs_no_kernel { RingMemory::Pinned } else { RingMemory::Gpu };
        let endpoint = Endpoint::with_sole_senders_to(group, &options, &Peers::List(peers), rings)?;
        let runner = gpu::Runner::new(group, endpoint, &repertoire.programs);
        group.agree("loading the collective kernel", runner).map(Self::Gpu)
    }
}

/// Checks and aborts a communicator's kernels from any thread. It does nothing once the
/// communicator is dropped, or on host memory, where calls run at once.
#[derive(Clone, Debug)]
pub struct Monitor(Weak<Endpoint>);

impl Monitor {
    /// As [`Communicator::check`].
    pub fn check(&self) -> Result<()> {
        self.0.upgrade().map_or(Ok(()), |endpoint| endpoint.check())
    }

    /// Ends the kernels' waits. Results are then undefined, and later calls fail.
    pub fn abort(&self) {
        if let Some(endpoint) = self.0.upgrade() {
            endpoint.abort();
        }
    }
}

impl Registered {
    fn holds(&self, address: u64, length: u64) -> bool {
        address.checked_sub(self.address).is_some_and(|at| at.saturating_add(length) <= self.length)
    }

    fn locate(&self, base: u64) -> InWindow<'_> {
        let offset = base.wrapping_sub(self.address);
        InWindow { window: &self.window, offset, mapping: &self.mapping }
    }
}
