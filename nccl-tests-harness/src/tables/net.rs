//! The net tables, as NCCL's proxy threads call them.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use genever_gin_abi::nccl::{
    DEVICE_HOST, HANDLE_BYTES, Opaque, PTR_CUDA, PropertiesV11, PropertiesV12, Status,
};
use genever_gin_abi::net::{Config, TableV10, TableV11, Transfers};

use super::table::{check, device_count, properties};
use super::{Kind, Memory, Rank, export, log, ok, outcome, wait_for, wait_until};

/// What `listen` writes.
pub type Handle = [u8; HANDLE_BYTES];

const CONFIG: Config = Config { traffic_class: -1 };

/// A version of the net table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum NetTable {
    V10,
    V11,
    V12,
}

fn v10() -> &'static TableV10 {
    // SAFETY: NCCL's headers give the symbol this type.
    unsafe { export("ncclNetPlugin_v10") }
}

impl NetTable {
    /// Version 11 or 12, which differ only in the type that `getProperties` writes.
    fn later<P>(self) -> &'static TableV11<P> {
        let symbol = if self == Self::V11 { "ncclNetPlugin_v11" } else { "ncclNetPlugin_v12" };
        // SAFETY: `P` changes no slot's place.
        unsafe { export(symbol) }
    }
}

/// An initialised net table. Dropping it checks in the log that the intended link carried the sends.
pub struct Net<'a> {
    rank: &'a Rank,
    table: NetTable,
    /// The table, if it is not the library's.
    other: Option<&'static TableV11<PropertiesV12>>,
    context: Opaque,
    /// The device on which rings listen and connections start.
    device: Cell<c_int>,
    /// The slots from `accept` on.
    pub slots: Transfers,
    /// `maxRecvs`.
    pub max_receives: usize,
    pointer_support: c_int,
    /// Messages and bytes, unless faults are expected.
    sent: Cell<Option<(u64, u64)>>,
}

impl<'a> Net<'a> {
    /// Calls `init`, `devices` and `getProperties`.
    pub fn new(rank: &'a Rank, table: NetTable) -> Self {
        let mut context = null_mut();
        let (name, devices, slots) = if table == NetTable::V10 {
            // SAFETY: the profiler is optional.
            ok(unsafe { (v10().init)(log::logger(), None) });
            (v10().name, v10().devices, v10().transfers)
        } else {
            let later = table.later::<()>();
            // SAFETY: as above, and the output is valid.
            ok(unsafe { (later.init)(&mut context, 0x1234, &CONFIG, log::logger(), None) });
            (later.name, later.devices, later.transfers)
        };
        let describe = |device| match table {
            NetTable::V10 => check(properties(v10().get_properties, device), DEVICE_HOST),
            NetTable::V11 => {
                let all: PropertiesV11 = properties(table.later().get_properties, device);
                check(all.base, DEVICE_HOST)
            }
            NetTable::V12 => {
                let all: PropertiesV12 = properties(table.later().get_properties, device);
                check(all.base, DEVICE_HOST)
            }
        };
        let devices: Vec<_> = (0..device_count(name, devices)).map(describe).collect();
        let (max_receives, pointer_support) = devices[0];
        Self {
            rank,
            table,
            other: None,
            context,
            device: 0.into(),
            slots,
            max_receives,
            pointer_support,
            sent: Some((0, 0)).into(),
        }
    }

    /// Calls `init` of a table of version 12 that another library has.
    pub fn of(rank: &'a Rank, other: &'static TableV11<PropertiesV12>) -> Self {
        let mut context = null_mut();
        // SAFETY: the profiler is optional, and the output is valid.
        ok(unsafe { (other.init)(&mut context, 0x1234, &CONFIG, log::logger(), None) });
        let first: PropertiesV12 = properties(other.get_properties, 0);
        Self {
            rank,
            table: NetTable::V12,
            other: Some(other),
            context,
            device: 0.into(),
            slots: other.transfers,
            max_receives: first.base.max_recvs as usize,
            pointer_support: first.base.ptr_support,
            sent: None.into(),
        }
    }

