//! What makes NVSHMEM load Genever as its transport, and when its own is the better one.

use std::ffi::{OsString, c_int};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use genever_gin_abi::nvshmem::{KNOWN_MAJORS, TRANSPORT_STEM};
use genever_transport::LinkChoice;
use genever_transport::survey::RdmaPort;

use crate::doctor::{System, gpus_may_ring};
use crate::library;

/// With these, NVSHMEM opens the `ibgda` transport and no other remote one.
pub const VARIABLES: [(&str, &str); 2] =
    [("NVSHMEM_IB_ENABLE_IBGDA", "1"), ("NVSHMEM_REMOTE_TRANSPORT", "none")];

/// Returns a sentence if Genever should leave NVSHMEM to its own IBGDA transport on this host. That needs a
/// ConnectX which can register GPU memory, and a way to ring it. Naming a link of the engine overrules this.
pub fn aside(link: LinkChoice, ports: &[RdmaPort], system: &System) -> Option<String> {
    let is_usable =
        |port: &&RdmaPort| port.device.starts_with("mlx5") && (port.dma_buf || port.peer_memory);
    let cause = match link {
        LinkChoice::Local | LinkChoice::Tcp | LinkChoice::Verbs => return None,
        LinkChoice::Mlx5 => "the link mlx5 asks for a ConnectX, which it drives itself".to_owned(),
        LinkChoice::Auto => {
            let port = ports.iter().find(is_usable)?;
            if gpus_may_ring(system) != Some(true) && !system.has("/dev/gdrdrv") {
                return None;
            }
            format!("this host has what that needs on {}", port.device)
        }
    };
    Some(format!(
        "NVSHMEM keeps its own IBGDA transport, since {cause}. NVSHMEM_IB_ENABLE_IBGDA=1 turns that on, \
         and --link verbs or --link tcp uses Genever instead"
    ))
}

/// Returns the files to preload, as a list for `LD_PRELOAD`. Each has the SONAME of one version of NVSHMEM's
/// transport, and leads to `library`, which refuses the versions that it does not support.
///
/// Their own names are not those SONAMEs and do not start with `lib`, so neither NVSHMEM nor `ldconfig` finds them.
pub fn forwarders(library: &Path) -> Result<OsString> {
    let files: Vec<_> =
        KNOWN_MAJORS.map(|major| forwarder(library, major)).collect::<Result<_>>()?;
    Ok(std::env::join_paths(files)?)
}

fn forwarder(library: &Path, major: c_int) -> Result<PathBuf> {
    let file = library.with_file_name(format!("genever-nvshmem-{major}.so"));
    if !file.is_file() && library.ends_with(library::LINK) {
        link_in_build_folder(&file, major).with_context(|| format!("making {}", file.display()))?;
    }
    ensure!(
        file.is_file(),
        "--nvshmem needs {}, which comes with the wheel and the tarball",
        file.display()
    );
    Ok(file)
}

/// Cargo does not build the forwarders. They have no code, so one that is made here serves every later build.
fn link_in_build_folder(file: &Path, major: c_int) -> Result<()> {
    // Other ranks may be doing the same.
    let fresh = file.with_extension(format!("{:016x}", fastrand::u64(..)));
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-nostdlib", "-o"]).arg(&fresh).arg("-L").arg(file.with_file_name(""));
    cc.arg(format!("-Wl,-soname,{TRANSPORT_STEM}{major},-rpath,$ORIGIN,--no-as-needed"));
    // A sanitizer's or an older Genever's preload must not reach the linker.
    cc.arg(format!("-l:{}", library::LINK)).env_remove("LD_PRELOAD");
    let output = cc.output().context("running cc")?;
    ensure!(
        output.status.success(),
        "cc failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(std::fs::rename(&fresh, file)?)
}
