//! Planning a call: all that a runner needs for it.

use genever_kernels::collective as kernel;
use genever_transport::{Buffer, Group, Result, Window};
use zerocopy::IntoBytes;

use crate::choice::Topology;
use crate::geometry::{Geometry, Scratch};
use crate::registered::Registry;
use crate::repertoire::Repertoire;
use crate::schedule::{Program, Schedule};
use crate::scratch::ScratchMemory;
use crate::{Call, Collective, Request};

/// The address at which this rank can store to each rank's part of a window, or 0.
#[derive(Debug)]
pub struct Mapping {
    pub addresses: Vec<u64>,
    /// A copy for kernels.
    table: Buffer,
}

impl Mapping {
    /// Maps the parts of this host's ranks if `is_wanted`, which must be the same on all ranks. Every rank
    /// must call this.
    pub fn new(group: &Group, window: &Window, is_wanted: bool) -> Result<Self> {
        if is_wanted {
            group.map_window(window)?;
        }
        let address = |peer| group.store_address(window, peer).unwrap_or(0);
        let addresses: Vec<_> = (0..group.ranks()).map(address).collect();
        let table = group.space().allocate_private(addresses.as_bytes().len())?;
        table.write(0, addresses.as_bytes())?;
        Ok(Self { addresses, table })
    }

    pub fn has(&self, rank: u32) -> bool {
        self.addresses[rank as usize] != 0
    }
}

/// The input, the output or the scratch memory of a call.
#[derive(Clone, Copy)]
pub struct Region<'a> {
    /// Where part 0 is. In a buffer that holds only this rank's part, that lies before the buffer.
    pub base: u64,
    pub window: Option<InWindow<'a>>,
}

#[derive(Clone, Copy)]
pub struct InWindow<'a> {
    pub window: &'a Window,
    /// The offset of `base` in the window. It wraps around if `base` lies before the window.
    pub offset: u64,
    pub mapping: &'a Mapping,
}

impl Region<'_> {
    pub fn for_kernel(self) -> kernel::Region {
        let unregistered = kernel::Region { base: self.base, ..kernel::Region::default() };
        self.window.map_or(unregistered, |held| kernel::Region {
            base: self.base,
            window: held.window.device_handle(),
            offset: held.offset,
            mapped: held.mapping.table.address(),
        })
    }
}

/// A range of the scratch memory.
#[derive(Clone, Copy)]
pub struct Area<'a> {
    pub base: u64,
    pub bytes: usize,
    pub held: InWindow<'a>,
}

impl<'a> Area<'a> {
    pub fn region(self) -> Region<'a> {
        Region { base: self.base, window: Some(self.held) }
    }

    pub fn for_kernel(self) -> kernel::Region {
        self.region().for_kernel()
    }
}

pub struct Plan<'a> {
    pub call: &'a Call,
    pub schedule: Schedule,
    pub program: &'a Program,
    pub geometry: Geometry,
    pub scratch: Scratch,
    /// The input, the output and the main window of scratch memory.
    pub regions: [Region<'a>; 3],
    /// The window of the queue slots.
    pub queue_region: Region<'a>,
}

/// What plans are made from.
#[derive(Debug)]
pub struct Planner {
    pub registry: Registry,
    pub memory: ScratchMemory,
    pub repertoire: Repertoire,
    pub group: Group,
}

impl Planner {
    /// Plans a checked request. Returns `None` if it needs no schedule: it is empty, a send or a receive.
    pub fn plan<'a>(&'a self, request: &'a Request) -> Option<Plan<'a>> {
        let topology = &self.repertoire.topology;
        let (call, mut schedule) = match request {
            Request::Collective(call) if call.count > 0 => (call, topology.choose(call)),
            Request::Reduce(call) if call.count > 0 => (call, Topology::choose_for_root(call)),
            _ => return None,
        };
        let [input, output] = self.registry.locate(call, &self.group);
        if let Schedule::Flat(spec) = &mut schedule {
            spec.registered = topology.uses_windows(call)
                && output.window.is_some()
                && (call.collective == Collective::Broadcast || input.window.is_some());
            spec.registered &= spec.works_in_place() || input.base != output.base;
        }
        let (program, geometry) = self.repertoire.fit(schedule, call);
        Some(Plan {
            call,
            schedule,
            program,
            geometry,
            scratch: self.repertoire.scratch,
            regions: [input, output, self.memory.main()],
            queue_region: self.memory.for_queues(),
        })
    }

    /// The peers that this rank needs queues to.
    pub fn unmapped_peers(&self) -> Vec<usize> {
        let peers = self.repertoire.peers().into_iter();
        peers.filter(|&peer| !self.memory.mapping.has(peer)).map(|peer| peer as usize).collect()
    }
}
