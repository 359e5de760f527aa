//! Dropping the mapping of a window that its owner has revoked.
//!
//! That makes CUDA calls, which the application can block, so it has a thread of its own.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use genever_kernels::engine::View;
use parking_lot::Mutex;

use super::Core;
use crate::error::{Fault, Result};
use crate::ranks::Member;
use crate::runtime::Thread;
use crate::socket::{Accepted, Hello};

/// The thread, which starts with the first notice. It ends when the sender is dropped.
#[derive(Debug, Default)]
pub(super) struct Revocations(Mutex<Option<(Sender<Notice>, Thread)>>);

/// A peer's notice that it revokes a window.
pub(super) struct Notice {
    pub member: Member,
    /// The fault of the window's group.
    pub fault: Arc<Fault>,
    /// Its greeting names the peer and the key. Closing it is the answer.
    pub socket: Accepted,
}

impl Revocations {
    /// Queues a notice. It never blocks.
    pub fn push(&self, core: &Arc<Core>, notice: Notice) -> Result<()> {
        let mut running = self.0.lock();
        let (sender, _) = match &mut *running {
            Some(running) => running,
            None => running.insert(start(core.clone())?),
        };
        // If the thread has ended, the engine has failed.
        let _ = sender.send(notice);
        Ok(())
    }
}

fn start(core: Arc<Core>) -> Result<(Sender<Notice>, Thread)> {
    let (sender, notices) = channel::<Notice>();
    let fault = core.fault.clone();
    let work = move || {
        for Notice { member, fault, socket } in notices {
            let Hello { from, number, .. } = socket.hello;
            if let Err(error) = unmap(&core, member, from.get() as usize, number.get()) {
                fault.raise(error);
            }
        }
        Ok(())
    };
    Ok((sender, Thread::spawn("genever-revoke", fault, work)?))
}

/// Forgets the mapping of the part that `peer` calls `key`. When this returns, the engine no longer touches
/// that part directly, and so the peer decides on every operation.
fn unmap(core: &Core, member: Member, peer: usize, key: u32) -> Result<()> {
    let published = core.published.lock();
    let Some(views) = core.windows.table.write().unmap(member.group, peer, key) else {
        return Ok(());
    };
    // A running kernel may read the length half zeroed, which is harmless. A half-zeroed base would not be.
    let length = views + (peer * size_of::<View>() + offset_of!(View, length)) as u64;
    // SAFETY: a window's views are freed only after its release has been published.
    unsafe { core.space().zero(length, size_of::<u64>())? };
    drop(published);
    core.quiesce_windows();
    Ok(())
}
