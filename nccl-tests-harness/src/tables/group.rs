//! Connecting a collective communicator and registering windows, as NCCL's host code does.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use genever_gin_abi::nccl::{HANDLE_BYTES, Opaque, Status};

use super::device::Structure;
use super::{Handle, Kind, Memory, Place, Rank, Table, log, ok, outcome};

/// What a rank has posted, for comparison with what the library says it has carried.
#[derive(Default)]
pub(super) struct Tally {
    requests: AtomicU64,
    bytes: AtomicU64,
}

impl Tally {
    pub fn add(&self, bytes: u64) {
        self.requests.fetch_add(1, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
    }
}

/// A rank between `listen` and `connect`.
pub struct Listening<'a> {
    rank: &'a Rank,
    table: Table,
    context: Opaque,
    listener: Cell<Opaque>,
    /// Every rank's handle.
    pub handles: Vec<Handle>,
    /// The depth that version 12 asks for as it connects.
    pub depth: c_int,
}

impl<'a> Listening<'a> {
    /// Initialises the table, listens, and gathers the handles.
    pub fn new(rank: &'a Rank, table: Table) -> Self {
        let mut context = null_mut();
        // SAFETY: the output is valid.
        ok(unsafe { (table.slots().init)(&mut context, 0x1234, log::logger()) });
        table.check_devices();
        Self::with_context(rank, table, context)
    }

    /// Listens without calling `init`. Up to NCCL 2.29.7, only a process's first communicator calls `init`.
    pub fn without_init(rank: &'a Rank, table: Table) -> Self {
        Self::with_context(rank, table, null_mut())
    }

    fn with_context(rank: &'a Rank, table: Table, context: Opaque) -> Self {
        let (mut handle, mut listener) = ([0xee_u8; 2 * HANDLE_BYTES], null_mut());
        // SAFETY: the outputs are valid.
        ok(unsafe {
            (table.slots().listen)(context, 0, handle.as_mut_ptr().cast(), &mut listener)
        });
        let (handle, beyond) = handle.split_at(HANDLE_BYTES);
        assert_eq!(beyond, [0xee; HANDLE_BYTES], "listen overran the handle");
        let handles = rank.all_gather(handle).into_iter().map(|bytes| bytes.try_into().unwrap());
        Self {
            rank,
            table,
            context,
            listener: listener.into(),
            handles: handles.collect(),
            depth: 0,
        }
    }

    /// NCCL's `listenComm`.
    pub fn pointer(&self) -> Opaque {
        self.listener.get()
    }

    /// Connects to all ranks.
    pub fn connect(self) -> Result<Group<'a>, Status> {
        static NEVER: AtomicU32 = AtomicU32::new(0);
        self.connect_unless(&NEVER)
    }

    /// Connects with an abort flag, which only version 15 passes on.
    pub fn connect_unless(self, aborted: &'static AtomicU32) -> Result<Group<'a>, Status> {
        let list: Vec<*const c_void> = self.handles.iter().map(|it| it.as_ptr().cast()).collect();
        let (context, handles, listener) = (self.context, list.as_ptr(), self.pointer());
        let (ranks, me) = (self.rank.count as c_int, self.rank.me as c_int);
        let mut pointer = null_mut();
        let out = &raw mut pointer;
        // SAFETY: there is a handle for each rank, and the listener is open.
        outcome(unsafe {
            let plain = |connect: genever_gin_abi::gin::Connect| {
                connect(context, handles, ranks, me, listener, out)
            };
            match self.table {
                Table::V11 => plain(Table::v11().connect),
                Table::V12 => (Table::v12().connect)(
                    context, handles, ranks, me, 1, self.depth, listener, out,
                ),
                Table::V13 => plain(Table::v13().connect),
                Table::V14(_) => plain(Table::v14().connect),
                Table::V15(_) => {
                    let flag = aborted.as_ptr();
                    (Table::v15().connect)(context, handles, ranks, me, listener, out, flag)
                }
                Table::Rma => plain(Table::rma().connect),
            }
        })?;
        if !self.table.creates_context_first() {
            self.close_listener();
        }
        let (rank, table, tally) = (self.rank, self.table, Tally::default());
        Ok(Group { rank, table, pointer, tally, faulty: false.into(), listening: self })
    }

    pub(super) fn close_listener(&self) {
        let listener = self.listener.replace(null_mut());
        if !listener.is_null() {
            // SAFETY: it is open, and forgotten from here on.
            ok(unsafe { (self.table.slots().close_listen)(listener) });
        }
    }
}

