//! Listeners that many connections share, so that a connection costs no port of its own.
//!
//! Each end of a connection takes a *slot*, whose handle has the listener's address and a secret of its
//! own. The control thread accepts all callers, and sorts them by that secret.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use slab::Slab;
use tracing::Span;

use super::{Accepted, Handle, Listener, ReconnectingSocket};
use crate::error::{Error, Result};
use crate::runtime::{CONTROL, Interest, PerProcess, Task, TaskHandle, Waker, is_forked};
use crate::topology::{Device, Port};

/// The slots of one listener. A host needs a source port for each of its TCP connections to one address and
/// port, so a single listener for all would run out of those instead.
const SLOTS: usize = 64;
/// The most callers that wait for a slot's owner. Beyond it the oldest is closed, and calls again.
const MAX_WAITING: usize = 64;

struct Slot {
    handle: Handle,
    waiting: VecDeque<Accepted>,
    waker: Option<Waker>,
}

#[derive(Default)]
struct Slots {
    open: Slab<Slot>,
    /// The handles of the slots that have closed last. Their callers are told so, and give up early.
    closed: VecDeque<Handle>,
    /// Why the listener has closed.
    error: Option<Error>,
}

impl Slots {
    fn has_secret(&self, secret: &[u8]) -> bool {
        let handles = self.open.iter().map(|(_, slot)| &slot.handle).chain(&self.closed);
        handles.fold(false, |found, handle| found | handle.has_secret(secret))
    }

    fn deliver(&mut self, accepted: Accepted) {
        let is_called = |slot: &&mut Slot| slot.handle.has_secret(&accepted.hello.secret);
        let Some(slot) = self.open.iter_mut().map(|(_, slot)| slot).find(is_called) else {
            return ReconnectingSocket::refuse(accepted);
        };
        if slot.waiting.len() == MAX_WAITING {
            slot.waiting.pop_front();
        }
        slot.waiting.push_back(accepted);
        slot.waker.iter().for_each(Waker::wake);
    }
}

/// The task that accepts a listener's callers.
struct AcceptCallers {
    listener: Option<Listener>,
    slots: Arc<Mutex<Slots>>,
}

impl Task for AcceptCallers {
    fn run(&mut self, _: Instant) -> Result<Option<Instant>> {
        let Some(listener) = &mut self.listener else { return Ok(None) };
        let mut slots = self.slots.lock();
        match listener.poll_for(&|secret| slots.has_secret(secret)) {
            Ok(arrivals) => arrivals.into_iter().for_each(|accepted| slots.deliver(accepted)),
            // Nobody can tell whose caller is left waiting, so every slot fails.
            Err(error) => {
                slots.error = Some(error);
                self.listener = None;
                slots.open.iter().flat_map(|(_, slot)| &slot.waker).for_each(Waker::wake);
            }
        }
        Ok(None)
    }
}

/// It closes with its last slot.
struct SharedListener {
    /// The address of its device, with port 0.
    device: SocketAddr,
    handle: Handle,
    slots: Arc<Mutex<Slots>>,
    _task: TaskHandle,
}

impl SharedListener {
    fn start(device: &Device) -> Result<Self> {
        let mut listener = Listener::new(device)?;
        let handle = listener.handle();
        let task = TaskHandle::new(CONTROL, Arc::default(), Span::none())?;
        listener.subscribe(task.waker().subscription(Interest::Readable))?;
        let slots = Arc::<Mutex<Slots>>::default();
        task.start(AcceptCallers { listener: Some(listener), slots: slots.clone() });
        Ok(Self { device: device.address, handle, slots, _task: task })
    }

    fn has_room(&self) -> bool {
        let slots = self.slots.lock();
        slots.error.is_none() && slots.open.len() < SLOTS
    }
}

/// One user's share of a listener. It takes TCP connections only.
pub(crate) struct ListenerSlot {
    listener: Arc<SharedListener>,
    key: usize,
    handle: Handle,
    port: Option<Port>,
}