    /// The table, unless it is of version 10. Only version 12 writes these properties.
    fn later(&self) -> &'static TableV11<PropertiesV12> {
        self.other.unwrap_or_else(|| self.table.later())
    }

    /// Calls `devices` and `getProperties` of a table of version 12.
    pub fn devices(&self) -> Vec<PropertiesV12> {
        assert_eq!(self.table, NetTable::V12);
        let mut count = 0;
        // SAFETY: the output is valid.
        ok(unsafe { (self.later().devices)(&mut count) });
        (0..count).map(|device| properties(self.later().get_properties, device)).collect()
    }

    /// Calls `makeVDevice`, and returns the new device.
    pub fn merge(&self, members: &[c_int]) -> Result<c_int, Status> {
        type Merge = unsafe extern "C" fn(*mut c_int, *const [c_int; 9]) -> Status;
        let (mut device, mut list) = (-1, [members.len() as c_int; 9]);
        list[1..=members.len()].copy_from_slice(members);
        let slot = self.slots.make_v_device.expect("the table cannot merge");
        // SAFETY: NCCL's headers give the slot this type, and the list is a count and up to 8 devices.
        outcome(unsafe {
            std::mem::transmute::<unsafe extern "C" fn(), Merge>(slot)(&mut device, &list)
        })?;
        Ok(device)
    }

    /// Makes later connections on `device` instead of device 0.
    pub fn use_device(&self, device: c_int) {
        self.device.set(device);
    }

    /// Turns off the check that all sends were carried.
    pub fn expect_faults(&self) {
        self.sent.set(None);
    }

    /// The kinds of memory that the table takes.
    pub fn kinds(&self) -> &'static [Kind] {
        if self.pointer_support & PTR_CUDA != 0 { self.rank.kinds() } else { &[Kind::Heap] }
    }

    /// Listens on `device`.
    pub fn listen(&self, device: c_int) -> Result<(Handle, Opaque), Status> {
        let (mut handle, mut listener) = ([0xee; HANDLE_BYTES], null_mut());
        let bytes = handle.as_mut_ptr().cast();
        // SAFETY: the outputs are valid.
        outcome(unsafe {
            match self.table {
                NetTable::V10 => (v10().listen)(device, bytes, &mut listener),
                _ => (self.later().listen)(self.context, device, bytes, &mut listener),
            }
        })?;
        Ok((handle, listener))
    }

    /// Calls `connect` once.
    pub fn connect(&self, handle: &mut Handle) -> Result<Option<End<'_>>, Status> {
        let (bytes, mut pointer, mut device) = (handle.as_mut_ptr().cast(), null_mut(), null_mut());
        let own = self.device.get();
        // SAFETY: the handle and the outputs are valid.
        outcome(unsafe {
            match self.table {
                NetTable::V10 => (v10().connect)(own, &CONFIG, bytes, &mut pointer, &mut device),
                _ => (self.later().connect)(self.context, own, bytes, &mut pointer, &mut device),
            }
        })?;
        Ok((!pointer.is_null()).then(|| End { net: self, pointer, close: self.slots.close_send }))
    }

    /// Calls `accept` once, and `closeListen` if that gives a connection.
    ///
    /// # Safety
    /// The listener must be open.
    pub unsafe fn accept(&self, listener: Opaque) -> Option<End<'_>> {
        let (mut pointer, mut device) = (null_mut(), null_mut());
        // SAFETY: passed on to the caller.
        unsafe {
            ok((self.slots.accept)(listener, &mut pointer, &mut device));
            if pointer.is_null() {
                return None;
            }
            ok((self.slots.close_listen)(listener));
        }
        Some(End { net: self, pointer, close: self.slots.close_recv })
    }

    /// Connects the ranks in a ring. Returns the end that sends to the next rank, and the end that
    /// receives from the previous one.
    pub fn ring(&self) -> (End<'_>, End<'_>) {
        self.ring_after(|| ())
    }

    /// As [`Net::ring`], with a call between listening and connecting. One thread drives both ends,
    /// so a call that blocked would never return.
    pub fn ring_after(&self, listening: impl FnOnce()) -> (End<'_>, End<'_>) {
        let (handle, listener) = self.listen(self.device.get()).unwrap();
        listening();
        let mut next =
            self.rank.all_gather(&handle).swap_remove(self.rank.next()).try_into().unwrap();
        let (mut sender, mut receiver) = (None, None);
        wait_until("connect and accept", || {
            // SAFETY: the listener is open until there is a receiver.
            receiver = receiver.take().or_else(|| unsafe { self.accept(listener) });
            sender = sender.take().or_else(|| self.connect(&mut next).unwrap());
            sender.is_some() && receiver.is_some()
        });
        sender.zip(receiver).unwrap()
    }
}

