//! Memory that every context of the process can reach: virtual-memory (VMM) allocations on the GPU,
//! and portable pinned memory on the host. `cudaMalloc` memory belongs to one context.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{
    self, CUdevice_attribute, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType, CUmemAllocationProp, CUmemAllocationType,
    CUmemGenericAllocationHandle, CUmemLocation, CUmemLocationType,
};

use crate::driver::{Error, Result, cuda, released};
use crate::gpu::{Context, Gpu};
use crate::held::{GPU_MEMORY, Gauge, Held, PINNED_MEMORY};
use crate::release::release;
use crate::segments::Segment;

pub(crate) const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// One reference to physical memory. Used only while its context is current.
pub(crate) struct Allocation(pub CUmemGenericAllocationHandle);

impl Allocation {
    /// The allocation that is mapped at `address`. Fails for anything but VMM memory.
    pub fn at(address: u64) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the driver only looks the address up.
        unsafe { cuda!(cuMemRetainAllocationHandle(&mut handle, address as *mut c_void))? };
        Ok(Self(handle))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this reference is ours; a mapping holds its own.
        released(unsafe { cuda!(cuMemRelease(self.0)) });
    }
}

fn location(gpu: Gpu) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: gpu.0 }
}

/// VMM memory, our own or a peer's, mapped into one range of this process.
#[derive(Debug)]
pub struct DeviceMemory {
    address: u64,
    length: usize,
    /// The lengths of the segments that are mapped, one after the other from the start.
    mapped: Vec<usize>,
    /// Counts the memory in its gauge. `None` if it belongs to another process.
    held: Option<Held>,
    context: Arc<Context>,
}

impl DeviceMemory {
    /// Allocates at least `length` uninitialised bytes that other processes and NICs can map.
    pub fn new(context: &Arc<Context>, length: usize) -> Result<Self> {
        let gpu = context.gpu();
        let for_nics =
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
        let for_nics = gpu.attribute(for_nics)? != 0;
        Self::create(context, length, &[location(gpu)], for_nics, &GPU_MEMORY)
    }

    /// Allocates at least `length` uninitialised bytes of pinned host memory, on the GPU's NUMA node. Kernels
    /// and the CPU reach them at the same address.
    pub fn on_host(context: &Arc<Context>, length: usize) -> Result<Self> {
        let gpu = context.gpu();
        // A host without NUMA reports -1.
        let id = gpu.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID)?.max(0);
        let host = CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA, id };
        Self::create(context, length, &[host, location(gpu)], false, &PINNED_MEMORY)
    }

    /// The memory lies at the first of `users`, and all of them may read and write it.
    fn create(
        context: &Arc<Context>,
        length: usize,
        users: &[CUmemLocation],
        for_nics: bool,
        gauge: &'static Gauge,
    ) -> Result<Self> {
        // SAFETY: all-zero bytes are valid for this C structure: each enum has a variant 0.
        let mut properties: CUmemAllocationProp = unsafe { std::mem::zeroed() };
        properties.type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.requestedHandleTypes = DESCRIPTOR;
        properties.location = users[0];
        properties.allocFlags.gpuDirectRDMACapable = u8::from(for_nics);
        context.enter(|| {
            let mut granule = 0;
            let mut handle = 0;
            let smallest = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
            // SAFETY: the output is a local.
            unsafe { cuda!(cuMemGetAllocationGranularity(&mut granule, &properties, smallest))? };
            let length = length
                .max(1)
                .checked_next_multiple_of(granule)
                .ok_or_else(|| Error::Unsupported(format!("{length} bytes cannot be allocated")))?;
            // SAFETY: the output is a local.
            unsafe { cuda!(cuMemCreate(&mut handle, length, &properties, 0))? };
            let allocation = Allocation(handle);
            let mut memory = Self::reserve(context, length)?;
            memory.map(&allocation, length, users)?;
            memory.held = Some(gauge.hold(length));
            Ok(memory)
        })
    }

    /// Maps an allocation of `length` bytes that a process exported. Fails if this GPU cannot
    /// reach it.
    pub fn import(context: &Arc<Context>, descriptor: BorrowedFd, length: usize) -> Result<Self> {
        let mut memory = Self::reserve(context, length)?;
        memory.append(descriptor, length)?;
        Ok(memory)
    }

    /// Reserves addresses for `length` bytes, which [`DeviceMemory::append`] fills.
    pub fn reserve(context: &Arc<Context>, length: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the output is a local.
        context.enter(|| unsafe { cuda!(cuMemAddressReserve(&mut address, length, 0, 0, 0)) })?;
        Ok(Self { address, length, mapped: Vec::new(), held: None, context: context.clone() })
    }

    /// Maps an allocation of `length` bytes that a process exported, after those that are mapped.
    /// Fails if this GPU cannot reach it.
    pub fn append(&mut self, descriptor: BorrowedFd, length: usize) -> Result<()> {
        self.context.clone().enter(|| {
            let mut handle = 0;
            let descriptor = descriptor.as_raw_fd() as usize as *mut c_void;
            // SAFETY: the output is a local, and the driver does not take over the descriptor.
            unsafe { cuda!(cuMemImportFromShareableHandle(&mut handle, descriptor, DESCRIPTOR))? };
            self.map(&Allocation(handle), length, &[location(self.context.gpu())])
        })
    }

    /// The context must be current.
    fn map(
        &mut self,
        allocation: &Allocation,
        length: usize,
        users: &[CUmemLocation],
    ) -> Result<()> {
        let offset: usize = self.mapped.iter().sum();
        if length > self.length - offset {
            return Err(Error::Unsupported(format!(
                "a segment of {length} bytes at offset {offset} overruns a range of {} bytes",
                self.length
            )));
        }
        let address = self.address + offset as u64;
        // SAFETY: the range is reserved, and nothing is mapped there.
        unsafe { cuda!(cuMemMap(address, length, 0, allocation.0, 0))? };
        self.mapped.push(length);
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access: Vec<_> =
            users.iter().map(|&location| CUmemAccessDesc { location, flags }).collect();
        // SAFETY: the range was just mapped.
        unsafe { cuda!(cuMemSetAccess(address, length, access.as_ptr(), access.len())) }
    }

    /// Where the memory starts.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let (start, length) = (self.address, self.length);
        let (mapped, held) = (std::mem::take(&mut self.mapped), self.held.take());
        // SAFETY: the range is ours, and those who hand its address to kernels keep `self` alive.
        release(&self.context, move || unsafe {
            let (mut address, _held) = (start, held);
            for length in mapped {
                cuda!(cuMemUnmap(address, length))?;
                address += length as u64;
            }
            cuda!(cuMemAddressFree(start, length))
        });
    }
}

