//! Checks of how a job comes by the library and its settings.

use std::ffi::OsString;

use anyhow::{Result, ensure};

use super::card::on_virtual_connectx;
use super::collective_checks::require_served;
use super::run::Site;
use super::{Check, RELEASE, Sharing};

const RANKS: usize = 2;

pub fn all() -> Vec<Check> {
    vec![
        Check::new("own handle".to_owned(), Sharing::Together, own_handle),
        Check::new("settings in a file".to_owned(), Sharing::Together, settings_in_a_file),
    ]
}

/// Nothing is preloaded, and the program has not loaded NCCL. The net plugin only brings NCCL's logger.
fn own_handle(site: &Site) -> Result<String> {
    let job = site
        .job("local", RANKS)
        .with("VLLM_NCCL_SO_PATH", site.library())
        .with("GENEVER_COLLECTIVES", "always");
    let output = job.on(RELEASE)?.within(45).python("own_handle.py", "")?;
    output.require_verdicts()?;
    require_served(&output, false)
}

/// NCCL copies the file into the environment at its first call, which for rank 1 comes after Genever has read
/// its settings.
fn settings_in_a_file(site: &Site) -> Result<String> {
    const SETTINGS: &str = "NCCL_IB_TC=106\nNCCL_SOCKET_IFNAME==lo\n";
    const CLASS: &str = "traffic class 106 ";
    const INTERFACE: &str = "the interface lo at 127.0.0.1, by NCCL_SOCKET_IFNAME==lo";
    let unset = ["env", "-u", "NCCL_SOCKET_IFNAME", "-u", "NCCL_IB_TC"].map(OsString::from);
    let job = site
        .stock_job("genever", RANKS)
        .with("GENEVER_LINK", "verbs")
        .with("GENEVER_COLLECTIVES", "never")
        .through(unset)
        .through(site.launcher());
    let folder = job.folder().to_owned();
    let file = folder.join("nccl.conf");
    std::fs::create_dir_all(&folder)?;
    std::fs::write(&file, SETTINGS)?;
    let (job, card) = on_virtual_connectx(site, job.with("NCCL_CONF_FILE", file), "roce")?;
    let output = job.python("one_all_reduce.py", "")?;
    output.require_verdicts()?;
    output.require_logged(CLASS)?;
    let mut lines = output.logs.iter().flat_map(|log| log.lines());
    let other = lines.find(|line| line.contains("RoCE traffic class") && !line.contains(CLASS));
    ensure!(other.is_none(), "a rank logged {other:?}");
    // The interface is chosen before NCCL passes its logger, so that line is on standard error.
    for rank in 0..RANKS {
        let text = std::fs::read_to_string(folder.join(format!("output-{rank}.txt")))?;
        ensure!(text.contains(INTERFACE), "rank {rank} did not log {INTERFACE:?}");
    }
    let bytes = card.require_carried("verbs", 1 << 20)?;
    Ok(format!("{RANKS} ranks have {CLASS}and lo; the card carried {bytes} bytes"))
}
