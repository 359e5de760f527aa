//! The thread that resumes connections while NCCL is not calling: a send may have completed long
//! before its bytes turn out to be lost. It sleeps unless something breaks.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use slab::Slab;
use socket2::Socket;

use super::progress::{Direction, Progress};
use super::workers::Strand;
use crate::error::{During, Fault, Result};
use crate::rendezvous::{Arrival, Listener, Purpose};
use crate::stream::{Line, Watcher};
use crate::threads::Thread;

/// The key of the bell, which calls for a look at every connection.
const EVERY: u64 = u64::MAX;

/// What the thread sleeps on.
#[derive(Debug)]
pub(super) struct Events {
    epoll: OwnedFd,
    bell: OwnedFd,
    stop: AtomicBool,
}

impl Events {
    pub fn new() -> Result<Self> {
        let epoll =
            epoll::create(epoll::CreateFlags::CLOEXEC).during("creating an epoll instance")?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .during("creating an eventfd")?;
        let events = Self { epoll, bell, stop: AtomicBool::new(false) };
        events.add(events.bell.as_fd(), EVERY, EventFlags::IN)?;
        Ok(events)
    }

    /// Says that some connection is down or has failed.
    pub fn ring(&self) {
        // Fails only when the counter is full, which wakes the thread too.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    fn add(&self, descriptor: BorrowedFd, key: u64, flags: EventFlags) -> Result<()> {
        match epoll::add(&self.epoll, descriptor, EventData::new_u64(key), flags) {
            Err(rustix::io::Errno::EXIST) => Ok(()),
            result => result.during("watching a socket"),
        }
    }
}

/// Reports only the end of a connection, so that messages do not wake the thread.
impl Watcher for Events {
    fn watch(&self, descriptor: BorrowedFd, key: usize) -> Result<()> {
        self.add(descriptor, key as u64, EventFlags::RDHUP | EventFlags::ET)
    }

    fn unwatch(&self, descriptor: BorrowedFd) {
        let _ = epoll::delete(&self.epoll, descriptor);
    }
}

/// One end of a connection, as the thread sees it.
struct Ward {
    /// Closed once the connection has failed, which is how the peer learns of that.
    listener: Option<Listener>,
    strands: Vec<Arc<Strand>>,
    progress: Arc<Progress>,
    /// At a sender, the receiver's latest knock for each stream. It lasts while this end does.
    knocks: Vec<Option<Socket>>,
    /// Whether it needs another look, event or not.
    is_due: bool,
}

impl Ward {
    fn tend(&mut self, events: &Events, key: usize) {
        self.is_due = false;
        let result = self.admit(events, key).map_err(std::io::Error::other);
        match result.and_then(|()| self.catch_up()) {
            Ok(is_behind) => self.is_due = is_behind,
            Err(error) => self.progress.fail(error),
        }
        if self.progress.check().is_err() {
            self.is_due = false;
            self.stop_listening(events);
            self.strands.iter().for_each(|strand| strand.flow.lock().line.hang_up());
        }
    }

    fn admit(&mut self, events: &Events, key: usize) -> Result<()> {
        let Some(listener) = &mut self.listener else { return Ok(()) };
        let arrivals = listener.poll()?;
        for socket in listener.sockets() {
            events.add(socket.as_fd(), key as u64, EventFlags::IN)?;
        }
        for arrival in arrivals {
            events.unwatch(arrival.socket.as_fd());
            self.take(arrival).during("resuming")?;
        }
        Ok(())
    }

    fn take(&mut self, arrival: Arrival) -> std::io::Result<()> {
        let (stream, purpose) = (Line::number(&arrival.hello), arrival.hello.purpose);
        let strand = self.strands.get(stream).filter(|_| purpose == Purpose::Messages);
        match (strand, self.progress.direction) {
            (None, _) => {}
            (Some(_), Direction::Send) => self.knocks[stream] = Some(arrival.socket),
            (Some(strand), Direction::Receive) => {
                let mut flow = strand.flow.lock();
                flow.line.answer(arrival)?;
                flow.mend(&|_| {})?;
            }
        }
        Ok(())
    }

