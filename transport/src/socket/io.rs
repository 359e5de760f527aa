//! Sending and receiving on sockets that do not block. Moving no bytes means "not now".

use std::io::{self, IoSlice};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use socket2::Socket;

/// Sends what the socket takes now. A closed peer is an error, never a signal.
pub(crate) fn send_some(socket: &Socket, parts: &[IoSlice]) -> io::Result<usize> {
    let flags = SendFlags::NOSIGNAL;
    let sent = match parts {
        // This spares Linux reading a message header and a list.
        [whole] => rustix::net::send(socket, whole, flags),
        _ => rustix::net::sendmsg(socket, parts, &mut SendAncillaryBuffer::default(), flags),
    };
    match sent {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        result => Ok(result?),
    }
}

/// Returns true if `error` says that this process or its host has run short of something. It then says nothing
/// of the peer.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    let shortages = [Errno::MFILE, Errno::NFILE, Errno::NOBUFS, Errno::ADDRNOTAVAIL];
    error.kind() == io::ErrorKind::OutOfMemory
        || Errno::from_io_error(error).is_some_and(|errno| shortages.contains(&errno))
}

/// Whether `work` would end a program that, unlike those in Rust, does not ignore SIGPIPE.
#[cfg(test)]
pub(crate) fn raises_sigpipe(work: impl FnOnce()) -> bool {
    // The signal goes to the thread that wrote. Blocking it here would hide a `work` that fails to.
    thread_local!(static RAISED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    extern "C" fn note(_: libc::c_int) {
        RAISED.set(true);
    }
    // SAFETY: the handler only sets a flag of its thread.
    unsafe { libc::signal(libc::SIGPIPE, note as *const () as libc::sighandler_t) };
    work();
    RAISED.take()
}

/// Receives what the socket has now into `room`, which is not empty.
pub(crate) fn receive_some(socket: &Socket, room: &mut [u8]) -> io::Result<usize> {
    match rustix::io::retry_on_intr(|| rustix::net::recv(socket, &mut *room, RecvFlags::empty())) {
        Ok((0, _)) => {
            Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection"))
        }
        Ok((received, _)) => Ok(received),
        Err(Errno::AGAIN) => Ok(0),
        Err(error) => Err(error.into()),
    }
}
