//! Genever's library, and the NCCL that would load it.

use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, anyhow};
use genever_gin_abi::nvshmem::{GET_RELEASE, GetRelease};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use serde::{Deserialize, Serialize};

use super::finding::{Finding, State};
use super::probe::Probe;
use super::process::output_of;
use crate::library;

const NCCL: &str = "libnccl.so.2";
/// The tables that NCCL takes from each release on. Releases are numbered as by `ncclGetVersion`.
const TABLES: [(u32, &str); 6] = [
    (22700, "net v10"),
    (22807, "net v11, GIN v11"),
    (22907, "net v11, GIN v12"),
    (23003, "net v12, GIN v13"),
    (23007, "net v12, GIN v14, RMA v14"),
    (23207, "net v12, GIN v15, RMA v17"),
];
const FIRST_WITH_GIN: u32 = TABLES[1].0;
const NEWEST_KNOWN: u32 = TABLES[TABLES.len() - 1].0;

/// A library as the loader found it.
#[derive(Serialize, Deserialize)]
pub struct Loaded {
    pub path: PathBuf,
    nccl_version: Option<u32>,
    pub nvshmem_release: Option<[c_int; 3]>,
    has_net_table: bool,
}

impl Loaded {
    /// Runs the library's code, which may do anything: only a probe calls this.
    pub fn load(name: &Path) -> Result<Self> {
        type GetVersion = unsafe extern "C" fn(*mut c_int) -> c_int;
        // SAFETY: this process exists only to find out what happens.
        let library = unsafe { Library::open(Some(name), RTLD_NOW | RTLD_LOCAL) };
        let library = library.map_err(|error| anyhow!("{error}"))?;
        let mut version = 0;
        // SAFETY: the type is that of `nccl.h`, and the table is not used.
        let (status, has_net_table) = unsafe {
            let has_net_table = library.get::<*const ()>(b"ncclNetPlugin_v11").is_ok();
            // Genever's library has the function too, and would load NCCL to answer.
            let get_version =
                library.get::<GetVersion>(b"ncclGetVersion").ok().filter(|_| !has_net_table);
            (get_version.map(|get_version| get_version(&mut version)), has_net_table)
        };
        let nccl_version = (status == Some(0)).then_some(version as u32);
        // SAFETY: the type is that of NVSHMEM's public header, and the outputs are locals.
        let nvshmem_release = unsafe {
            library.get::<GetRelease>(GET_RELEASE.as_bytes()).ok().map(|get_release| {
                let [mut major, mut minor, mut patch] = [0; 3];
                get_release(&mut major, &mut minor, &mut patch);
                [major, minor, patch]
            })
        };
        let mappings = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
        let files = mappings.lines().filter_map(|line| line.find('/').map(|at| &line[at..]));
        let wanted = format!("/{}", name.display());
        let path = files.filter(|file| file.contains(&wanted)).map(PathBuf::from).next();
        // Unloading is not being tested, so the library stays loaded.
        std::mem::forget(library);
        let path = path.unwrap_or_else(|| name.to_owned());
        Ok(Self { path, nccl_version, nvshmem_release, has_net_table })
    }

    pub fn ask(name: impl Into<PathBuf>, limit: Duration) -> Result<Self> {
        Probe::Library(name.into()).ask(limit)
    }
}

pub fn genever(limit: Duration) -> Finding {
    const TOPIC: &str = "library";
    const REMEDY: &str = "install the wheel or the tarball, or run `cargo build` in a checkout";
    let path = match library::find(None) {
        Ok(path) => path,
        Err(error) => return State::Warning.of(TOPIC, error).remedy(REMEDY),
    };
    let problem = match Loaded::ask(&path, limit) {
        Ok(loaded) if loaded.has_net_table => return State::Ok.of(TOPIC, path.display()),
        Ok(_) => "it has no net table".to_owned(),
        Err(error) => format!("{error:#}"),
    };
    State::Failed.of(TOPIC, format!("{} cannot be used: {problem}", path.display())).remedy(REMEDY)
}

/// Checks the system's NCCL, which a program gets unless it brings its own.
pub fn system_nccl(limit: Duration) -> Finding {
    const TOPIC: &str = "NCCL";
    match Loaded::ask(NCCL, limit) {
        Err(error) if error.to_string().starts_with(&format!("{NCCL}: cannot open")) => State::Note
            .of(TOPIC, format!("the loader finds no {NCCL}; programs may bring their own"))
            .remedy("to check another, put its folder in LD_LIBRARY_PATH"),
        loaded => check_nccl(TOPIC, Path::new(NCCL), loaded),
    }
}

/// The NCCL that PyTorch would load, found without importing it.
pub fn pytorch_nccl(limit: Duration) -> Finding {
    const TOPIC: &str = "PyTorch's NCCL";
    let torch = match find_pytorch(limit) {
        Ok(torch) => torch,
        Err(problem) => return State::Note.of(TOPIC, problem),
    };
    let cuda = torch.join("lib/libtorch_cuda.so");
    if !cuda.is_file() {
        return State::Note.of(TOPIC, format!("{} was built without CUDA", torch.display()));
    }
    match loaded_by_pytorch(&torch, &cuda, ("nccl", NCCL), limit) {
        Ok(Some(path)) => check_nccl(TOPIC, &path, Loaded::ask(&path, limit)),
        Ok(None) => {
            let detail = format!("{} has NCCL built in, or has none", cuda.display());
            State::Note.of(TOPIC, detail).remedy("torch.cuda.nccl.version() gives the release")
        }
        Err(error) => State::Note.of(TOPIC, format!("unknown, since ldd failed: {error:#}")),
    }
}

