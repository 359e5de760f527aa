//! Hearing of failed queue pairs without asking the firmware.
//!
//! A queue pair that refuses a peer's request raises an event. One whose own request fails only writes an
//! error completion, which raises an event if the completion queue is armed.

use std::ptr::NonNull;
use std::sync::Arc;

use genever_verbs::{check, created};

use crate::command::Object;
use crate::layout::{ARM_FOR_ERRORS, COMPLETION_EVENTS, QUEUE_PAIR_EVENTS};
use crate::library::EventCalls;
use crate::sys::*;
use crate::{Error, Hca, QueuePair, Result};

const ACTION: &str = "asking for error events";

/// The doorbell record of a completion queue that is armed for errors.
pub const ARMED_RECORD: [u8; 8] = (ARM_FOR_ERRORS as u64).to_be_bytes();

/// A channel on which the HCA names the queue pairs that have failed (`mlx5dv_devx_event_channel`).
pub struct ErrorEvents {
    raw: NonNull<mlx5dv_devx_event_channel>,
    calls: EventCalls,
    hca: Arc<Hca>,
}

// SAFETY: every call on a channel is a system call, which Linux serialises.
unsafe impl Send for ErrorEvents {}
// SAFETY: as above.
unsafe impl Sync for ErrorEvents {}

impl ErrorEvents {
    /// Opens a channel that watches nothing yet.
    pub fn new(hca: &Arc<Hca>) -> Result<Self> {
        let calls =
            hca.library.events.ok_or_else(|| Error::Library("it has no event channels".into()))?;
        // Without their data, equal events are merged, so the channel cannot overflow.
        let flags = MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA;
        // SAFETY: the context is open.
        let raw = unsafe { (calls.create)(hca.context(), flags) };
        let raw = created("mlx5dv_devx_create_event_channel", raw);
        let raw = raw.map_err(|cause| hca.driver_error(ACTION, cause))?;
        let events = Self { raw, calls, hca: hca.clone() };
        // SAFETY: the channel is alive, and owns the descriptor.
        check("fcntl", unsafe { libc::fcntl(raw.as_ref().fd, libc::F_SETFL, libc::O_NONBLOCK) })
            .map_err(|cause| hca.driver_error(ACTION, cause))?;
        Ok(events)
    }

    /// Has the channel give `cookie` when `pair` fails. Nothing may have been posted to the pair, and its
    /// [`completion_record`](crate::Rings::completion_record) must hold [`ARMED_RECORD`].
    pub fn watch(&self, pair: &QueuePair, cookie: u64) -> Result<()> {
        self.subscribe(&pair.pair, &QUEUE_PAIR_EVENTS, cookie)?;
        self.subscribe(&pair.completions, &COMPLETION_EVENTS, cookie)?;
        pair.rings.register.arm(pair.completion_number());
        Ok(())
    }

    fn subscribe(&self, object: &Object, events: &[u16], cookie: u64) -> Result<()> {
        let (channel, bytes) = (self.raw.as_ptr(), size_of_val(events) as u16);
        // SAFETY: the channel and the object are alive, and the list has that size.
        let status = unsafe {
            (self.calls.subscribe)(channel, object.as_ptr(), bytes, events.as_ptr(), cookie)
        };
        check("mlx5dv_devx_subscribe_devx_event", status)
            .map_err(|cause| self.hca.driver_error(ACTION, cause))
    }

    /// Returns the cookie of the next event, if there is one. It never blocks.
    pub fn poll(&self) -> Option<u64> {
        let mut cookie = 0;
        // SAFETY: the channel is alive, and an event without its data is only the cookie.
        let bytes = unsafe { (self.calls.next)(self.raw.as_ptr(), &mut cookie, size_of::<u64>()) };
        (bytes == size_of::<u64>() as isize).then_some(cookie)
    }
}

impl Drop for ErrorEvents {
    fn drop(&mut self) {
        // SAFETY: we own the channel.
        unsafe { (self.calls.destroy)(self.raw.as_ptr()) }
    }
}