impl Drop for Net<'_> {
    fn drop(&mut self) {
        if self.table != NetTable::V10 {
            // SAFETY: every end borrows the table, so all are closed.
            ok(unsafe { (self.later().finalize)(self.context) });
        }
        let link = match self.rank.link() {
            "local" => "tcp",
            "mlx5" => "verbs",
            link => link,
        };
        let logged = log::take_traffic("sent", link);
        assert_eq!(logged, self.sent.get().unwrap_or(logged), "messages and bytes over {link}");
    }
}

/// A `sendComm` or a `recvComm`.
pub struct End<'a> {
    net: &'a Net<'a>,
    pointer: Opaque,
    close: unsafe extern "C" fn(Opaque) -> Status,
}

impl End<'_> {
    /// The pointer that the table's functions take for this object.
    pub fn pointer(&self) -> Opaque {
        self.pointer
    }

    /// Registers a copy of `bytes`.
    pub fn buffer(&self, kind: Kind, bytes: &[u8]) -> Buffer<'_> {
        // NCCL sends empty messages from regions that are not empty.
        let (memory, mut region) = (Memory::new(kind, bytes.len().max(1)), null_mut());
        memory.write(0, bytes);
        let (data, length, kind) = (memory.span(0, 0), memory.length(), memory.pointer_type());
        // SAFETY: the buffer keeps the memory until it is deregistered.
        ok(unsafe { (self.net.slots.reg_mr)(self.pointer, data, length, kind, &mut region) });
        Buffer { end: self, region, size: bytes.len(), memory }
    }

    /// Calls `isend` once.
    pub fn try_send<'b>(
        &self,
        buffer: &'b Buffer,
        tag: c_int,
    ) -> Result<Option<Request<'b>>, Status> {
        let (Buffer { region, size, .. }, data) = (buffer, buffer.span(0, 0));
        let (send, mut request) = (self.net.slots.isend, STALE);
        // SAFETY: the request borrows the buffer.
        outcome(unsafe {
            send(self.pointer, data, *size, tag, *region, null_mut(), &mut request)
        })?;
        if !request.is_null() {
            let sent = &self.net.sent;
            sent.set(sent.get().map(|(messages, bytes)| (messages + 1, bytes + *size as u64)));
        }
        Ok(Request::new(buffer.end, request, 1))
    }

    /// Calls `isend` until it can post.
    pub fn send<'b>(&self, buffer: &'b Buffer, tag: c_int) -> Request<'b> {
        wait_for("isend", || self.try_send(buffer, tag).unwrap())
    }

    /// Calls `irecv` once, for buffers with their tags. With `optional`, it says as NCCL does for
    /// its low-latency protocols that the completion is not needed.
    pub fn try_receive<'b>(
        &self,
        group: &[(&'b Buffer, c_int)],
        optional: bool,
    ) -> Result<Option<Request<'b>>, Status> {
        let (mut data, mut regions) = addresses_and_regions(group);
        let (mut sizes, mut tags): (Vec<_>, Vec<_>) =
            group.iter().map(|(buffer, tag)| (buffer.size, *tag)).unzip();
        let mut profiles = vec![null_mut(); group.len()];
        let mut request = if optional { OPTIONAL } else { STALE };
        // SAFETY: each list has an entry for each buffer, and the request borrows the buffers.
        outcome(unsafe {
            (self.net.slots.irecv)(
                self.pointer,
                group.len() as c_int,
                data.as_mut_ptr(),
                sizes.as_mut_ptr(),
                tags.as_mut_ptr(),
                regions.as_mut_ptr(),
                profiles.as_mut_ptr(),
                &mut request,
            )
        })?;
        Ok(Request::new(group[0].0.end, request, group.len()))
    }

    /// Calls `irecv` for one buffer, with tag 0, until it can post.
    pub fn receive<'b>(&self, buffer: &'b Buffer) -> Request<'b> {
        wait_for("irecv", || self.try_receive(&[(buffer, 0)], false).unwrap())
    }

    /// Calls `iflush` for a buffer that has received `size` bytes, and waits for it.
    pub fn flush(&self, buffer: &Buffer, size: usize) {
        let (mut data, mut region) = (buffer.span(0, 0), buffer.region);
        let (flush, mut size, mut request) = (self.net.slots.iflush, size as c_int, STALE);
        // SAFETY: each list has one entry.
        ok(unsafe { flush(self.pointer, 1, &mut data, &mut size, &mut region, &mut request) });
        if let Some(request) = Request::new(self, request, 0) {
            request.wait().unwrap();
        }
    }
}

