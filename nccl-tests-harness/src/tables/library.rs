//! Finding and loading the library.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use libloading::Library;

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
    // SAFETY: the library's initialisers are those of Rust's standard library.
    static LIBRARY: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new(library_path()) }.unwrap());
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    unsafe { &**LIBRARY.get::<*const T>(symbol.as_bytes()).unwrap() }
}
