//! Agreeing that Genever can run on every rank's driver and GPU.

use genever_kernels::Gpu;
use genever_transport::{Error, Result};

/// Fails on every rank if the driver or the GPU of any is too old. Every rank must call this, also such a one:
/// its peers wait for it in `all_gather`.
pub fn agree(gpu: Gpu, all_gather: impl FnOnce(&[u8]) -> Result<Vec<u8>>) -> Result<()> {
    let mine = gpu.check_support();
    let all = all_gather(&[mine.is_ok().into()])?;
    mine?;
    match all.iter().position(|&is_supported| is_supported == 0) {
        Some(rank) => {
            Err(Error::Remote(format!("the driver or the GPU of rank {rank} is too old")))
        }
        None => Ok(()),
    }
}
