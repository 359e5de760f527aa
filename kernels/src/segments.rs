//! The physical allocations behind a range of virtual memory.

use std::mem::{MaybeUninit, offset_of};

use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAllocationProp, CUmemLocation, CUmemLocationType,
};

use crate::driver::{Result, cuda};
use crate::gpu::Context;
use crate::memory::{Allocation, DESCRIPTOR};

/// One physical allocation, where this process has mapped it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Segment {
    /// Where its mapping starts.
    pub start: u64,
    /// In bytes.
    pub length: usize,
    /// Whether it lies in host memory.
    pub on_host: bool,
    /// Whether the CPU may read and write it here. Even for host memory, that access must have been
    /// granted.
    pub cpu_has_access: bool,
    /// Whether it was made to be exported as a file descriptor.
    pub is_shareable: bool,
}

impl Context {
    /// The segments that hold `length` bytes at `address`, in order. Fails unless all the bytes are
    /// mapped VMM memory.
    pub fn segments(&self, address: u64, length: u64) -> Result<Vec<Segment>> {
        self.enter(|| {
            let mut segments = Vec::new();
            let mut next = address;
            while next - address < length {
                let segment = Segment::at(next)?;
                next = segment.start + segment.length as u64;
                segments.push(segment);
            }
            Ok(segments)
        })
    }
}

impl Segment {
    /// The segment that holds `address`. A context must be current.
    pub(crate) fn at(address: u64) -> Result<Self> {
        let allocation = Allocation::at(address)?;
        let (mut start, mut length) = (0, 0);
        // SAFETY: the outputs are locals.
        unsafe { cuda!(cuMemGetAddressRange_v2(&mut start, &mut length, address))? };
        // Some drivers give no start for a segment in host memory.
        if start == 0 {
            start = find_start(&allocation, address, length as u64);
        }

        let mut properties = MaybeUninit::<CUmemAllocationProp>::zeroed();
        // SAFETY: the output is a local.
        unsafe {
            cuda!(cuMemGetAllocationPropertiesFromHandle(properties.as_mut_ptr(), allocation.0))?
        };
        // A newer driver may write values that our enums lack, so the fields are read as numbers.
        // SAFETY: each offset is that of a 32-bit field, and all bytes are initialised.
        let field = |offset| unsafe { properties.as_ptr().byte_add(offset).cast::<u32>().read() };
        let handle_types = field(offset_of!(CUmemAllocationProp, requestedHandleTypes));
        let place = field(offset_of!(CUmemAllocationProp, location.type_));
        let node = field(offset_of!(CUmemAllocationProp, location.id)) as i32;
        let host = [
            CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST,
            CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA,
        ];
        let host = host.into_iter().find(|&kind| kind as u32 == place);
        Ok(Self {
            start,
            length,
            on_host: host.is_some(),
            cpu_has_access: host
                .is_some_and(|type_| may_write(CUmemLocation { type_, id: node }, address)),
            is_shareable: handle_types & DESCRIPTOR.0 != 0,
        })
    }
}

/// Where the mapping of `allocation` starts, which has `length` bytes and holds `address`. The driver
/// gives the same handle for every byte of a mapping.
fn find_start(allocation: &Allocation, address: u64, length: u64) -> u64 {
    let holds = |address| Allocation::at(address).is_ok_and(|other| other.0 == allocation.0);
    if holds(address + length - 1) {
        return address;
    }
    let (mut outside, mut inside) = (address.saturating_sub(length), address);
    while inside - outside > 1 {
        let middle = outside.midpoint(inside);
        if holds(middle) {
            inside = middle;
        } else {
            outside = middle;
        }
    }
    inside
}

/// Returns true if `location` may read and write `address`, and false if not or if the driver
/// cannot tell.
fn may_write(location: CUmemLocation, address: u64) -> bool {
    let mut flags = 0;
    // SAFETY: the output is a local.
    let asked = unsafe { cuda!(cuMemGetAccess(&mut flags, &location, address)) };
    if let Err(error) = &asked {
        tracing::info!("the CPU's access to host memory at {address:#x} is unknown: {error}");
    }
    asked.is_ok() && flags == CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as u64
}
