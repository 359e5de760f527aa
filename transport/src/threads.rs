//! Background threads: starting them, waking them, and what their panics become.

use std::any::Any;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd};

use crate::error::{During, Error, Fault, Result};
use crate::rendezvous::is_forked;
use crate::sync::{AtomicU32, fence};

/// The text of a caught panic.
pub fn panic_message(payload: &(dyn Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    owned.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// A thread that is joined when dropped. Its owner tells it to stop first.
#[derive(Debug)]
pub(crate) struct Thread(Option<JoinHandle<()>>);

impl Thread {
    /// Starts `work`. Its error or its panic is raised as `fault`.
    pub fn spawn(
        name: &'static str,
        fault: Arc<Fault>,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let guarded = move || match catch_unwind(AssertUnwindSafe(work)) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => fault.raise(error),
            Err(payload) => {
                fault.raise(Error::Internal(format!(
                    "thread {name} panicked: {}",
                    panic_message(&*payload)
                )));
            }
        };
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(guarded);
        Ok(Self(Some(thread.during(format_args!("starting thread {name}"))?)))
    }

    pub fn unpark(&self) {
        if let Some(handle) = &self.0 {
            handle.thread().unpark();
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        if is_forked() {
            return std::mem::forget(self.0.take());
        }
        self.unpark();
        if let Some(handle) = self.0.take() {
            // The thread catches its own panics.
            let _ = handle.join();
        }
    }
}

/// Wakes a thread that sleeps in `poll`, at the cost of one load while it is awake.
///
/// The sleeper calls [`Alarm::arm`], looks for work once more, and only then sleeps.
#[derive(Debug)]
pub(crate) struct Alarm {
    event: OwnedFd,
    /// 0 or 1.
    armed: AtomicU32,
}

impl Alarm {
    pub fn new() -> Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .during("creating an eventfd")?;
        Ok(Self { event, armed: AtomicU32::default() })
    }

    /// Returns whether the alarm was armed already, and so whether it is safe to sleep.
    pub fn arm(&self) -> bool {
        if self.armed.load(Ordering::Relaxed) == 1 {
            return true;
        }
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
        self.armed.store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        false
    }

    pub fn disarm(&self) {
        self.armed.store(0, Ordering::Relaxed);
    }

    /// Call after publishing the work.
    pub fn ring(&self) {
        fence(Ordering::SeqCst);
        if self.armed.load(Ordering::Relaxed) == 1 && self.armed.swap(0, Ordering::Relaxed) == 1 {
            // Fails only when the counter is full, which wakes the sleeper too.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }

    /// Sleeps until the alarm rings, another descriptor is ready, or `timeout` has passed. The first
    /// of `descriptors` must be [`Alarm::readiness`]. Callers look for work again whatever ended it.
    pub fn sleep(&self, descriptors: &mut [PollFd], timeout: Duration) {
        let _ = rustix::event::poll(descriptors, Timespec::try_from(timeout).ok().as_ref());
        // A ring can land after the `arm` that follows it; disarming makes the next one clear it.
        if !descriptors[0].revents().is_empty() {
            self.disarm();
        }
    }

    pub fn readiness(&self) -> PollFd<'_> {
        PollFd::new(&self.event, PollFlags::IN)
    }
}

/// Paces a thread that polls sockets and memory: it spins while there is work and for a moment after,
/// then sleeps until a socket changes or someone wakes it.
#[derive(Debug)]
pub(crate) struct Poller {
    epoll: OwnedFd,
    alarm: Alarm,
    stop: AtomicBool,
}

impl Poller {
    /// How long the thread keeps polling after its last work.
    const SPIN: Duration = Duration::from_micros(500);

    pub fn new() -> Result<Self> {
        let epoll =
            epoll::create(epoll::CreateFlags::CLOEXEC).during("creating an epoll instance")?;
        Ok(Self { epoll, alarm: Alarm::new()?, stop: AtomicBool::new(false) })
    }

    /// Reports `key` once whenever `socket` becomes readable or writable.
    pub fn watch(&self, socket: BorrowedFd, key: usize) -> Result<()> {
        let events = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
        epoll::add(&self.epoll, socket, epoll::EventData::new_u64(key as u64), events)
            .during("watching a socket")
    }

    /// Closing the socket would not do this while a forked child holds it too.
    pub fn unwatch(&self, socket: BorrowedFd) {
        let _ = epoll::delete(&self.epoll, socket);
    }

    /// Passes on the keys of sockets that have changed. A pass that watches any must call this.
    pub fn collect(&self, mut changed: impl FnMut(usize)) {
        let mut events = [MaybeUninit::uninit(); 64];
        // An interrupted call loses no event.
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) {
            events.iter().for_each(|event| changed(event.data.u64() as usize));
        }
    }

    /// Call after publishing work for the thread.
    pub fn wake(&self) {
        self.alarm.ring();
    }

    pub fn stop(&self) {
        self.stop.store(true, Ordering::Release);
        self.wake();
    }

    /// Calls `pass`, which says whether the thread should stay awake, until stopped. `nap` gives the
    /// longest sleep after some time without work.
    pub fn run(
        &self,
        nap: impl Fn(Duration) -> Duration,
        mut pass: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        // The default slack of 50 us would more than double a short nap.
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(5_000));
        let mut idle_since = None;
        while !self.stop.load(Ordering::Acquire) {
            if pass()? {
                idle_since = None;
                self.alarm.disarm();
                continue;
            }
            let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
            if idle < Self::SPIN {
                std::thread::yield_now();
            } else if self.alarm.arm() {
                self.alarm.sleep(
                    &mut [self.alarm.readiness(), PollFd::new(&self.epoll, PollFlags::IN)],
                    nap(idle),
                );
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Either the sleeper finds the work, or its descriptor is readable.
    #[test]
    fn model_no_wake_up_is_lost() {
        crate::sync::model::check("threads.rs", 2, || {
            let shared = Arc::new((Alarm::new().unwrap(), AtomicU32::default()));
            let ((alarm, work), theirs) = (&*shared, shared.clone());
            [&alarm.armed, work].into_iter().for_each(AtomicU32::shadow);
            let waker = loom::thread::spawn(move || {
                theirs.1.store(1, Ordering::Relaxed);
                theirs.0.ring();
            });
            alarm.arm();
            let has_work = work.load(Ordering::Relaxed) == 1;
            waker.join().unwrap();
            assert!(has_work || rustix::io::read(&alarm.event, &mut [0; 8]).is_ok());
        });
    }
}
