//! A process's end: it answers a few clients at once, and waits for none.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{SendFlags, SocketAddrUnix};
use rustix::rand::GetRandomFlags;

use super::{Answer, DETAILS, FLAGS, SUMMARY, is_same_user, new_socket, poll_until, prefix};
use crate::identity::pid_namespace;
use crate::status::{Process, VERSION};

/// The most clients at once. One more replaces the oldest.
const MAX_CLIENTS: usize = 16;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(3);
/// The pause after taking connections, which bounds what a flood of them costs.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

pub struct Server {
    listener: Option<OwnedFd>,
    accept_from: Instant,
    /// Oldest first.
    clients: Vec<Client>,
}

struct Client {
    socket: OwnedFd,
    deadline: Instant,
    /// Once it has asked: the answer, and how much of it is sent.
    answer: Option<(Arc<[u8]>, usize)>,
}

fn listen() -> io::Result<OwnedFd> {
    // The name has a random part, so that no other process can take it first.
    let mut random = [0; 8];
    rustix::rand::getrandom(&mut random, GetRandomFlags::empty())?;
    let (pid, namespace) = (std::process::id(), pid_namespace("self"));
    let name = format!("{}{pid}-{namespace}-{:016x}", prefix(), u64::from_ne_bytes(random));
    // A child that held the listener would keep its name alive after the parent was killed.
    let listener = genever_fork::keep_from_children(new_socket)?;
    rustix::net::bind(&listener, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    rustix::net::listen(&listener, 64)?;
    Ok(listener)
}

impl Server {
    /// Starts listening. If that fails, it logs a warning, and [`Server::serve`] only waits.
    pub fn new() -> Self {
        let listener = listen()
            .inspect_err(|error| tracing::warn!("genever top will not see this process: {error}"));
        Self { listener: listener.ok(), accept_from: Instant::now(), clients: Vec::new() }
    }

    /// Waits until a client needs something, `wake_fd` is readable or it is `until`, and does what can be
    /// done at once. `snapshot` is told whether details are wanted.
    pub fn serve(
        &mut self,
        wake_fd: BorrowedFd,
        until: Instant,
        snapshot: impl Fn(bool) -> Process,
    ) {
        self.wait(wake_fd, until);
        self.accept();
        let mut answers: [Option<Arc<[u8]>>; 2] = [None, None];
        let mut answer = |detailed: bool| {
            let encode = || {
                let answer = Answer { version: VERSION, process: snapshot(detailed) };
                let line = serde_json::to_string(&answer).unwrap_or_default() + "\n";
                line.into_bytes().into()
            };
            answers[usize::from(detailed)].get_or_insert_with(encode).clone()
        };
        self.clients.retain_mut(|client| {
            client.advance(&mut answer) == Err(Errno::AGAIN) && Instant::now() < client.deadline
        });
    }

    fn wait(&self, wake_fd: BorrowedFd, until: Instant) {
        let mut until = self.clients.first().map_or(until, |oldest| oldest.deadline.min(until));
        let mut sockets = vec![PollFd::from_borrowed_fd(wake_fd, PollFlags::IN)];
        if Instant::now() < self.accept_from {
            until = until.min(self.accept_from);
        } else {
            sockets.extend(self.listener.iter().map(|it| PollFd::new(it, PollFlags::IN)));
        }
        sockets.extend(self.clients.iter().map(|client| {
            let wanted = if client.answer.is_some() { PollFlags::OUT } else { PollFlags::IN };
            PollFd::new(&client.socket, wanted)
        }));
        poll_until(&mut sockets, until);
    }

    fn accept(&mut self) {
        let now = Instant::now();
        let Some(listener) = self.listener.as_ref().filter(|_| now >= self.accept_from) else {
            return;
        };
        for _ in 0..MAX_CLIENTS {
            let accepted = rustix::net::accept_with(listener, FLAGS);
            if matches!(accepted, Err(Errno::AGAIN)) {
                return;
            }
            self.accept_from = now + ACCEPT_PAUSE;
            if let Some(socket) = accepted.ok().filter(|socket| is_same_user(socket)) {
                if self.clients.len() == MAX_CLIENTS {
                    self.clients.remove(0);
                }
                self.clients.push(Client { socket, deadline: now + CLIENT_TIMEOUT, answer: None });
            }
        }
    }
}

impl Client {
    /// Goes on until it has its answer, or the socket has to wait or fails.
    fn advance(&mut self, answer: &mut impl FnMut(bool) -> Arc<[u8]>) -> Result<(), Errno> {
        let (bytes, sent) = match &mut self.answer {
            Some(begun) => begun,
            None => {
                let mut request = [0];
                rustix::io::read(&self.socket, &mut request)?;
                if !matches!(request, [SUMMARY | DETAILS]) {
                    return Err(Errno::PROTO);
                }
                self.answer.insert((answer(request == [DETAILS]), 0))
            }
        };
        while *sent < bytes.len() {
            *sent += rustix::net::send(&self.socket, &bytes[*sent..], SendFlags::NOSIGNAL)?;
        }
        Ok(())
    }
}
