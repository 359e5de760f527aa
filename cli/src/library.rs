//! Finding Genever's library: beside this program in a build folder, or in `../lib` once installed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub const NAME: &str = "libnccl_net_genever.so";
/// The file that NCCL opens for `NCCL_NET_PLUGIN=genever`.
pub const ALIAS: &str = "libnccl-net-genever.so";
/// NCCL cuts off a longer name.
const MAX_PATH_BYTES: usize = 254;

/// The absolute path of the library, or of the `named` one, if NCCL and the loader can be given it.
pub fn find(named: Option<&Path>) -> Result<PathBuf> {
    let program = std::env::current_exe().context("finding this program's folder")?;
    let beside =
        || [NAME.to_owned(), format!("../lib/{NAME}")].map(|at| program.with_file_name(at));
    let places = named.map_or_else(|| beside().into(), |named| vec![named.to_owned()]);
    let found =
        places.iter().filter(|place| place.is_file()).find_map(|place| place.canonicalize().ok());
    let library = found.with_context(|| {
        let places: Vec<_> = places.iter().map(|place| place.display().to_string()).collect();
        format!("there is no library at {}", places.join(" or "))
    })?;
    ensure!(
        !library.to_string_lossy().contains([' ', ':', ',']),
        "LD_PRELOAD and NCCL_NET_PLUGIN cannot hold {}: move it to a path with no space, colon or comma",
        library.display()
    );
    ensure!(
        library.as_os_str().len() <= MAX_PATH_BYTES,
        "NCCL_NET_PLUGIN cannot hold {}: move it to a path of at most {MAX_PATH_BYTES} bytes",
        library.display()
    );
    Ok(library)
}
