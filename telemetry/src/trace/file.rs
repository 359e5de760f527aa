//! The trace's file: a JSON array that is valid after every write.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::identity::host;

/// About the most that Perfetto's viewer opens.
const MAX_BYTES: u64 = 1 << 30;
/// How many processes with one host name and one id can trace to one folder.
const MAX_NAME_COLLISIONS: usize = 1024;
const END: &str = "\n]\n";

pub struct TraceFile {
    /// Locked for the life of the process, which tells other ranks that the name is taken.
    file: File,
    path: PathBuf,
    /// Where [`END`] is. `None` once the trace has stopped.
    length: Option<u64>,
}

fn expand(pattern: &Path) -> PathBuf {
    let mut path = Vec::new();
    let mut rest = pattern.as_os_str().as_bytes();
    while let [first, others @ ..] = rest {
        let (text, used) = match rest {
            [b'%', b'p', ..] => (std::process::id().to_string().into_bytes(), 1),
            [b'%', b'h', ..] => (host().into_bytes(), 1),
            [b'%', b'%', ..] => (vec![b'%'], 1),
            _ => (vec![*first], 0),
        };
        path.extend(text);
        rest = &others[used..];
    }
    OsString::from_vec(path).into()
}

/// A write beyond the process's limit on file sizes would kill it.
fn check_size(bytes: u64) -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        _ if bytes > MAX_BYTES => Err(io::Error::other("it has reached 1 GiB")),
        Some(limit) if bytes > limit => Err(io::Error::other("it has reached `ulimit -f`")),
        _ => Ok(()),
    }
}

/// `trace.json` becomes `trace.HOST.PID.json`. Ranks in containers may have both in common, so after
/// `taken` such names it is `trace.HOST.PID-TAKEN.json`.
fn own_name(path: &Path, taken: usize) -> PathBuf {
    let number = if taken > 0 { format!("-{taken}") } else { String::new() };
    let mut ending = OsString::from(format!("{}.{}{number}", host(), std::process::id()));
    if let Some(extension) = path.extension() {
        ending.push(".");
        ending.push(extension);
    }
    path.with_extension(ending)
}

/// Opens and empties a file. `None` if another process may be tracing to it.
fn claim(path: &Path, is_shared_name: bool) -> io::Result<Option<File>> {
    // Opening a pipe would otherwise wait for its reader.
    let mut options = File::options();
    let file = options.write(true).create(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // Unlike `flock`, this kind of lock does not pass to a forked child.
    match rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::AGAIN | Errno::ACCESS) => return Ok(None),
        // The file system has no locks.
        Err(_) if is_shared_name => return Ok(None),
        _ => {}
    }
    check_size(1 + END.len() as u64)?;
    file.set_len(0)?;
    file.write_all_at(format!("[{END}").as_bytes(), 0)?;
    Ok(Some(file))
}

impl TraceFile {
    pub fn create(pattern: &Path) -> Result<Self, String> {
        let wanted = expand(pattern);
        let refusal = |path: &Path, cause: &dyn std::fmt::Display| {
            format!("GENEVER_TRACE: {} cannot be written: {cause}", path.display())
        };
        let has_pid = pattern.as_os_str().as_bytes().windows(2).any(|pair| pair == b"%p");
        let own_names = (0..MAX_NAME_COLLISIONS).map(|taken| (own_name(&wanted, taken), false));
        for (path, is_shared_name) in std::iter::once((wanted.clone(), !has_pid)).chain(own_names) {
            if let Some(file) = claim(&path, is_shared_name).map_err(|it| refusal(&path, &it))? {
                tracing::info!("tracing to {}", path.display());
                return Ok(Self { file, path, length: Some(1) });
            }
        }
        Err(refusal(&wanted, &"other processes are tracing to it"))
    }

    /// Moves `events`, each of which follows a comma, to the end of the array.
    pub fn append(&mut self, events: &mut String) {
        if let Some(length) = self.length.filter(|_| !events.is_empty()) {
            events.push_str(END);
            let bytes = &events.as_bytes()[usize::from(length == 1)..];
            let end = length + (bytes.len() - END.len()) as u64;
            let fits = check_size(end + END.len() as u64);
            let written = fits.and_then(|()| self.file.write_all_at(bytes, length));
            self.length = written.map(|()| end).inspect_err(|it| self.stop(length, it)).ok();
        }
        events.clear();
    }

    /// Restores the file to its last valid contents, which fit even on a full disk, and logs that
    /// the trace has stopped.
    fn stop(&self, length: u64, cause: &io::Error) {
        let _ = self.file.set_len(length + END.len() as u64);
        let _ = self.file.write_all_at(END.as_bytes(), length);
        tracing::warn!("GENEVER_TRACE: the trace in {} ends here: {cause}", self.path.display());
    }
}
