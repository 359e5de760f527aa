//! What the GIN and RMA tables share: listening, connecting and registering.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use genever_gin_abi::gin::STRICT_ORDERING;
use genever_gin_abi::nccl::{Opaque, Status};
use genever_transport::{Error, Group, Listener, MemoryKind, Peers, Queues, Result, Space, Window};
use parking_lot::Mutex;

use crate::edge::{Output, entry, inputs, memory_kind, read_handle, unsigned};
use crate::objects;
use crate::process::process;

/// NCCL's `collComm`.
pub struct Connection {
    pub group: Group,
    /// The queue depth that GIN version 12 passes to `connect`. It is 0 for other versions.
    pub queue_depth: c_int,
}

/// NCCL's `listenComm`. `connect` moves the listener into the group, because peers connect to it
/// for as long as the group lives.
type Listening = Mutex<Option<Listener>>;

pub unsafe extern "C" fn listen(
    _: Opaque,
    device: c_int,
    handle: *mut c_void,
    listening: *mut Opaque,
) -> Status {
    let open = || {
        let listener = Listener::new(&process()?.adapter(device)?.device)?;
        Ok((listener.handle(), Listening::new(Some(listener))))
    };
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { objects::listen(handle, listening, open) }
}

/// The arguments of every version's `connect`.
pub struct Connect {
    pub handles: *const *const c_void,
    pub ranks: c_int,
    pub rank: c_int,
    pub listening: Opaque,
    pub connection: *mut Opaque,
}

impl Connect {
    /// # Safety
    /// The caller must follow NCCL's API contract. `abort_flag` may be null.
    pub unsafe fn run(self, queue_depth: c_int, abort_flag: *const u32) -> Status {
        entry("connect", || {
            let (ranks, rank) =
                (unsigned(self.ranks, "number of ranks")?, unsigned(self.rank, "rank")?);
            // SAFETY: passed on to the caller.
            let (handles, connection) = unsafe {
                let handles = inputs(self.handles, ranks, "list of handles")?
                    .iter()
                    .map(|&handle| read_handle(handle));
                (handles.collect::<Result<Vec<_>>>()?, Output::new(self.connection)?)
            };
            let settings = &process()?.settings;
            let space = Space::current(settings)?;
            let listener = objects::find::<Listening>(self.listening, "listener")?.lock().take();
            let listener = listener
                .ok_or_else(|| Error::Usage("a listener serves one connect only".to_owned()))?;
            // SAFETY: passed on to the caller.
            let aborted = || !abort_flag.is_null() && unsafe { abort_flag.read_volatile() } != 0;
            let group = Group::connect(listener, &handles, rank, &space, settings, &aborted)?;
            connection.set(objects::keep(null_mut(), Arc::new(Connection { group, queue_depth })));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn connect(
    _: Opaque,
    handles: *const *const c_void,
    ranks: c_int,
    rank: c_int,
    listening: Opaque,
    connection: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { Connect { handles, ranks, rank, listening, connection }.run(0, std::ptr::null()) }
}

/// `connect` from GIN version 15 and RMA version 17 on.
pub unsafe extern "C" fn connect_abortably(
    _: Opaque,
    handles: *const *const c_void,
    ranks: c_int,
    rank: c_int,
    listening: Opaque,
    connection: *mut Opaque,
    abort_flag: *const u32,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { Connect { handles, ranks, rank, listening, connection }.run(0, abort_flag) }
}

pub fn find(connection: Opaque) -> Result<Arc<Connection>> {
    objects::find(connection, "collective communicator")
}

/// The peers that a configuration's `rankStride` names.
pub fn strided_peers(stride: c_int) -> Result<Peers> {
    unsigned(stride, "rank stride").map(Peers::Stride)
}

/// The peers that a configuration's `peerArray` names. NCCL allows queues to more ranks than it lists, so
/// an empty list safely stands for all.
///
/// # Safety
/// `list` is null, or valid for `count` elements.
pub unsafe fn listed_peers(list: *const c_int, count: c_int) -> Result<Peers> {
    let count = unsigned(count, "number of peers")?;
    if count == 0 {
        return Ok(Peers::All);
    }
    // SAFETY: passed on to the caller.
    let list = unsafe { inputs(list, count, "list of peers")? };
    let peers = list.iter().map(|&peer| unsigned(peer, "rank of a listed peer"));
    peers.collect::<Result<_>>().map(Peers::List)
}

/// The method of [`Group`] with which a table registers its windows.
type Registrar = unsafe fn(&Group, u64, u64, MemoryKind, bool) -> Result<Window>;

/// The body of every `regMrSym`.
///
/// # Safety
/// The caller must follow NCCL's API contract: the memory stays valid until it is deregistered.
pub unsafe fn register(
    registrar: Registrar,
    connection: Opaque,
    data: *mut c_void,
    size: usize,
    pointer_type: c_int,
    flags: u64,
) -> Result<Arc<Window>> {
    let group = &find(connection)?.group;
    let kind = memory_kind(pointer_type)?;
    let strict = flags & STRICT_ORDERING != 0;
    // SAFETY: passed on to the caller.
    unsafe { registrar(group, data as u64, size as u64, kind, strict) }.map(Arc::new)
}

/// `queryLastError` of a table whose contexts are `C`. When it reports an error, the cause has
/// already been logged.
pub unsafe extern "C" fn query_last_error<C>(context: Opaque, has_error: *mut bool) -> Status
where
    C: AsRef<Queues> + Send + Sync + 'static,
{
    entry("queryLastError", || {
        let context = objects::find::<C>(context, "context")?;
        // SAFETY: the caller follows NCCL's API contract.
        unsafe { Output::new(has_error)? }.set(C::as_ref(&context).check().is_err());
        Ok(())
    })
}
