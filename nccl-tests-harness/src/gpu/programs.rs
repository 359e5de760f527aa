//! Building our test programs against an NCCL release.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};

/// Builds `NAME.cu` of `sources` into the release's `bin/`, unless it is there. Returns its path.
pub fn build(sources: &Path, release: &Path, name: &str) -> Result<PathBuf> {
    let binary = release.join("bin").join(name);
    if binary.exists() {
        return Ok(binary);
    }
    std::fs::create_dir_all(release.join("bin"))?;
    let mut nvcc = Command::new("nvcc");
    nvcc.args(["-std=c++17", "--extended-lambda", "-O2", "-arch=native", "-l:libnccl.so.2"]);
    nvcc.arg("-I").arg(release.join("include")).arg("-L").arg(release.join("lib"));
    nvcc.arg("-o").arg(&binary).arg(sources.join(name).with_extension("cu"));
    compile(nvcc, name)?;
    Ok(binary)
}

/// Runs the command that builds the program `name`.
pub fn compile(mut nvcc: Command, name: &str) -> Result<()> {
    let built = nvcc.output().context("running nvcc")?;
    let messages = String::from_utf8_lossy(&built.stderr);
    ensure!(built.status.success(), "{name} does not build: {messages}");
    Ok(())
}

/// Builds all programs of `sources` at once. Each takes longer to build than most checks take to run.
pub fn build_all(sources: &Path, release: &Path) -> Result<()> {
    let mut names = Vec::new();
    for entry in std::fs::read_dir(sources)? {
        let file = entry?.file_name();
        if let Some(name) = file.to_string_lossy().strip_suffix(".cu") {
            names.push(name.to_owned());
        }
    }
    std::thread::scope(|scope| {
        let builds: Vec<_> =
            names.iter().map(|name| scope.spawn(|| build(sources, release, name))).collect();
        for thread in builds {
            thread.join().map_err(|_| anyhow!("a build panicked"))??;
        }
        Ok(())
    })
}
