//! Registering a window on `mlx5`, where kernels carry the cards' own keys.

use genever_gin_abi::device;
use genever_gin_abi::mlx5::INVALID_KEY;
use genever_rdma::MemoryOrdering;
use zerocopy::IntoBytes;
use zerocopy::big_endian::U32;

use super::Window;
use super::backing::Backing;
use crate::error::{Error, Result};
use crate::group::Group;
use crate::memory::MemoryKind;
use crate::mlx5::{Fabric, Reach};

impl Group {
    /// # Safety
    /// As for [`Group::register`].
    pub(super) unsafe fn register_on_card(
        &self,
        fabric: &Fabric,
        backing: Result<Backing>,
        ordering: MemoryOrdering,
    ) -> Result<Window> {
        let mut switchboard = self.switchboard();
        let offered = backing.and_then(|backing| {
            let (key, Backing { own, length, .. }) = (self.reserve_key(false)?, &backing);
            let page = rustix::param::page_size();
            if own.kind == MemoryKind::Gpu && !own.at.is_multiple_of(page as u64) {
                return Err(Error::Usage(format!(
                    "on mlx5 a window in GPU memory must start on a page of {page} bytes, and {:#x} does not",
                    own.at
                )));
            }
            // SAFETY: the caller vouches for the memory, and the window owns the region.
            let region = unsafe { fabric.register(*own, *length, ordering) };
            let region = region.map_err(|error| explain(error, &backing))?;
            Ok((key, Reach::of(&region, *length), region))
        });
        let reach = offered.as_ref().map(|(_, reach, _)| *reach).map_err(Clone::clone);
        let parts = switchboard.all_gather("registering a window", reach, &|| false)?;
        drop(switchboard);
        let (key, _, region) = offered?;

        // Kernels count from the start of a page, so they cannot name a part that starts elsewhere.
        let for_kernels =
            |part: &Reach, key| U32::new(if part.start == 0 { key } else { INVALID_KEY });
        let keys: Vec<_> = parts.iter().map(|part| for_kernels(part, part.key)).collect();
        let lkey = for_kernels(&parts[self.rank()], region.local_key());
        let registration = Some(fabric.regions.add(key.value, region, parts));
        let description =
            self.space().allocate_private(size_of::<device::Window>() + keys.as_bytes().len());
        let window = description.and_then(|description| {
            let window = Window { key, description, _imports: Vec::new(), registration };
            let header = device::Window { rkeys: window.keys_address(), lkey, reserved: 0 };
            window.description.write(0, &[header.as_bytes(), keys.as_bytes()].concat())?;
            Ok(window)
        });
        self.agree("mapping a window", window)
    }
}

/// Adds what to try, if the window's segments may be why the card has refused it. Kernels carry the
/// card's keys, so on this link a window cannot be staged.
fn explain(error: Error, backing: &Backing) -> Error {
    let segments = backing.segments.len();
    let remedy = if backing.has_host_segment() {
        "the window has host memory, whose segments must be registered one by one and with access for the CPU"
            .to_owned()
    } else if segments > 1 {
        format!(
            "the window has {segments} segments, which need dma-buf and must all have the same properties"
        )
    } else {
        return error;
    };
    Error::System(format!("{error}; {remedy}; GENEVER_LINK=verbs stages such a window"))
}
