//! How `genever top` finds processes and asks them.
//!
//! Each listens on an abstract socket, which needs no file and goes with its process. Anyone in the
//! network namespace can list and reach such sockets, so both ends check that the other has their
//! user id. The client sends one byte, and gets one line of JSON.

mod client;
mod server;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

pub use client::{Answers, Silent, Survey, ask_all, survey};
use rustix::event::{PollFd, Timespec};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
pub use server::Server;

const SUMMARY: u8 = b's';
const DETAILS: u8 = b'd';
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(Serialize, Deserialize)]
struct Answer<Process> {
    version: u32,
    process: Process,
}

/// How this user's sockets' names begin. The process id, its PID namespace and a random number follow.
fn prefix() -> String {
    format!("genever-watch-{}-", rustix::process::geteuid().as_raw())
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?)
}

/// Whether the peer of a Unix socket runs as this user. This uses libc, because rustix cannot
/// represent the process id 0, which a peer in another PID namespace has.
pub fn is_same_user(socket: impl AsFd) -> bool {
    use std::os::fd::AsRawFd;
    let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
    let socket = socket.as_fd().as_raw_fd();
    let mut length = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the outputs are locals, of the length that is passed.
    let status = unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut length,
        )
    };
    status == 0 && peer.uid == rustix::process::geteuid().as_raw()
}

/// Polls until `deadline`. The result is ignored, because callers check their sockets and the time
/// again anyway.
fn poll_until(sockets: &mut [PollFd], deadline: Instant) {
    let timeout = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
    let _ = rustix::event::poll(sockets, Some(&timeout.unwrap_or_default()));
}
