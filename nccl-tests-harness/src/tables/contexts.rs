//! Creating contexts, through each version's `createContext`.

use std::ffi::c_int;
use std::ptr::{null, null_mut};

use genever_gin_abi::gin::{ConfigV13, ConfigV14, ConfigV15};
use genever_gin_abi::nccl::{DEVICE_GIN_GDAKI, DeviceHandle, Opaque, Status};
use genever_gin_abi::rma;

use super::device::Structure;
use super::{Gin, Group, Table, ok, outcome};

/// What `createContext` is asked for. A version takes those fields that it has.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The number of contexts.
    pub contexts: c_int,
    /// The number of signals in each context.
    pub signals: c_int,
    /// The number of counters in each context.
    pub counters: c_int,
    /// Slots in each queue, or 0 for the default.
    pub depth: c_int,
}

impl Shape {
    /// Enough for most scenarios.
    pub const SMALL: Self = Self { contexts: 1, signals: 8, counters: 8, depth: 0 };
}

/// The ranks that `createContext` is told will be addressed. A version takes the form that it has.
#[derive(Clone, Copy, Debug)]
pub struct Addressed<'a> {
    /// `rankStride`.
    pub stride: c_int,
    /// `peerArray`.
    pub list: &'a [c_int],
}

impl Addressed<'_> {
    /// Every rank.
    pub const ALL: Self = Self { stride: 1, list: &[] };
}

/// NCCL's `ginCtx` or `rmaCtx`. Dropping it waits for all ranks to do the same, and checks that
/// `queryLastError` is false.
pub struct Contexts<'a> {
    group: &'a Group<'a>,
    pointer: Opaque,
    handle: *mut DeviceHandle,
    count: usize,
}

impl<'a> Contexts<'a> {
    /// Calls `createContext`, as all ranks must.
    pub fn create(group: &'a Group<'a>, shape: Shape) -> Result<Self, Status> {
        Self::create_for(group, shape, Addressed::ALL)
    }

    /// Calls `createContext` for the `addressed` ranks only.
    pub fn create_for(
        group: &'a Group<'a>,
        shape: Shape,
        addressed: Addressed,
    ) -> Result<Self, Status> {
        let Addressed { stride: rank_stride, list } = addressed;
        let peers = if list.is_empty() { null() } else { list.as_ptr() };
        let peer_count = list.len() as c_int;
        let Shape { contexts, signals, counters, depth } = shape;
        let base = ConfigV13 { signals, counters, contexts, queue_depth: depth, traffic_class: -1 };
        let (on, mut pointer, mut handle) = (group.pointer(), null_mut(), null_mut());
        let (out, device) = (&raw mut pointer, &raw mut handle);
        // SAFETY: the group is open and the outputs are valid.
        outcome(unsafe {
            match group.table {
                Table::V11 => (Table::v11().create_context)(on, signals, counters, out, device),
                Table::V12 => {
                    (Table::v12().create_context)(on, signals, counters, contexts, out, device)
                }
                Table::V13 => (Table::v13().create_context)(on, &base, out, device),
                Table::V14(backend_version) => {
                    let config = ConfigV14 { base, backend_version, rank_stride };
                    (Table::v14().create_context)(on, &config, out, device)
                }
                Table::V15(backend_version) => {
                    let config = ConfigV15 { base, backend_version, peers, peer_count };
                    (Table::v15().create_context)(on, &config, out, device)
                }
                Table::Rma => {
                    let config = rma::Config { contexts, traffic_class: -1, rank_stride };
                    (Table::rma().create_context)(on, &config, out)
                }
            }
        })?;
        group.listening.close_listener();
        let count = if group.table == Table::V11 { 1 } else { contexts as usize };
        Ok(Self { group, pointer, handle, count })
    }

    /// Contexts of [`Shape::SMALL`].
    pub fn small(group: &'a Group<'a>) -> Self {
        Self::create(group, Shape::SMALL).unwrap()
    }

    /// The pointer that the table's functions take for this object.
    pub fn pointer(&self) -> Opaque {
        self.pointer
    }

    /// The number of contexts.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Context `index`, as a kernel sees it.
    pub fn gin(&self, index: usize) -> Gin<'_> {
        assert!(index < self.count);
        // SAFETY: the handle lives as long as the contexts.
        let handle = unsafe { self.handle.as_ref() }.expect("there is no device handle");
        // Nobody here calls `ginProgress` in a loop.
        assert_eq!((handle.device_type, handle.needs_proxy_progress), (DEVICE_GIN_GDAKI, 0));
        // SAFETY: so does all that it points to.
        let contexts = unsafe { Structure::new(handle.handle as usize) };
        let Group { rank, table, tally, .. } = self.group;
        Gin::new(contexts, index, table.layout(), (rank.me, rank.count), tally)
    }

    /// `queryLastError`, after one `ginProgress`.
    pub fn has_error(&self) -> bool {
        let (table, mut has_error) = (self.group.table, true);
        let subject =
            if table.creates_context_first() { self.group.pointer() } else { self.pointer };
        // SAFETY: both objects are open and the output is valid.
        unsafe {
            ok((table.slots().upkeep.progress)(subject));
            ok((table.slots().upkeep.query_last_error)(self.pointer, &mut has_error));
        }
        has_error
    }
}

impl Drop for Contexts<'_> {
    fn drop(&mut self) {
        self.group.rank.barrier();
        assert!(self.group.faulty.get() || !self.has_error(), "queryLastError is true");
        // SAFETY: every `Gin` borrows the contexts, so none is left.
        ok(unsafe { (self.group.table.slots().destroy_context)(self.pointer) });
    }
}