fn addresses_and_regions(group: &[(&Buffer, c_int)]) -> (Vec<*mut c_void>, Vec<Opaque>) {
    group.iter().map(|(buffer, _)| (buffer.span(0, 0), buffer.region)).unzip()
}

impl Drop for End<'_> {
    fn drop(&mut self) {
        // SAFETY: its buffers and requests borrow it, so they are gone.
        ok(unsafe { (self.close)(self.pointer) });
    }
}

/// Memory that is registered with one end.
pub struct Buffer<'a> {
    end: &'a End<'a>,
    region: Opaque,
    size: usize,
    memory: Memory,
}

impl std::ops::Deref for Buffer<'_> {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.memory
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        // SAFETY: the region is registered with this end.
        ok(unsafe { (self.end.net.slots.dereg_mr)(self.end.pointer, self.region) });
    }
}

/// NCCL does not clear a request before a call.
const STALE: Opaque = std::ptr::without_provenance_mut(0xdead);
/// `NCCL_NET_OPTIONAL_RECV_COMPLETION`.
const OPTIONAL: Opaque = std::ptr::without_provenance_mut(1);

/// A posted send, receive or flush.
#[must_use]
pub struct Request<'a> {
    end: &'a End<'a>,
    pointer: Opaque,
    buffers: usize,
}

impl<'a> Request<'a> {
    fn new(end: &'a End<'a>, pointer: Opaque, buffers: usize) -> Option<Self> {
        assert!(pointer != STALE && pointer != OPTIONAL, "the request was not written");
        (!pointer.is_null()).then_some(Self { end, pointer, buffers })
    }

    /// Calls `test` once. Gives each buffer's size when done, after which the request is dead.
    pub fn test(&self) -> Result<Option<Vec<usize>>, Status> {
        let (mut done, mut sizes) = (-1, vec![-1; self.buffers]);
        let out = if sizes.is_empty() { null_mut() } else { sizes.as_mut_ptr() };
        // SAFETY: there is room for a size for each buffer.
        outcome(unsafe { (self.end.net.slots.test)(self.pointer, &mut done, out) })?;
        assert!(done == 0 || done == 1, "done is {done}");
        Ok((done == 1).then(|| sizes.into_iter().map(|size| size.try_into().unwrap()).collect()))
    }

    /// Calls `test` until the request is done or has failed.
    #[track_caller]
    pub fn wait(self) -> Result<Vec<usize>, Status> {
        wait_for("a request", || self.test().transpose())
    }

    /// Tests all requests in turn, as one proxy thread does, and returns their sizes.
    #[track_caller]
    pub fn wait_all(requests: impl IntoIterator<Item = Self>) -> Vec<Vec<usize>> {
        let mut all: Vec<_> = requests.into_iter().map(|request| (request, None)).collect();
        wait_until("requests", || {
            for (request, sizes) in all.iter_mut().filter(|(_, sizes)| sizes.is_none()) {
                *sizes = request.test().unwrap();
            }
            all.iter().all(|(_, sizes)| sizes.is_some())
        });
        all.into_iter().filter_map(|(_, sizes)| sizes).collect()
    }
}
