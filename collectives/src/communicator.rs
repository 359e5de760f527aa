//! A group's collectives, as the application sees them.

use std::sync::{Arc, Weak};
use std::time::Duration;

use genever_kernels::RawStream;
use genever_telemetry::{Calls, Outcome, trace};
use genever_transport::{Endpoint, Error, Group, MemoryKind, Peers, Result};

use crate::plan::Planner;
use crate::registered::Registry;
use crate::scratch::ScratchMemory;
use crate::{Call, Request, cpu, gpu};

/// Runs collectives on a group. Calls take effect in the order in which they are made, whichever streams
/// they name. Results have the same bits on every rank, and on every run of the same call.
///
/// Dropping it waits for the calls that are still running.
#[derive(Debug)]
pub struct Communicator {
    /// Declared first, so that all calls have ended before the windows are dropped.
    runner: Runner,
    planner: Planner,
    served: Calls,
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a communicator has one, and it stays in place")]
enum Runner {
    Cpu(cpu::Runner),
    Gpu(gpu::Runner),
}

/// Names a registered buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registration(pub(crate) u64);

/// How a [`Communicator`] is made.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Options {
    /// A kernel gives up on a peer after this long.
    pub timeout: Duration,
    /// The most blocks of a kernel. The least of all ranks' limits holds.
    pub max_blocks: u32,
    /// The most scratch memory, if that is less than `GENEVER_SCRATCH`. The least of all ranks' limits holds.
    pub max_scratch_bytes: usize,
}

impl Options {
    /// Options with no limit on the blocks or the memory.
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, max_blocks: u32::MAX, max_scratch_bytes: usize::MAX }
    }
}

impl Communicator {
    /// Allocates scratch memory and creates queues. Every rank must call this. A kernel gives up on a
    /// peer after `timeout`.
    pub fn new(group: &Group, timeout: Duration) -> Result<Self> {
        Self::with_options(group, &Options::new(timeout))
    }

    /// As [`Communicator::new`].
    pub fn with_options(group: &Group, options: &Options) -> Result<Self> {
        let _step = trace::step("preparing collectives");
        let (memory, repertoire) = ScratchMemory::new(group, options)?;
        let planner =
            Planner { registry: Registry::default(), memory, repertoire, group: group.clone() };
        let peers = planner.unmapped_peers();
        let runner = match group.space().kind() {
            MemoryKind::Host => Runner::Cpu(cpu::Runner::new(group, &Peers::List(peers))?),
            MemoryKind::Gpu => Runner::Gpu(gpu::Runner::new(&planner, peers, options.timeout)?),
        };
        let (topology, channels) =
            (&planner.repertoire.topology, planner.repertoire.scratch.channels);
        tracing::info!("rank {}: collectives {topology}, in {channels} channels", group.rank());
        Ok(Self { runner, planner, served: Calls::new(Outcome::Served, &Request::NAMES) })
    }

    /// The group.
    pub fn group(&self) -> &Group {
        &self.planner.group
    }

    /// Whether every rank's kernels store straight to every other rank's memory.
    pub fn is_mapped(&self) -> bool {
        self.planner.repertoire.topology.mapped
    }

    /// The number of channels, which is how many blocks a call can use.
    #[doc(alias = "channels")]
    pub fn lanes(&self) -> usize {
        self.planner.repertoire.scratch.channels
    }

    /// How much scratch memory the schedules use.
    pub fn scratch_bytes(&self) -> usize {
        self.planner.repertoire.scratch.bytes()
    }

    /// The `GENEVER_SCRATCH` that the ranks have agreed on.
    pub(crate) fn scratch_limit(&self) -> usize {
        self.planner.memory.limit
    }

    /// Returns true if this rank can send to `peer` and receive from it. The peer then says the same of this rank.
    /// It takes a GPU, and a peer on the same host or on the same rail of another.
    pub fn can_transfer(&self, peer: usize) -> bool {
        matches!(&self.runner, Runner::Gpu(runner) if peer < self.group().ranks() && runner.can_transfer(&self.planner, peer))
    }

    /// Returns how many bytes of payload this rank sends to other hosts, or fetches from them, for `call`.
    /// [`Group::locations`] says what a host is.
    pub fn bytes_between_hosts(&self, call: &Call) -> Result<u64> {
        let (rank, cluster) = (self.group().rank(), &self.planner.repertoire.topology.cluster);
        call.check(rank, self.group().ranks())?;
        let is_remote = |peer| cluster.host_of(peer) != cluster.host_of(rank as u32);
        let request = Request::Collective(*call);
        Ok(self
            .planner
            .plan(&request)
            .map_or(0, |plan| plan.geometry.traffic(plan.program, is_remote)))
    }

