//! What lies behind a rank's part of a window, and which processor is to touch it.
//!
//! A virtual range may be made of many physical segments, in GPU or host memory. The CPU reaches one in
//! host memory only if it was granted access, so the kind that the caller names is not the last word.

use genever_kernels::{Context, Segment};

use super::share::may_map_host_segments;
use crate::error::{Error, Result};
use crate::memory::{Address, MemoryKind, Space};
use crate::ranks::Ranks;

/// Who posts the operations on a window, and how its data is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Users {
    Anyone,
    Kernels,
    /// Anyone, and no reader polls the data: see [`Part::is_staging`](super::Part::is_staging).
    Staging,
}

/// This rank's part of a window, checked.
pub(crate) struct Backing {
    /// Its kind says which processor touches it, and not where it lies.
    pub own: Address,
    pub length: u64,
    /// Its physical segments. This is empty if the CPU touches it.
    pub segments: Vec<Segment>,
}

impl Backing {
    /// Describes `length` bytes of virtual memory at `address`, which the GPU touches.
    pub fn on_gpu(context: &Context, address: u64, length: u64) -> Result<Self> {
        let own = Address { at: address, kind: MemoryKind::Gpu };
        Ok(Self { own, length, segments: context.segments(address, length)? })
    }

    pub fn has_host_segment(&self) -> bool {
        self.segments.iter().any(|segment| segment.on_host)
    }

    /// Finds out what lies behind `length` bytes, which the caller takes for memory of the kind in `named`.
    pub fn examine(
        ranks: &Ranks,
        space: &Space,
        named: Address,
        length: u64,
        users: Users,
    ) -> Result<Self> {
        let address = named.at;
        if address == 0 || length == 0 || address.checked_add(length).is_none() {
            return Err(Error::Usage(format!("{length} bytes at {address:#x} cannot be a window")));
        }
        let for_cpu = Backing { own: named, length, segments: Vec::new() };
        let context = match (space.context(), named.kind) {
            (Some(context), MemoryKind::Gpu) => context,
            (Some(context), MemoryKind::Host) if context.is_virtual_memory(address) => context,
            (_, MemoryKind::Host) => return Ok(for_cpu),
            (None, MemoryKind::Gpu) => {
                return Err(Error::Usage(
                    "GPU memory cannot be registered: this communicator works on host memory"
                        .to_owned(),
                ));
            }
        };
        let segments = context.segments(address, length).map_err(|error| {
            Error::Usage(format!(
                "the {length} bytes at {address:#x} are not virtual GPU memory, or not all mapped ({error}): \
                 allocate windows with ncclMemAlloc or cuMemCreate, not cudaMalloc"
            ))
        })?;
        let by_cpu = named.kind == MemoryKind::Host
            && segments.iter().all(|segment| segment.cpu_has_access)
            && !(users == Users::Kernels && all_can_map(ranks, &segments));
        let on_host = segments.iter().filter(|segment| segment.on_host).count();
        if segments.len() > 1 || on_host > 0 {
            tracing::info!(
                "a window of {length} bytes has {} segments, {on_host} of them in host memory, \
                 and the {} serves it",
                segments.len(),
                if by_cpu { "CPU" } else { "GPU" }
            );
        }
        let own = Address { at: address, kind: MemoryKind::Gpu };
        Ok(if by_cpu { for_cpu } else { Backing { own, length, segments } })
    }
}

/// Returns true if every rank's engine kernel could copy to these segments in host memory by itself.
/// Otherwise the CPU serves them better, since it sends their bytes from where they lie.
fn all_can_map(ranks: &Ranks, segments: &[Segment]) -> bool {
    segments.iter().all(|segment| segment.is_shareable)
        && ranks.peers.iter().all(may_map_host_segments)
}
