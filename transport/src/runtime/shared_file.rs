//! Memory that the processes of a host share, as an anonymous file whose descriptor they pass.

use std::io;
use std::os::fd::OwnedFd;

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

/// Makes a file of `length` zeroed bytes.
pub(crate) fn create(name: &str, length: usize) -> io::Result<OwnedFd> {
    // Growing any file beyond this limit would kill the process.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < length as u64) {
        return Err(io::Error::other(format!(
            "{length} bytes of shared memory are beyond `ulimit -f`"
        )));
    }
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, length as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file)
}

/// Maps a file that any process has made with [`create`] and the same `length`.
pub(crate) fn map(file: &OwnedFd, length: usize) -> io::Result<MmapRaw> {
    let memory = MmapRaw::map_raw(file)?;
    // Touching a page that the peer has cut off would kill this process.
    if memory.len() != length || !rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
        return Err(io::Error::other("the shared memory has the wrong size, or could shrink"));
    }
    Ok(memory)
}