    /// Registers a buffer, so that calls within it skip the staging copies. Every rank must call this.
    /// As with NCCL's symmetric windows, a later call must use the same offsets on every rank.
    ///
    /// Calls are staged all the same over `tcp` on GPUs, and where several hosts have several ranks.
    ///
    /// # Safety
    /// As for [`Group::register`], until the buffer is deregistered or the communicator dropped.
    pub unsafe fn register(&mut self, address: u64, length: u64) -> Result<Registration> {
        let Planner { registry, memory, repertoire, group } = &mut self.planner;
        let scratch = repertoire.topology.can_use_windows().then_some(&memory.mapping);
        // SAFETY: passed on to the caller.
        unsafe { registry.add(group, address, length, scratch) }
    }

    /// Waits for the calls so far, and forgets a buffer. Every rank must do so before its next call.
    pub fn deregister(&mut self, name: Registration) -> Result<()> {
        let ended = self.wait();
        self.planner.registry.remove(name);
        ended
    }

    /// Queues a call on `stream`. On host memory it runs at once, and the stream is ignored.
    ///
    /// # Safety
    /// The stream must exist. The buffers must have the lengths that the call implies, in the group's
    /// kind of memory, and nothing else may use them until the call has run. Unless the call works in
    /// place they must not overlap.
    pub unsafe fn enqueue(&mut self, call: &Call, stream: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.enqueue_group(&[Request::Collective(*call)], &[stream]) }
    }

    /// Queues `requests` as NCCL runs a group: they wait for all `streams`, which then wait for them. The collectives
    /// run in their order, and all ranks must group them alike. The sends and receives then all make progress
    /// together. If any request is bad, none is queued.
    ///
    /// # Safety
    /// As for [`Communicator::enqueue`]. The streams must be all in one graph capture or in none.
    pub unsafe fn enqueue_group(
        &mut self,
        requests: &[Request],
        streams: &[RawStream],
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.run(requests, streams, false) }
    }

    /// As [`Communicator::enqueue_group`], for a group in which another library queues kernels on the same streams
    /// next. The caller must then call `enqueue_group` on the same streams, if only with no request. That launches the
    /// sends and receives, to run beside those kernels. They start so late because the other library may first wait
    /// for the GPU to be idle, as NCCL does when it connects or first launches.
    ///
    /// # Safety
    /// As for [`Communicator::enqueue_group`].
    pub unsafe fn enqueue_shared_group(
        &mut self,
        requests: &[Request],
        streams: &[RawStream],
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.run(requests, streams, true) }
    }

    unsafe fn run(
        &mut self,
        requests: &[Request],
        streams: &[RawStream],
        is_shared: bool,
    ) -> Result<()> {
        let (rank, ranks) = (self.group().rank(), self.group().ranks());
        if streams.is_empty() {
            return Err(Error::Usage("a group of calls needs a stream".to_owned()));
        }
        for request in requests {
            request.check(rank, ranks)?;
            if let Some(transfer) = request.transfer().filter(|it| !self.can_transfer(it.peer)) {
                return Err(Error::Usage(format!(
                    "rank {rank} cannot send to rank {} or receive from it: that takes GPUs on one host or one rail, and enough GENEVER_SCRATCH",
                    transfer.peer
                )));
            }
        }
        // Without a request it only orders the streams, which a failure does not prevent.
        if !requests.is_empty() {
            self.check()?;
        }
        requests.iter().for_each(|request| self.served.count(request.kind(), request.size(ranks)));
        let name = if let [request] = requests { Request::NAMES[request.kind()] } else { "group" };
        let _span =
            trace::span(name, Some(requests.iter().map(|request| request.size(ranks)).sum()));
        let planner = &self.planner;
        // SAFETY: the caller vouches for the buffers and the streams, and the windows outlive the runner.
        unsafe {
            match &mut self.runner {
                Runner::Cpu(runner) => requests
                    .iter()
                    .filter_map(|it| planner.plan(it))
                    .try_for_each(|plan| runner.run(&plan)),
                Runner::Gpu(runner) => runner.enqueue(planner, requests, streams, is_shared),
            }
        }
    }

    /// Gives the kernels that `work` queues on `stream` their place in the order of this communicator's calls.
    ///
    /// # Safety
    /// The stream must exist.
    pub unsafe fn in_order<T>(&mut self, stream: RawStream, work: impl FnOnce() -> T) -> Result<T> {
        let Runner::Gpu(runner) = &mut self.runner else { return Ok(work()) };
        // SAFETY: passed on to the caller.
        unsafe {
            runner.launcher.before_foreign_work(stream)?;
            let result = work();
            runner.launcher.after_foreign_work(stream)?;
            Ok(result)
        }
    }

    /// Returns true if all calls so far have ended.
    pub fn is_idle(&self) -> Result<bool> {
        match &self.runner {
            Runner::Cpu(_) => Ok(true),
            Runner::Gpu(runner) => Ok(runner.launcher.is_idle()?),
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

impl Drop for Communicator {
    fn drop(&mut self) {
        if let Runner::Gpu(runner) = &self.runner {
            runner.close(&self.planner);
        }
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
