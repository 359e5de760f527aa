//! The one event loop: an epoll instance, and an eventfd through which other threads wake its thread.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use rustix::io::Errno;

use crate::error::{During, Result};
use crate::sync::{AtomicU32, fence};

/// How long a thread that polls for kernels' work sleeps after `idle` without any. Nothing wakes it when a
/// kernel posts, so this is the latency of the first operation after a pause, traded against the idle cost.
pub(crate) fn idle_backoff(idle: Duration) -> Duration {
    Duration::from_micros(match idle.as_millis() {
        0..10 => 20,
        10..500 => 150,
        500..2000 => 1000,
        // A wake-up costs about 20 us in a virtual machine, so one a millisecond takes 2% of a core.
        _ => 4000,
    })
}

/// Wakes a thread that sleeps in `poll`, at the cost of one load while it is awake.
///
/// The sleeper calls [`Alarm::arm`], looks for work once more, and only then sleeps.
#[derive(Debug)]
struct Alarm {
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

    /// Arms the alarm. Returns true if it was armed already, which means that it is safe to sleep.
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

    /// Wakes the sleeper. Call this after publishing its work.
    pub fn ring(&self) {
        fence(Ordering::SeqCst);
        if self.armed.load(Ordering::Relaxed) == 1 && self.armed.swap(0, Ordering::Relaxed) == 1 {
            // Fails only when the counter is full, which wakes the sleeper too.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }
}

/// What one thread sleeps on: the descriptors of its [`Subscription`]s, and calls of [`Poller::wake`].
#[derive(Debug)]
pub(crate) struct Poller {
    epoll: OwnedFd,
    alarm: Alarm,
    /// How often [`Poller::run`] has armed the alarm.
    armings: AtomicUsize,
    stop: AtomicBool,
}

impl Poller {
    /// How long the thread keeps polling after its last work.
    const SPIN: Duration = Duration::from_micros(500);

    pub fn new() -> Result<Self> {
        let epoll =
            epoll::create(epoll::CreateFlags::CLOEXEC).during("creating an epoll instance")?;
        Ok(Self {
            epoll,
            alarm: Alarm::new()?,
            armings: AtomicUsize::new(0),
            stop: AtomicBool::new(false),
        })
    }

    /// Passes on the keys of descriptors with events. A thread with subscriptions must call this in every pass.
    pub fn collect(&self, mut changed: impl FnMut(usize)) {
        let mut events = [MaybeUninit::uninit(); 64];
        // An interrupted call loses no event.
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) {
            events.iter().for_each(|event| changed(event.data.u64() as usize));
        }
    }

    /// Wakes the thread. Call this after publishing its work.
    pub fn wake(&self) {
        self.alarm.ring();
    }

    /// Returns `None` while the thread is awake, and otherwise a number that changes after each `wake`. A pass of
    /// [`Poller::run`] that gets the same number as an earlier one need not look for the work that `wake`
    /// announces: either the earlier pass has seen it, or a pass with another number follows.
    pub fn sleep_period(&self) -> Option<usize> {
        let is_armed = self.alarm.armed.load(Ordering::Relaxed) == 1;
        is_armed.then(|| self.armings.load(Ordering::Relaxed))
    }

    pub fn stop(&self) {
        self.stop.store(true, Ordering::Release);
        self.wake();
    }

    /// Calls `pass` until stopped, for a thread on the data path. `pass` returns true if it found work. The
    /// thread spins for a moment after its last work, and then sleeps for at most `backoff` of its idle time.
    pub fn run(
        &self,
        backoff: impl Fn(Duration) -> Duration,
        mut pass: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        // The default slack of 50 us would more than double a short sleep.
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
                self.sleep(backoff(idle));
            } else {
                self.armings.fetch_add(1, Ordering::Relaxed);
            }
        }
        Ok(())
    }

    /// Calls `pass` until stopped, for a thread that never spins. `pass` returns when it must run again
    /// even without an event.
    pub(super) fn run_on_events(&self, mut pass: impl FnMut() -> Option<Instant>) {
        loop {
            self.alarm.arm();
            if self.stop.load(Ordering::Acquire) {
                return;
            }
            let due = pass();
            self.sleep(
                due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now())),
            );
        }
    }

    /// Sleeps until the alarm rings, a descriptor has an event, or `timeout` has passed.
    fn sleep(&self, timeout: Duration) {
        let mut both = [&self.alarm.event, &self.epoll].map(|it| PollFd::new(it, PollFlags::IN));
        let _ = rustix::event::poll(&mut both, Timespec::try_from(timeout).ok().as_ref());
        // A ring can land after the `arm` that follows it; disarming makes the next one clear it.
        if !both[0].revents().is_empty() {
            self.alarm.disarm();
        }
    }
}

/// Which events of a descriptor wake a poller.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Interest {
    /// Each time that it becomes readable or writable.
    Changes,
    /// All the while that it is readable.
    Readable,
    /// Only the end of a connection, so that its data wakes nobody.
    Hangup,
}

/// Has a poller report one key for the events of any number of descriptors.
#[derive(Clone, Debug)]
pub(crate) struct Subscription {
    poller: Arc<Poller>,
    key: usize,
    interest: Interest,
}

impl Subscription {
    pub fn new(poller: &Arc<Poller>, key: usize, interest: Interest) -> Self {
        Self { poller: poller.clone(), key, interest }
    }

    /// Adds a descriptor, unless the poller has it already.
    pub fn add(&self, descriptor: impl AsFd) -> Result<()> {
        let events = match self.interest {
            Interest::Changes => EventFlags::IN | EventFlags::OUT | EventFlags::ET,
            Interest::Readable => EventFlags::IN,
            Interest::Hangup => EventFlags::RDHUP | EventFlags::ET,
        };
        match epoll::add(
            &self.poller.epoll,
            descriptor,
            EventData::new_u64(self.key as u64),
            events,
        ) {
            Err(Errno::EXIST) => Ok(()),
            result => result.during("watching a socket"),
        }
    }

    /// Removes a descriptor. Closing it would not do that while a forked child holds it too.
    pub fn remove(&self, descriptor: impl AsFd) {
        let _ = epoll::delete(&self.poller.epoll, descriptor);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Either the sleeper finds the work, or its descriptor is readable.
    #[test]
    fn model_no_wake_up_is_lost() {
        crate::sync::model::check("runtime/poller.rs", 2, || {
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
