//! A connected transport: its group, its queues and its registered memory.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;

use genever_gin_abi::ibgda::{FETCH_SLOT_BYTES, State};
use genever_gin_abi::nvshmem::{Body, MemoryHandle};
use genever_transport::{
    Error, Group, Link, LinkChoice, MemoryKind, RawOptions, RawQueues, Result, Settings, Space,
};
use parking_lot::Mutex;

use super::device_state::DeviceState;
use super::host_calls::HostCalls;
use super::options::Options;
use super::release::Interface;
use crate::edge::{input, unsigned};
use crate::process::process;

pub struct Connection {
    /// Dropped first, so that what kernels have posted is executed while its windows exist.
    queues: RawQueues,
    pub host_calls: HostCalls,
    device: Mutex<DeviceState>,
    shared: SharedState,
    group: Group,
}

/// NVSHMEM's copy of the device state, in host memory.
struct SharedState(NonNull<State>);

// SAFETY: the state is a global of NVSHMEM's, which it reads only between its calls that make us write it.
unsafe impl Send for SharedState {}
// SAFETY: as above, and each write is made under the lock of the `DeviceState`.
unsafe impl Sync for SharedState {}

impl SharedState {
    fn update(&self, device: &DeviceState) {
        // SAFETY: the caller of `Connection::new` vouches for the pointer.
        unsafe { self.0.write(State { version: self.0.as_ref().version, ..*device.state }) }
    }
}

impl Connection {
    /// Every rank must call this.
    ///
    /// # Safety
    /// NVSHMEM's pointers in `body` are null, or valid for as long as the connection.
    pub unsafe fn new(interface: Interface, body: &Body) -> Result<Self> {
        let no_state = || Error::Usage("NVSHMEM gave the transport no device state".to_owned());
        let shared =
            SharedState(NonNull::new(body.type_specific_shared_state).ok_or_else(no_state)?);
        let settings = &process()?.settings;
        // SAFETY: passed on to the caller.
        let mut group = unsafe { join(body, settings)? };
        // Only the engine executes NVSHMEM's work requests, and it reaches a ConnectX through verbs.
        if settings.link == LinkChoice::Auto && group.links().any(|link| link == Link::Mlx5) {
            drop(group);
            let mut settings = settings.clone();
            settings.link = LinkChoice::Verbs;
            // SAFETY: passed on to the caller.
            group = unsafe { join(body, &settings)? };
        }

        let options = group.agree("reading NVSHMEM's variables", Options::read(interface))?;
        let mut raw = RawOptions::default();
        (raw.contexts, raw.depth) = (options.queues_per_peer, options.depth);
        raw.result_bytes = (1 + options.fetch_slots) * FETCH_SLOT_BYTES;
        let queues = RawQueues::new(&group, &raw)?;
        let host_calls = HostCalls::new(&group, options.depth)?;
        let device =
            DeviceState::new(&group, &queues, &options, interface, body.log2_cumem_granularity);
        let device = group.agree("describing the queues to NVSHMEM", device)?;
        shared.update(&device);
        tracing::info!("NVSHMEM has {} queues of depth {} to each PE", raw.contexts, raw.depth);
        Ok(Self { queues, host_calls, device: Mutex::new(device), shared, group })
    }

    /// Registers a piece of the heap, which every rank must do, or else a buffer of this rank alone.
    ///
    /// # Safety
    /// The memory must be writable, and stay so until its handle is released.
    pub unsafe fn register(
        &self,
        address: u64,
        length: u64,
        local_only: bool,
    ) -> Result<MemoryHandle> {
        let kind = kind_of(self.group.space(), address, local_only);
        let window = if local_only {
            let kind = kind?;
            // SAFETY: passed on to the caller.
            let window = unsafe { self.group.register_local(address, length, kind)? };
            let mut device = self.device.lock();
            device.add_local(window.key(), address..address + length, kind)?;
            self.shared.update(&device);
            window
        } else {
            let kind = self.group.agree("examining NVSHMEM's heap", kind)?;
            // The window is strictly ordered, because any of its words may serve as a signal.
            // SAFETY: passed on to the caller.
            unsafe { self.group.register_with(address, length, kind, true)? }
        };
        Ok(self.host_calls.regions.insert(window, local_only))
    }

    /// Lets kernels use the piece of the heap at `offsets`, which this rank has registered as `handle`.
    pub fn publish(
        &self,
        handle: &MemoryHandle,
        heap_base: u64,
        offsets: Range<u64>,
    ) -> Result<()> {
        let key = self.host_calls.regions.key(handle)?;
        let mut device = self.device.lock();
        device.add_heap(key, heap_base, offsets)?;
        self.shared.update(&device);
        Ok(())
    }

    pub fn release(&self, handle: &MemoryHandle) -> Result<()> {
        let window = self.host_calls.regions.remove(handle)?;
        self.device.lock().remove(window.key())
    }

    /// Returns the first fault. Kernels may never notice one, so this is what ends a job that has failed.
    pub fn progress(&self) -> Result<()> {
        self.queues.check()?;
        self.host_calls.check()?;
        self.host_calls.rest();
        Ok(())
    }
}

/// Connects through NVSHMEM's bootstrap.
///
/// # Safety
/// As for [`Connection::new`].
unsafe fn join(body: &Body, settings: &Settings) -> Result<Group> {
    let (rank, ranks) = (unsigned(body.my_pe, "PE")?, unsigned(body.n_pes, "number of PEs")?);
    // SAFETY: passed on to the caller.
    let all_gather = unsafe { input(body.boot_handle, "bootstrap")? }.allgather;
    let all_gather = all_gather
        .ok_or_else(|| Error::Usage("NVSHMEM's bootstrap has no allgather".to_owned()))?;
    let exchange = |mine: &[u8]| {
        let mut all = vec![0u8; mine.len() * ranks];
        let (from, to) = (mine.as_ptr().cast(), all.as_mut_ptr().cast());
        // SAFETY: `all` has room for every rank.
        match unsafe { all_gather(from, to, mine.len() as c_int, body.boot_handle) } {
            0 => Ok(all),
            code => Err(Error::Remote(format!("NVSHMEM's allgather returned {code}"))),
        }
    };
    Group::join(rank, &Space::current(settings)?, settings, exchange, &|| false)
}

/// NVSHMEM does not say where the memory lies that it registers.
fn kind_of(space: &Space, address: u64, local_only: bool) -> Result<MemoryKind> {
    if space.context().is_some_and(|context| context.is_virtual_memory(address)) {
        return Ok(MemoryKind::Gpu);
    }
    let (_reader, writer) =
        std::io::pipe().map_err(|error| Error::System(format!("making a pipe: {error}")))?;
    // SAFETY: the kernel only reads the byte, and returns an error if the CPU cannot.
    if unsafe { libc::write(writer.as_raw_fd(), address as *const _, 1) } == 1 {
        return Ok(MemoryKind::Host);
    }
    let remedy = match (space.kind(), local_only) {
        (MemoryKind::Host, _) => "unset GENEVER_MEMORY",
        (MemoryKind::Gpu, true) => "allocate it with nvshmem_malloc or cuMemCreate, not cudaMalloc",
        (MemoryKind::Gpu, false) => "unset NVSHMEM_DISABLE_CUDA_VMM",
    };
    Err(Error::Usage(format!(
        "the memory at {address:#x} is neither host memory nor virtual GPU memory: {remedy}"
    )))
}
