//! The thread that serves one queue, and what it shares with its port.

use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use genever_kernels::port::Failure;
use genever_transport::panic_message;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::counters::Counters;
use crate::frames::FrameRing;
use crate::idle::Idle;
use crate::inbox::Inbox;
use crate::memory::Memory;
use crate::outbox::Outbox;
use crate::socket::{CountedSocket, failed};
use crate::udp::Datagrams;
use crate::upload::Uploader;
use crate::{Error, Result};

/// How long closing waits for the socket to take what is left in the send ring.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// A busy thread reads the socket's drops after so many batches, long before Linux's count can wrap.
const BATCHES_PER_READ: u64 = 1 << 14;

pub enum Source {
    Udp(Box<Datagrams>),
    Frames(FrameRing),
}

pub struct Shared {
    /// The UDP address or the interface.
    pub name: String,
    pub memory: Memory,
    pub queues: Vec<(CountedSocket, Counters)>,
    /// The first error of a queue's thread.
    pub fault: OnceLock<Error>,
    pub is_closing: AtomicBool,
    /// An eventfd that becomes readable once `is_closing` is set.
    pub closing: OwnedFd,
}

impl Shared {
    /// Returns an error of the same kind, which names the port.
    pub fn named(&self, error: Error) -> Error {
        let name = |text| format!("port {}: {text}", self.name);
        match error {
            Error::Usage(text) => Error::Usage(name(text)),
            Error::System(text) => Error::System(name(text)),
            Error::Cuda(text) => Error::Cuda(name(text)),
            Error::Remote(text) => Error::Remote(name(text)),
            Error::Internal(text) => Error::Internal(name(text)),
        }
    }

    pub fn failure(&self, failure: Failure) -> Error {
        let is_timeout = matches!(failure, Failure::SendTimedOut(_));
        let kind = if is_timeout { Error::System } else { Error::Usage };
        self.named(kind(failure.to_string()))
    }

    /// Keeps the first error, and ends all waits.
    pub fn fail(&self, error: Error) -> Error {
        let first = self.fault.get_or_init(|| error).clone();
        self.memory.abort();
        first
    }

    pub fn check(&self) -> Result<()> {
        // The status is read first, since a fault is kept before the status is set.
        let failure = Failure::of_status(self.memory.status());
        if let Some(fault) = self.fault.get() {
            return Err(fault.clone());
        }
        failure.map_or(Ok(()), |failure| Err(self.failure(failure)))
    }

    /// The body of a queue's thread.
    pub fn serve(&self, queue: usize, source: Source, uploader: Option<Uploader>) {
        let served = catch_unwind(AssertUnwindSafe(|| self.run(queue, source, uploader)));
        let error = match served {
            Ok(Ok(())) => return,
            Ok(Err(error)) => self.named(error),
            Err(payload) => {
                self.named(Error::Internal(format!("panic: {}", panic_message(&*payload))))
            }
        };
        tracing::warn!("{error}");
        self.fail(error);
    }

    fn run(&self, queue: usize, mut source: Source, uploader: Option<Uploader>) -> Result<()> {
        let (counted, counters) = &self.queues[queue];
        let (shape, memory) = (self.memory.handle, &self.memory.queues[queue]);
        let mut inbox = Inbox::new(shape, memory, counters, uploader);
        let mut outbox = Outbox::new(shape, memory, counters, counted.is_udp);
        let mut idle = Idle::default();
        let mut batches = 0u64;
        while !self.is_closing.load(Ordering::Acquire) {
            let has_received = match &mut source {
                Source::Udp(datagrams) => datagrams.receive(&counted.socket, &mut inbox)?,
                Source::Frames(ring) => ring.receive(&mut inbox)?,
            };
            inbox.publish()?;
            let has_sent = outbox.send(&counted.socket)?;
            inbox.reclaim()?;
            if has_received || has_sent {
                idle = Idle::default();
                batches += 1;
                if batches.is_multiple_of(BATCHES_PER_READ) {
                    counted.drops();
                }
            } else if let Some(pause) = idle.pause() {
                // A kernel's send or release wakes nobody, so the thread looks while one may come.
                let must_look = shape.send_slots > 0 || !inbox.is_empty();
                self.sleep(queue, must_look.then_some(pause))?;
            }
        }
        self.flush(queue, &mut outbox)
    }

    /// Waits for a packet, for the port to close, or for the timeout.
    fn sleep(&self, queue: usize, timeout: Option<Duration>) -> Result<()> {
        let (CountedSocket { socket, .. }, counters) = &self.queues[queue];
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut events =
            [PollFd::new(socket, PollFlags::IN), PollFd::new(&self.closing, PollFlags::IN)];
        match poll(&mut events, timeout.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(failed("waiting for packets")(error)),
        }
        // An interface that goes down leaves an error, which would end every wait until it is read.
        if events[0].revents().contains(PollFlags::ERR)
            && let Ok(Some(error)) = socket.take_error()
        {
            tracing::warn!("port {}, queue {queue}: {error}", self.name);
            counters.note(&error);
        }
        Ok(())
    }

    fn flush(&self, queue: usize, outbox: &mut Outbox) -> Result<()> {
        let start = Instant::now();
        while !outbox.is_empty() && start.elapsed() < CLOSE_TIMEOUT {
            if !outbox.send(&self.queues[queue].0.socket)? {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        if let unsent @ 1.. = outbox.unsent() {
            tracing::warn!("port {}, queue {queue} closes with {unsent} packets unsent", self.name);
        }
        Ok(())
    }
}
