//! Finding Genever's library: beside this program in a build folder, or in `../lib` once installed.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// The file that cargo builds. In the packages, this name leads to [`INSTALLED`].
pub const NAME: &str = "libnccl_net_genever.so";
/// The file that NCCL opens for `NCCL_NET_PLUGIN=genever`.
pub const ALIAS: &str = "libnccl-net-genever.so";
/// The library in the wheel and the tarball.
pub const INSTALLED: &str = "libgenever.so";
/// The hard link to [`NAME`] that [`for_loading`] keeps in a build folder.
pub const LINK: &str = "libgenever-link.so";
/// DeepEP takes every mapped file with this in its path for NCCL, and refuses a process with two.
const MARK_OF_NCCL: &str = "libnccl";
/// NCCL truncates a plugin's path beyond this length.
const MAX_PATH_BYTES: usize = 254;

/// The absolute path of the library, or of the `named` one, if NCCL and the loader can be given it.
pub fn find(named: Option<&Path>) -> Result<PathBuf> {
    let library = find_for_nccl(named)?;
    ensure!(
        !library.to_string_lossy().contains([' ', ':']),
        "LD_PRELOAD cannot hold {}: move it to a path with no space or colon",
        library.display()
    );
    Ok(library)
}

/// As [`find`], for a path that only NCCL is given.
pub fn find_for_nccl(named: Option<&Path>) -> Result<PathBuf> {
    let program = std::env::current_exe().context("finding this program's folder")?;
    let beside = || {
        [NAME.to_owned(), format!("../lib/{INSTALLED}"), format!("../lib/{NAME}")]
            .map(|at| program.with_file_name(at))
    };
    let places = named.map_or_else(|| beside().into(), |named| vec![named.to_owned()]);
    let found =
        places.iter().filter(|place| place.is_file()).find_map(|place| place.canonicalize().ok());
    let mut library = found.with_context(|| {
        let places: Vec<_> = places.iter().map(|place| place.display().to_string()).collect();
        format!("there is no library at {}", places.join(" or "))
    })?;
    let installed = library.with_file_name(INSTALLED);
    if [NAME, ALIAS].iter().any(|name| library.ends_with(name)) && installed.is_file() {
        library = installed;
    }
    ensure!(
        !library.to_string_lossy().contains(','),
        "NCCL_NET_PLUGIN cannot hold {}: move it to a path with no comma",
        library.display()
    );
    ensure!(
        library.as_os_str().len() <= MAX_PATH_BYTES,
        "NCCL_NET_PLUGIN cannot hold {}: move it to a path of at most {MAX_PATH_BYTES} bytes",
        library.display()
    );
    Ok(library)
}

/// The path by which a job should load `library`: one that DeepEP accepts, or else with a warning.
///
/// A process's map shows the target of a symbolic link, but a hard link's own name. The loader knows a
/// file by its inode, so it loads a hard link and the original only once.
pub fn for_loading(library: PathBuf) -> PathBuf {
    const REFUSAL: &str = "DeepEP will take it for a second NCCL, and refuse to start";
    let mut path = library;
    if path.ends_with(NAME) {
        let link = path.with_file_name(LINK);
        if let Err(error) = keep_linked(&path, &link) {
            tracing::warn!(
                "{} is loaded by that name, since the link {LINK} cannot be made beside it: {error}. {REFUSAL}",
                path.display()
            );
            return path;
        }
        path = link;
    }
    if path.to_string_lossy().contains(MARK_OF_NCCL) {
        tracing::warn!("{} has {MARK_OF_NCCL} in its path. {REFUSAL}", path.display());
    }
    path
}

/// Makes `link` a hard link to `library`, unless it is one. Each build replaces the library's inode.
fn keep_linked(library: &Path, link: &Path) -> std::io::Result<()> {
    let identity = |path: &Path| path.symlink_metadata().map(|file| (file.dev(), file.ino()));
    if identity(link).ok() == Some(identity(library)?) {
        return Ok(());
    }
    // Other ranks, also on other hosts, may be doing the same, or loading the link.
    let fresh = link.with_extension(format!("{:016x}", fastrand::u64(..)));
    std::fs::hard_link(library, &fresh)?;
    let renamed = std::fs::rename(&fresh, link);
    // Renaming does nothing if another rank has made the link meanwhile.
    let _ = std::fs::remove_file(&fresh);
    renamed
}