/// What another process needs to map a range of GPU memory.
#[derive(Debug)]
pub struct Export {
    /// A file descriptor for the whole allocation.
    pub descriptor: OwnedFd,
    /// The allocation's length.
    pub length: usize,
    /// Where the range starts within it.
    pub offset: u64,
}

impl Context {
    /// Whether `address` lies in a VMM allocation.
    pub fn is_virtual_memory(&self, address: u64) -> bool {
        self.enter(|| Allocation::at(address).map(drop)).is_ok()
    }

    /// Exports a range of VMM memory. `None` if it spans allocations; an error if its allocation
    /// was not made for sharing.
    pub fn export(&self, address: u64, length: u64) -> Result<Option<Export>> {
        self.enter(|| {
            let Segment { start, length: whole, .. } = Segment::at(address)?;
            if address + length > start + whole as u64 {
                return Ok(None);
            }
            let allocation = Allocation::at(address)?;
            let mut descriptor = -1;
            // SAFETY: for this handle type the output is one `int`: a new descriptor that we own.
            let descriptor = unsafe {
                let output = (&raw mut descriptor).cast();
                cuda!(cuMemExportToShareableHandle(output, allocation.0, DESCRIPTOR, 0))?;
                OwnedFd::from_raw_fd(descriptor)
            };
            Ok(Some(Export { descriptor, length: whole, offset: address - start }))
        })
    }
}

/// Pinned host memory. Kernels of every context reach it at its host address.
#[derive(Debug)]
pub struct PinnedMemory {
    address: u64,
    held: Option<Held>,
    context: Arc<Context>,
}

impl PinnedMemory {
    /// Allocates `length` zeroed bytes.
    pub fn new(context: &Arc<Context>, length: usize) -> Result<Self> {
        let mut start = null_mut();
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the output is a local.
        context.enter(|| unsafe { cuda!(cuMemHostAlloc(&mut start, length, flags)) })?;
        // SAFETY: the allocation has `length` bytes and no other user yet.
        unsafe { start.write_bytes(0, length) };
        Ok(Self {
            address: start as u64,
            held: Some(PINNED_MEMORY.hold(length)),
            context: context.clone(),
        })
    }

    /// Where the memory starts.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        let (address, held) = (self.address, self.held.take());
        release(&self.context, move || {
            let _held = held;
            // SAFETY: the allocation is ours, and those who hand its address out keep `self` alive.
            unsafe { cuda!(cuMemFreeHost(address as *mut c_void)) }
        });
    }
}