    /// Works on a sender's stream 0; workers see to the others. Returns whether there is more to do.
    fn catch_up(&self) -> std::io::Result<bool> {
        if self.progress.direction == Direction::Receive || self.progress.check().is_err() {
            return Ok(false);
        }
        let (mut flow, release) = (self.strands[0].flow.lock(), |id| self.progress.release(id));
        while flow.hear(&release)? {}
        flow.mend(&release)?;
        while flow.send(None)? {}
        Ok(flow.is_behind())
    }

    fn stop_listening(&mut self, events: &Events) {
        let listener = self.listener.take();
        listener.iter().flat_map(Listener::sockets).for_each(|it| events.unwatch(it.as_fd()));
        self.knocks.fill_with(|| None);
    }
}

pub(super) struct Minder {
    pub events: Arc<Events>,
    wards: Arc<Mutex<Slab<Ward>>>,
    fault: Arc<Fault>,
    /// When a closing sender last waited in vain.
    pub gave_up: Mutex<Option<Instant>>,
    _thread: Thread,
}

impl Minder {
    pub fn new() -> Result<Self> {
        let events = Arc::new(Events::new()?);
        let (wards, fault) = (Arc::<Mutex<Slab<Ward>>>::default(), Arc::<Fault>::default());
        let theirs = (events.clone(), wards.clone());
        let work = move || {
            run(&theirs.0, &theirs.1);
            Ok(())
        };
        let thread = Thread::spawn("genever-resume", fault.clone(), work)?;
        Ok(Self { events, wards, fault, gave_up: Mutex::default(), _thread: thread })
    }

    pub fn check(&self) -> Result<()> {
        self.fault.check()
    }

    /// Starts to look after a connection. Returns its key.
    pub fn add(
        &self,
        listener: Listener,
        strands: &[Arc<Strand>],
        progress: &Arc<Progress>,
    ) -> usize {
        let (knocks, progress) = (strands.iter().map(|_| None).collect(), progress.clone());
        let (listener, strands) = (Some(listener), strands.to_vec());
        let mut wards = self.wards.lock();
        let key = wards.insert(Ward { listener, strands, progress, knocks, is_due: false });
        let ward = &mut wards[key];
        if ward.progress.direction == Direction::Send
            && let Err(error) = ward.strands[0].flow.lock().line.watch(self.events.clone(), key)
        {
            ward.progress.fail(std::io::Error::other(error));
        }
        ward.tend(&self.events, key);
        if ward.is_due {
            self.events.ring();
        }
        key
    }

    /// When this returns, the thread no longer touches the connection.
    pub fn remove(&self, key: usize) {
        self.wards.lock().remove(key).stop_listening(&self.events);
    }
}

impl Drop for Minder {
    fn drop(&mut self) {
        self.events.stop.store(true, Ordering::Release);
        self.events.ring();
    }
}

impl std::fmt::Debug for Minder {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("Minder")
    }
}

fn run(events: &Events, wards: &Mutex<Slab<Ward>>) {
    let (mut nap, mut last_event) = (None, Instant::now());
    while !events.stop.load(Ordering::Acquire) {
        let mut room = [MaybeUninit::uninit(); 64];
        let Ok((ready, _)) = epoll::wait(&events.epoll, &mut room, nap.as_ref()) else { continue };
        let mut wards = wards.lock();
        for key in ready.iter().map(|event| event.data.u64()) {
            last_event = Instant::now();
            if key == EVERY {
                let _ = rustix::io::read(&events.bell, &mut [0; 8]);
                wards.iter_mut().for_each(|(_, ward)| ward.is_due = true);
            } else if let Some(ward) = wards.get_mut(key as usize) {
                ward.is_due = true;
            }
        }
        let mut is_due = false;
        for (key, ward) in wards.iter_mut().filter(|(_, ward)| ward.is_due) {
            ward.tend(events, key);
            is_due |= ward.is_due;
        }
        let pause = last_event.elapsed().min(Duration::from_millis(200)) / 4;
        nap = Timespec::try_from(pause.max(Duration::from_millis(1))).ok().filter(|_| is_due);
    }
}
