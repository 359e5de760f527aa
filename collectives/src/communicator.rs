//! A group's collectives: its scratch memory, its registered buffers, and planning each call.

use std::sync::{Arc, Weak};
use std::time::Duration;

use genever_kernels::RawStream;
use genever_telemetry::{Calls, Outcome, trace};
use genever_transport::{Buffer, Endpoint, Error, Group, MemoryKind, OwnedWindow, Result, Window};
use zerocopy::IntoBytes;

use crate::choice::Topology;
use crate::geometry::{Geometry, Scratch};
use crate::schedule::ScheduleSpec;
use crate::{Call, Collective, cpu, gpu};

/// The most scratch memory without a GPU. One CPU thread gains nothing from more than fits its
/// caches.
const MAX_HOST_SCRATCH: usize = 8 << 20;

/// Runs collectives on a group. Calls take effect in the order in which they are made, whichever streams
/// they name. Results have the same bits on every rank, and on every run of the same call.
///
/// Dropping it waits for the calls that are still running.
#[derive(Debug)]
pub struct Communicator {
    /// Declared first, so that all calls have ended before the windows are dropped.
    runner: Runner,
    registered: Vec<Registered>,
    mapped: Mapping,
    memory: OwnedWindow,
    scratch: Scratch,
    topology: Topology,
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
    mapped: Mapping,
    address: u64,
    length: u64,
}

/// The address at which this process has mapped each rank's part of a window, or 0. `table` is a
/// copy for kernels.
#[derive(Debug)]
struct Mapping {
    addresses: Vec<u64>,
    table: Buffer,
}

impl Mapping {
    fn new(group: &Group, window: &Window) -> Result<Self> {
        group.map_window(window)?;
        let address = |peer| group.mapped_address(window, peer).unwrap_or(0);
        let addresses: Vec<_> = (0..group.ranks()).map(address).collect();
        let table = group.space().allocate_private(addresses.as_bytes().len())?;
        table.write(0, addresses.as_bytes())?;
        Ok(Self { addresses, table })
    }

    fn is_mapped_by_rank(&self) -> impl Iterator<Item = bool> {
        self.addresses.iter().map(|&address| address != 0)
    }
}

/// The input, the output or the scratch memory of a call.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    /// Where part 0 is. In a buffer that holds only this rank's part, that lies before the buffer.
    pub base: u64,
    pub window: Option<InWindow<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) struct InWindow<'a> {
    pub window: &'a Window,
    /// The offset of `base` in the window. It wraps around if `base` lies before the window.
    pub offset: u64,
    /// Points to the addresses of a [`Mapping`].
    pub mapped: u64,
}

/// All that a runner needs for one call.
pub(crate) struct Plan<'a> {
    pub call: &'a Call,
    pub spec: ScheduleSpec,
    pub geometry: Geometry,
    pub scratch: Scratch,
    /// The input, the output and the scratch memory.
    pub regions: [Region<'a>; 3],
}

