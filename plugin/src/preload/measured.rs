//! Where `GENEVER_COLLECTIVES=auto` takes a call from NCCL: only where that was measured to be faster.
//!
//! The harness's check "auto against nccl" measures ranks that share one Hopper GPU. That says nothing of
//! NVLink, PCIe or a network, so only such a job can gain.

use genever_collectives::{Call, Collective};
use genever_kernels::Gpu;
use genever_transport::{LinkChoice, Result, Settings};

/// The longest all-reduce that was faster, in bytes, by the number of ranks. None has been measured.
const ALL_REDUCE_BYTES: &[(usize, usize)] = &[];
const MEASURED_ARCHITECTURE: u32 = 9;

/// The calls that a job gains from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gains {
    all_reduce_bytes: usize,
}

impl Gains {
    /// Every rank gets the same answer. Only a job of a measured size needs `all_gather` for that.
    pub fn of(
        gpu: Gpu,
        ranks: usize,
        settings: &Settings,
        all_gather: impl FnOnce(&[u8]) -> Result<Vec<u8>>,
    ) -> Result<Option<Self>> {
        let Some(&(_, all_reduce_bytes)) =
            ALL_REDUCE_BYTES.iter().find(|&&(count, _)| count == ranks)
        else {
            return Ok(None);
        };
        let as_measured = gpu.architecture()? == MEASURED_ARCHITECTURE
            && matches!(settings.link, LinkChoice::Auto | LinkChoice::Local)
            && settings.sms == 0
            && settings.scratch_bytes >= Settings::default().scratch_bytes;
        let mine = [gpu.uuid()?.as_slice(), &[as_measured.into()]].concat();
        let alike = all_gather(&mine)?.chunks(mine.len()).all(|theirs| theirs == mine);
        Ok((alike && as_measured).then_some(Self { all_reduce_bytes }))
    }

    pub fn covers(&self, call: &Call) -> bool {
        call.collective == Collective::AllReduce && call.bytes() <= self.all_reduce_bytes
    }
}
