//! What lies behind a rank's part of a window, and which processor is to touch it.
//!
//! A virtual range may be made of many physical segments, in GPU or host memory. The CPU reaches one in
//! host memory only if it was granted access, so the kind that the caller names is not the last word.

use genever_kernels::Segment;

use super::Address;
use crate::error::{Error, Result};
use crate::group::Group;
use crate::memory::MemoryKind;

/// Who posts the operations on a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Users {
    Anyone,
    Kernels,
}

/// This rank's part of a window, checked.
pub(super) struct Backing {
    /// Its kind says which processor touches it, and not where it lies.
    pub own: Address,
    pub length: u64,
    /// Empty if the CPU touches it.
    pub segments: Vec<Segment>,
}

impl Backing {
    pub fn has_host_segment(&self) -> bool {
        self.segments.iter().any(|segment| segment.on_host)
    }
}

impl Group {
    /// Finds out what the bytes are, which the caller takes for memory of the kind in `named`.
    pub(super) fn examine(&self, named: Address, length: u64, users: Users) -> Result<Backing> {
        let address = named.at;
        if address == 0 || length == 0 || address.checked_add(length).is_none() {
            return Err(Error::Usage(format!("{length} bytes at {address:#x} cannot be a window")));
        }
        let for_cpu = Backing { own: named, length, segments: Vec::new() };
        let context = match (self.space().context(), named.kind) {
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
            && !(users == Users::Kernels && self.all_can_map(&segments));
        let on_host = segments.iter().filter(|segment| segment.on_host).count();
        if segments.len() > 1 || on_host > 0 {
            tracing::info!(
                "rank {}: a window of {length} bytes has {} segments, {on_host} of them in host memory, \
                 and the {} serves it",
                self.rank(),
                segments.len(),
                if by_cpu { "CPU" } else { "GPU" }
            );
        }
        let own = Address { at: address, kind: MemoryKind::Gpu };
        Ok(if by_cpu { for_cpu } else { Backing { own, length, segments } })
    }

    /// Whether every rank's engine kernel could copy to segments in host memory by itself. Otherwise
    /// the CPU serves them better, since it sends their bytes from where they lie.
    fn all_can_map(&self, segments: &[Segment]) -> bool {
        segments.iter().all(|segment| segment.is_shareable)
            && (0..self.ranks()).all(|peer| self.may_map_host_segments(peer))
    }
}
