//! A forked child may not use the network if its parent has: it lacks the threads that the process shares.

use std::io;
use std::sync::OnceLock;

use genever_fork::Process;
use socket2::Socket;

/// The process that opened the first socket.
static FIRST_USER: OnceLock<Process> = OnceLock::new();

/// Whether this process was forked from one that had used the network through this library. It has
/// none of the threads then, and whatever it has inherited still belongs to the parent.
pub fn is_forked() -> bool {
    FIRST_USER.get().is_some_and(|process| !process.is_current())
}

/// Opens a socket that no child will hold. `open` must not block.
pub(crate) fn keep_from_children(open: impl FnOnce() -> io::Result<Socket>) -> io::Result<Socket> {
    if !FIRST_USER.get_or_init(Process::current).is_current() {
        return Err(io::Error::other("the process was forked from one that had used Genever"));
    }
    genever_fork::keep_from_children(open)
}