/// Returns where `user`, one of PyTorch's libraries, gets the library `name` of NVIDIA's `package`, if it needs it.
pub fn loaded_by_pytorch(
    torch: &Path,
    user: &Path,
    (package, name): (&str, &str),
    limit: Duration,
) -> Result<Option<PathBuf>> {
    // The loader knows whether PyTorch's own path or LD_LIBRARY_PATH wins.
    let mut ldd = Command::new("ldd");
    ldd.arg(user);
    let (needs, start) = (output_of(ldd, limit)?, format!("{name} => "));
    let Some(place) = needs.lines().find_map(|line| line.trim().strip_prefix(&start)) else {
        return Ok(None);
    };
    // What the loader does not find, PyTorch looks for among the installed packages.
    let packaged = || torch.with_file_name(format!("nvidia/{package}/lib/{name}"));
    let path = place.rsplit_once(" (").map_or_else(packaged, |(path, _)| path.into());
    Ok(Some(path.canonicalize().unwrap_or(path)))
}

/// Asks the Python of this program's environment, or else the one on the path.
pub fn find_pytorch(limit: Duration) -> Result<PathBuf, String> {
    const SCRIPT: &str = "import importlib.util as util
spec = util.find_spec('torch')
print(spec and spec.origin or '')";
    let beside = std::env::current_exe().map(|program| program.with_file_name("python3"));
    let python = beside.ok().filter(|python| python.is_file()).unwrap_or_else(|| "python3".into());
    let mut command = Command::new(&python);
    // Python would import from the current folder.
    command.args(["-c", SCRIPT]).current_dir("/");
    let origin = output_of(command, limit).map_err(|error| format!("unknown: {error:#}"))?;
    let folder = origin.lines().last().and_then(|origin| Path::new(origin).parent());
    folder.map(Path::to_owned).ok_or_else(|| format!("{} has no PyTorch", python.display()))
}

fn check_nccl(topic: &str, name: &Path, loaded: Result<Loaded>) -> Finding {
    const UPGRADE: &str = "install NCCL 2.28.9 or later";
    let broken = |problem: String| {
        let detail = format!("{} cannot be used: {problem}", name.display());
        State::Warning.of(topic, detail).remedy("reinstall it, or correct LD_LIBRARY_PATH")
    };
    let (path, version) = match loaded {
        Ok(Loaded { path, nccl_version: Some(version), .. }) => (path, version),
        Ok(Loaded { path, .. }) => return broken(format!("{} gives no version", path.display())),
        Err(error) => return broken(format!("{error:#}")),
    };
    // Up to 2.8, the minor number had one digit.
    let scale = if version < 10_000 { 1000 } else { 10_000 };
    let (major, minor, patch) = (version / scale, version % scale / 100, version % 100);
    let said = |what: &str| format!("{major}.{minor}.{patch} at {} {what}", path.display());
    match TABLES.iter().rfind(|&&(first, _)| first <= version) {
        None => State::Warning.of(topic, said("is older than Genever supports")).remedy(UPGRADE),
        Some(_) if version < FIRST_WITH_GIN => {
            State::Warning.of(topic, said("takes the net table, and has no GIN")).remedy(UPGRADE)
        }
        Some((_, tables)) if version > NEWEST_KNOWN => State::Note
            .of(topic, said(&format!("is newer than Genever knows, and should take {tables}")))
            .remedy("check with NCCL_DEBUG=INFO that it does"),
        Some((_, tables)) => State::Ok.of(topic, said(&format!("takes {tables}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(version: u32) -> Finding {
        let loaded = Loaded {
            path: NCCL.into(),
            nccl_version: Some(version),
            nvshmem_release: None,
            has_net_table: false,
        };
        check_nccl("", Path::new(NCCL), Ok(loaded))
    }

    #[test]
    fn each_supported_release_takes_the_tables_that_the_docs_give() {
        let page = include_str!("../../../docs/nccl.md");
        let rows = page.lines().filter(|line| line.starts_with("| 2.")).collect::<Vec<_>>();
        assert!(rows.len() >= TABLES.len());
        for row in rows {
            let cells: Vec<_> = row.split('|').skip(1).map(str::trim).collect();
            let tables = ["net", "GIN", "RMA"].iter().zip(&cells[1..]);
            let tables = tables.filter(|(_, version)| !version.is_empty());
            let tables: Vec<_> =
                tables.map(|(name, version)| format!("{name} {version}")).collect();
            for release in cells[0].split(", ") {
                let parts = release.split('.').map(|part| part.parse::<u32>().unwrap());
                let Finding { state, detail, .. } =
                    verdict(parts.fold(0, |sum, it| sum * 100 + it));
                assert!(detail.starts_with(release), "{detail}");
                if cells[2].is_empty() {
                    assert!(state == State::Warning && detail.ends_with("no GIN"), "{detail}");
                } else {
                    assert!(state == State::Ok && detail.ends_with(&tables.join(", ")), "{detail}");
                }
            }
        }
    }

    #[test]
    fn releases_outside_the_range_are_not_called_good() {
        assert_eq!(verdict(2804).detail, "2.8.4 at libnccl.so.2 is older than Genever supports");
        assert_eq!(verdict(30000).state, State::Note);
    }
}