impl Drop for Listening<'_> {
    fn drop(&mut self) {
        self.close_listener();
        // SAFETY: the context is that of `init`, or null as in NCCL.
        ok(unsafe { (self.table.slots().upkeep.finalize)(self.context) });
    }
}

/// NCCL's `collComm`. Dropping it checks in the log that the intended link carried all that was posted.
pub struct Group<'a> {
    pub(super) rank: &'a Rank,
    pub(super) table: Table,
    pointer: Opaque,
    pub(super) tally: Tally,
    pub(super) faulty: Cell<bool>,
    pub(super) listening: Listening<'a>,
}

impl<'a> Group<'a> {
    /// Takes a table from `init` to `connect`.
    pub fn connect(rank: &'a Rank, table: Table) -> Self {
        Listening::new(rank, table).connect().unwrap()
    }

    /// The pointer that the table's functions take for this object.
    pub fn pointer(&self) -> Opaque {
        self.pointer
    }

    /// Turns off the checks at closing, that nothing has failed and everything was carried.
    pub fn expect_faults(&self) {
        self.faulty.set(true);
    }

    /// Counts an operation that was not posted through a [`Queue`](super::Queue).
    pub fn count_request(&self, bytes: usize) {
        self.tally.add(bytes as u64);
    }

    /// Registers `length` zeroed bytes, of the same kind as the queues. All ranks must call this.
    pub fn window(&self, length: usize) -> Window<'_> {
        self.window_in(self.rank.kinds()[0], length)
    }

    /// Registers `length` zeroed bytes of the given kind.
    pub fn window_in(&self, kind: Kind, length: usize) -> Window<'_> {
        self.register(Memory::new(kind, length)).unwrap()
    }

    /// Registers `memory`, as all ranks must.
    pub fn register(&self, memory: Memory) -> Result<Window<'_>, Status> {
        let length = memory.length();
        let (data, kind) = (memory.span(0, length), memory.pointer_type());
        let (group, mut pointer, mut on_device) = (self.pointer, null_mut(), null_mut());
        // SAFETY: the window keeps the memory until it is deregistered.
        outcome(unsafe {
            match self.table {
                Table::Rma => (Table::rma().reg_mr_sym)(group, data, length, kind, 0, &mut pointer),
                gin => {
                    let register = gin.windows().reg_mr_sym;
                    register(group, data, length, kind, 0, &mut pointer, &mut on_device)
                }
            }
        })?;
        Ok(Window { group: self, pointer, on_device, memory })
    }
}

impl Drop for Group<'_> {
    fn drop(&mut self) {
        // SAFETY: its windows and contexts borrow it, so they are gone.
        ok(unsafe { (self.table.slots().close_coll)(self.pointer) });
        let link = self.rank.link();
        let (requests, bytes) = log::take_traffic(&format!("rank {} carried", self.rank.me), link);
        if !self.faulty.get() {
            // On mlx5 only the card sees the lengths.
            let moved = if link == "mlx5" { 0 } else { self.tally.bytes.load(Relaxed) };
            assert_eq!(bytes, moved, "bytes carried over {link}");
            // Companion queues and the RMA table's signals come on top.
            let posted = self.tally.requests.load(Relaxed);
            assert!(requests >= posted, "{link} carried {requests} of {posted} requests");
        }
    }
}

/// Registered memory. Dropping it waits for all ranks to do the same, then deregisters.
pub struct Window<'a> {
    group: &'a Group<'a>,
    pointer: Opaque,
    on_device: Opaque,
    memory: Memory,
}

impl Window<'_> {
    /// The pointer that the table's functions take for this object.
    pub fn pointer(&self) -> Opaque {
        self.pointer
    }

    fn description(&self) -> Structure<'_> {
        // SAFETY: the window is registered for as long as it is borrowed.
        unsafe { Structure::new(self.on_device as usize) }
    }

    /// A byte of this rank's part, as a source of puts or a target of gets.
    pub fn local(&self, offset: usize) -> Place {
        Place { key: self.description().key(8), offset: offset as u64 }
    }

    /// A byte of the part of `peer`.
    pub fn remote(&self, peer: usize, offset: usize) -> Place {
        assert!(peer < self.group.rank.count);
        Place { key: self.description().key_of(0, peer), offset: offset as u64 }
    }
}

impl std::ops::Deref for Window<'_> {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.memory
    }
}

impl Drop for Window<'_> {
    fn drop(&mut self) {
        self.group.rank.barrier();
        // SAFETY: the window is registered with this group.
        ok(unsafe { (self.group.table.slots().dereg_mr_sym)(self.group.pointer, self.pointer) });
    }
}