impl ListenerSlot {
    /// Takes a slot of a listener on `device`, and starts a listener if none has room.
    pub fn new(device: &Device) -> Result<Self> {
        static LISTENERS: PerProcess<SharedListener> = PerProcess::new();
        let listener = LISTENERS.get(
            |listener| !is_forked() && listener.device == device.address && listener.has_room(),
            || SharedListener::start(device),
        )?;
        let handle = Handle::new(listener.handle.address())?.with_paths(listener.handle.paths);
        let slot = Slot { handle, waiting: VecDeque::new(), waker: None };
        let key = listener.slots.lock().open.insert(slot);
        Ok(Self { listener, key, handle, port: device.port.clone() })
    }

    /// What peers need to connect.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// The RDMA port of the slot's device.
    pub fn port(&self) -> Option<&Port> {
        self.port.as_ref()
    }

    /// Has `waker` woken whenever [`ListenerSlot::poll`] has something new.
    pub fn subscribe(&self, waker: Waker) {
        self.listener.slots.lock().open[self.key].waker = Some(waker);
    }

    /// Returns the connections that have greeted with the slot's secret since the last call. Never blocks.
    pub fn poll(&self) -> Result<Vec<Accepted>> {
        let mut slots = self.listener.slots.lock();
        match &slots.error {
            Some(error) => Err(error.clone()),
            None => Ok(std::mem::take(&mut slots.open[self.key].waiting).into()),
        }
    }
}

impl Drop for ListenerSlot {
    fn drop(&mut self) {
        // A forked child may have inherited the lock in any state.
        if is_forked() {
            return;
        }
        let mut slots = self.listener.slots.lock();
        slots.open.remove(self.key);
        if slots.closed.len() == SLOTS {
            slots.closed.pop_front();
        }
        slots.closed.push_back(self.handle);
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;
    use std::time::Duration;

    use super::*;
    use crate::fuzzing::loopback;
    use crate::socket::{DialTarget, Purpose};

    const TIMEOUT: Duration = Duration::from_secs(90);

    /// Each test has an address of its own, and so listeners of its own.
    fn slots<const N: usize>(host: u8) -> [ListenerSlot; N] {
        let device = Device { address: ([127, 0, 0, host], 0).into(), ..loopback().0.clone() };
        [(); N].map(|()| ListenerSlot::new(&device).unwrap())
    }

    fn dial(handle: Handle, from: usize) -> ReconnectingSocket {
        let target = DialTarget { handle, purpose: Purpose::Messages, from, number: 0 };
        ReconnectingSocket::dialling(target, TIMEOUT)
    }

    fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(value) = attempt() {
                return value;
            }
            assert!(start.elapsed() < TIMEOUT);
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    #[test]
    fn a_secret_reaches_only_its_own_slot() {
        let slots = slots::<3>(2);
        for (index, slot) in slots.iter().enumerate() {
            assert_eq!(slot.handle().address(), slots[0].handle().address());
            let mut socket = dial(slot.handle(), index);
            wait_for(|| socket.reconnect(&[0; _]).unwrap());
        }
        for (index, slot) in slots.iter().enumerate() {
            let arrivals = wait_for(|| Some(slot.poll().unwrap()).filter(|all| !all.is_empty()));
            let callers: Vec<_> = arrivals.iter().map(|it| it.hello.from.get()).collect();
            assert_eq!(callers, [index as u32]);
        }
    }

    #[test]
    fn a_closed_slot_refuses_its_caller_though_the_listener_stays() {
        let [_open, closed] = slots(3);
        let mut socket = dial(closed.handle(), 0);
        drop(closed);
        let error = wait_for(|| match socket.is_open() {
            true => socket.receive(&mut [0]).err(),
            false => socket.reconnect(&[0; _]).err(),
        });
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused, "{error}");
    }
}
