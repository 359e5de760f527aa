//! Finding and loading the library.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use libloading::Library;

static LIBRARY: Mutex<Option<Library>> = Mutex::new(None);

/// The library under test.
pub fn library_path() -> &'static Path {
    static PATH: LazyLock<PathBuf> =
        LazyLock::new(|| std::env::var_os("HARNESS_LIBRARY").map_or_else(own_build, PathBuf::from));
    &PATH
}

/// `cargo test` builds no cdylib, so under cargo this brings it up to date.
fn own_build() -> PathBuf {
    let tests = std::env::current_exe().unwrap();
    let folder = tests.ancestors().nth(2).expect("the tests lie in a profile's deps folder");
    if let Some(cargo) = std::env::var_os("CARGO") {
        let profile = folder.file_name().filter(|&name| name != "debug").unwrap_or("dev".as_ref());
        let mut build = Command::new(cargo);
        build.args(["build", "--quiet", "--workspace", "--lib", "--profile"]).arg(profile);
        build.arg("--target-dir").arg(folder.parent().unwrap());
        // Build scripts watch some of the variables that cargo sets for a test.
        let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        for name in names.filter(|name| name.starts_with("CARGO_PKG_")) {
            build.env_remove(name);
        }
        assert!(build.status().unwrap().success(), "the library does not build");
    }
    folder.join("libnccl_net_genever.so")
}

/// The exported table called `symbol`.
///
/// # Safety
/// `T` must be that table's type.
pub unsafe fn export<T>(symbol: &str) -> &'static T {
    let mut library = LIBRARY.lock().unwrap();
    // SAFETY: the library's initialisers are those of Rust's standard library.
    let library = library.get_or_insert_with(|| unsafe { Library::new(library_path()) }.unwrap());
    // SAFETY: the caller vouches for the type, and the caller of `unload` for the lifetime.
    unsafe { &**library.get::<*const T>(symbol.as_bytes()).unwrap() }
}

/// Closes the library, as NCCL does after its last communicator. The next [`export`] opens it again.
///
/// # Safety
/// No table that was exported so far may be used after this.
pub unsafe fn unload() {
    LIBRARY.lock().unwrap().take().expect("the library is loaded").close().unwrap();
}