impl Communicator {
    /// Allocates scratch memory and creates queues. Every rank must call this. A kernel gives up on a
    /// peer after `timeout`.
    pub fn new(group: &Group, timeout: Duration) -> Result<Self> {
        let _step = trace::step("preparing collectives");
        let ranks = group.ranks();
        let context = group.space().context();
        let most_bytes = if context.is_some() { usize::MAX } else { MAX_HOST_SCRATCH };
        let sms = context.map(|context| context.usable_sms()).transpose().map_err(Error::from);
        let mine =
            (group.settings().scratch_bytes.min(most_bytes), group.agree("counting SMs", sms)?);
        let all = group.all_gather("sizing the scratch memory", mine)?;
        if all.iter().any(|(_, sms)| sms.is_some() != context.is_some()) {
            return Err(Error::Usage(
                "collectives need a GPU on every rank, or on none".to_owned(),
            ));
        }
        let (bytes, sms) = all.into_iter().fold(mine, |a, b| (a.0.min(b.0), a.1.min(b.1)));

        let memory = group.allocate_window(bytes)?;
        let mapped =
            group.agree("mapping the scratch memory", Mapping::new(group, memory.window()))?;
        let reaches_all =
            group.all_gather("comparing mappings", mapped.is_mapped_by_rank().all(|it| it))?;
        let topology = Topology { ranks, mapped: reaches_all.into_iter().all(|it| it) };
        // A block takes half an SM, and the engine needs room beside them.
        let channels = sms.map_or(1, |sms| topology.max_channels().min(sms as usize));
        let scratch = Scratch::new(bytes, channels, ranks)?;
        let runner = match group.space().kind() {
            MemoryKind::Host => Runner::Cpu(cpu::Runner::new(group)?),
            MemoryKind::Gpu => {
                let contexts = if topology.mapped { 1 } else { scratch.channels };
                Runner::Gpu(gpu::Runner::new(group, contexts, timeout)?)
            }
        };
        Ok(Self {
            runner,
            registered: Vec::new(),
            mapped,
            memory,
            scratch,
            topology,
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
        self.topology.mapped
    }

    /// The number of channels, which is how many blocks a call can use.
    #[doc(alias = "channels")]
    pub fn lanes(&self) -> usize {
        self.scratch.channels
    }

    /// How much scratch memory the calls use.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch.bytes()
    }

    /// Returns how many bytes of payload this rank sends to other hosts for `call`.
    pub fn bytes_between_hosts(&self, _call: &Call) -> u64 {
        0
    }

    /// Registers a buffer, so that calls within it skip the staging copies. Every rank must call this.
    /// As with NCCL's symmetric windows, a later call must use the same offsets on every rank.
    ///
    /// # Safety
    /// As for [`Group::register`], until the buffer is deregistered or the communicator dropped.
    pub unsafe fn register(&mut self, address: u64, length: u64) -> Result<Registration> {
        let group = &self.group;
        // SAFETY: passed on to the caller.
        let window = unsafe { group.register(address, length, group.space().kind())? };
        let mapped = Mapping::new(group, &window).and_then(|mapped| {
            // The buffer must be mapped wherever the scratch memory is. Otherwise data would go
            // through a queue, and its signal, which is stored directly, could overtake it.
            let covers = self
                .mapped
                .is_mapped_by_rank()
                .zip(mapped.is_mapped_by_rank())
                .all(|(needed, is)| is || !needed);
            covers.then_some(mapped).ok_or_else(|| {
                Error::Usage(format!(
                    "peers cannot map the buffer at {address:#x}: allocate it with ncclMemAlloc"
                ))
            })
        });
        let mapped = group.agree("mapping a buffer", mapped)?;
        self.registrations += 1;
        let name = Registration(self.registrations);
        self.registered.push(Registered { name, window, mapped, address, length });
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
        let collective = call.collective;
        let (inputs, outputs) = collective.multiples(ranks);
        let region = |address: u64, multiple: usize| {
            let length = (call.bytes() * multiple) as u64;
            let before = if multiple < inputs.max(outputs) { rank as u64 * length } else { 0 };
            let base = address.wrapping_sub(before);
            let holder = self.registered.iter().find(|it| it.holds(address, length));
            Region { base, window: holder.map(|it| it.locate(base)) }
        };
        let (input, output) = (region(call.input, inputs), region(call.output, outputs));
        let broadcasts = collective == Collective::Broadcast;
        let mut spec = ScheduleSpec {
            collective,
            algorithm: self.topology.algorithm(call),
            registered: call.bytes() >= self.topology.min_registered_bytes()
                && output.window.is_some()
                && (broadcasts || input.window.is_some()),
            root: if broadcasts { call.root as u32 } else { 0 },
            ranks: ranks as u32,
        };
        spec.registered &= spec.works_in_place() || input.base != output.base;

        let window = InWindow {
            window: self.memory.window(),
            offset: 0,
            mapped: self.mapped.table.address(),
        };
        let scratch = Region { base: self.memory.memory().address(), window: Some(window) };
        let geometry = Geometry::new(call, &spec, &self.scratch, self.topology.min_piece_bytes());
        let plan =
            Plan { call, spec, geometry, scratch: self.scratch, regions: [input, output, scratch] };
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
        InWindow { window: &self.window, offset, mapped: self.mapped.table.address() }
    }
}
