//! Sending without a copy: the socket gets references to the sender's pages, through a pipe.
//!
//! Linux reads those pages until the bytes have arrived, which suits a long message: its request is
//! not done before the receiver has acknowledged it.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use crossbeam_queue::ArrayQueue;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::pipe::{IoSliceRaw, PipeFlags, SpliceFlags};
use socket2::Socket;

use crate::socket::send_some;

/// Fewer bytes are copied faster than their pages are pinned.
const LEAST_BYTES: usize = 32 << 10;
/// A user's pipes may hold 64 MiB in all by default.
const PIPE_BYTES: usize = 512 << 10;
/// The most runs of bytes in one call.
pub(super) const MAX_RUNS: usize = 8;

/// Pipes for the threads that send. A thread that finds none copies.
#[derive(Debug)]
pub(super) struct Splicers(ArrayQueue<Splicer>);

/// Its pipe is empty between calls.
#[derive(Debug)]
struct Splicer {
    output: OwnedFd,
    input: OwnedFd,
    sink: OwnedFd,
}

impl Splicers {
    pub fn new(threads: usize) -> Self {
        let all = ArrayQueue::new(threads);
        (0..threads).filter_map(|_| Splicer::new().ok()).for_each(|it| drop(all.push(it)));
        Self(all)
    }

    /// As [`send_some`]. Only the runs for which `is_lent` holds go without a copy.
    ///
    /// # Safety
    /// Those must stay unchanged until they have arrived, or the socket is given up.
    pub unsafe fn send(
        &self,
        socket: &Socket,
        runs: &[IoSlice],
        is_lent: impl Fn(&[u8]) -> bool,
    ) -> io::Result<usize> {
        let is_long = runs.iter().any(|run| run.len() >= LEAST_BYTES && is_lent(run));
        let Some(splicer) = is_long.then(|| self.0.pop()).flatten() else {
            return send_some(socket, runs);
        };
        let loaded = Some(splicer.load(runs, is_lent)).filter(|&bytes| bytes > 0);
        let sent = loaded.map(|bytes| (bytes, without_sigpipe(|| splicer.pass(socket, bytes))));
        let left = sent.map_or(0, |(loaded, sent)| loaded - sent.unwrap_or(0));
        if left == 0 || splicer.pass(&splicer.sink, left) == Ok(left) {
            let _ = self.0.push(splicer);
        }
        match sent {
            // Some memory cannot be pinned, and some sandboxes lack the calls.
            None | Some((_, Err(Errno::INVAL | Errno::NOSYS))) => send_some(socket, runs),
            Some((_, Err(Errno::AGAIN | Errno::INTR))) => Ok(0),
            Some((_, sent)) => Ok(sent?),
        }
    }
}

impl Splicer {
    fn new() -> io::Result<Self> {
        let (output, input) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        rustix::pipe::fcntl_setpipe_size(&input, PIPE_BYTES)?;
        let sink = rustix::fs::open("/dev/null", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { output, input, sink })
    }

    /// Puts as much of `runs` into the pipe as it takes, and returns how much that is.
    fn load(&self, runs: &[IoSlice], is_lent: impl Fn(&[u8]) -> bool) -> usize {
        let mut loaded = 0;
        for run in runs {
            let taken = if is_lent(run) {
                let pages = [IoSliceRaw::from_slice(run)];
                // SAFETY: this end of a pipe only reads the run.
                unsafe { rustix::pipe::vmsplice(&self.input, &pages, SpliceFlags::NONBLOCK) }
            } else {
                rustix::io::write(&self.input, run)
            };
            loaded += taken.unwrap_or(0);
            if taken != Ok(run.len()) {
                break;
            }
        }
        loaded
    }

    fn pass(&self, target: impl AsFd, bytes: usize) -> Result<usize, Errno> {
        rustix::pipe::splice(&self.output, None, target, None, bytes, SpliceFlags::NONBLOCK)
    }
}

/// `splice` has no flag against the signal that a broken connection raises, which would end the process.
/// It can raise it and still return the bytes that it had sent before.
fn without_sigpipe<T>(call: impl FnOnce() -> T) -> T {
    let (mut sigpipe, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: each set is written before it is read, and the thread's mask ends as it began.
    unsafe {
        libc::sigemptyset(sigpipe.as_mut_ptr());
        libc::sigaddset(sigpipe.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, sigpipe.as_ptr(), before.as_mut_ptr());
        let result = call();
        libc::sigtimedwait(sigpipe.as_ptr(), std::ptr::null_mut(), &now);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        result
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{Shutdown, TcpListener, TcpStream};

    use super::*;
    use crate::socket::raises_sigpipe;

    fn connection() -> (Socket, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        sender.set_nonblocking(true).unwrap();
        (sender.into(), listener.accept().unwrap().0)
    }

    #[test]
    fn what_a_full_socket_refuses_is_neither_sent_nor_kept() {
        let ((sender, mut receiver), splicers) = (connection(), Splicers::new(1));
        let bytes: Vec<_> = (0..16u32 << 20).map(|at| (at % 251) as u8).collect();
        let (mut sent, mut received, mut refusals) = (0, Vec::new(), 0);
        while sent < bytes.len() {
            // SAFETY: the bytes never change.
            let taken =
                unsafe { splicers.send(&sender, &[IoSlice::new(&bytes[sent..])], |_| true) }
                    .unwrap();
            sent += taken;
            if taken == 0 {
                refusals += 1;
                (&mut receiver)
                    .take((sent - received.len()) as u64)
                    .read_to_end(&mut received)
                    .unwrap();
            }
        }
        drop(sender);
        receiver.read_to_end(&mut received).unwrap();
        assert!(refusals > 0 && received == bytes && splicers.0.len() == 1);
    }

    #[test]
    fn what_is_not_lent_may_change_at_once() {
        let ((sender, mut receiver), mut header) = (connection(), *b"head");
        let runs = [IoSlice::new(&header), IoSlice::new(&[7; LEAST_BYTES])];
        // SAFETY: the lent bytes are a constant.
        let sent = unsafe { Splicers::new(1).send(&sender, &runs, |run| run.len() > 4) }.unwrap();
        std::hint::black_box(&mut header).fill(0);
        let mut received = vec![0; sent];
        receiver.read_exact(&mut received).unwrap();
        assert_eq!(received[..5], *b"head\x07");
    }

    #[test]
    fn a_broken_connection_is_an_error_and_no_signal() {
        let (sender, _receiver) = connection();
        sender.shutdown(Shutdown::Write).unwrap();
        assert!(!raises_sigpipe(|| {
            let runs = [IoSlice::new(&[7; LEAST_BYTES])];
            // SAFETY: the bytes never change.
            let sent = unsafe { Splicers::new(1).send(&sender, &runs, |_| true) };
            assert_eq!(sent.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        }));
    }
}
