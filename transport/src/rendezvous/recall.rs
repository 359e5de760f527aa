//! Taking a window back from the peers that have mapped it.
//!
//! Their engines write to it without its owner. So as the owner deregisters, it sends each a notice
//! over the local socket, and the peer closes that connection once its engine has dropped its view.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use socket2::Socket;

use super::{Arrival, Handle, Purpose};
use crate::error::{Fault, Result};
use crate::stream::receive_some;
use crate::threads::Thread;

/// Short enough for `ncclCommAbort`, which deregisters too.
const PATIENCE: Duration = Duration::from_secs(1);

/// The owner's side.
#[derive(Debug, Default)]
pub(crate) struct Recaller {
    /// A peer that is stopped must not cost the patience again for each window.
    is_waiting_in_vain: AtomicBool,
}

impl Recaller {
    /// Tells `peers` that the window which `rank` calls `key` is going, and waits for them.
    pub fn recall<'a>(&self, rank: usize, key: u32, peers: impl Iterator<Item = &'a Handle>) {
        // A peer that cannot be told has closed the group.
        let tell = |handle: &Handle| {
            handle.greet_locally(handle.hello(Purpose::Recall, rank, key), None).ok()
        };
        let notices: Vec<_> = peers.filter_map(tell).collect();
        let brief = self.is_waiting_in_vain.load(Ordering::Relaxed);
        let due = Instant::now() + if brief { PATIENCE / 100 } else { PATIENCE };
        let late = notices.iter().filter(|socket| !is_closed_by(socket, due)).count();
        self.is_waiting_in_vain.store(late > 0, Ordering::Relaxed);
        if late > 0 && !brief {
            tracing::info!(
                "rank {rank}: {late} local peers have not let go of a window within {PATIENCE:?}, \
                 and can write to it until they do"
            );
        }
    }
}

fn is_closed_by(socket: &Socket, due: Instant) -> bool {
    while let Some(left) = due.checked_duration_since(Instant::now()) {
        // A timeout of zero would mean none.
        let waited = socket.set_read_timeout(Some(left.max(Duration::from_millis(1))));
        if waited.and_then(|()| receive_some(socket, &mut [0])).is_err() {
            return true;
        }
    }
    false
}

/// The peer's side: a function that takes the notices. `unmap` gets the owner and its key, on a
/// thread of its own, since the application can block CUDA calls and the control thread must answer.
pub(crate) fn heed_recalls(
    fault: Arc<Fault>,
    unmap: impl Fn(usize, u32) -> Result<()> + Send + Sync + 'static,
) -> impl Fn(Arrival) + Send {
    let (unmap, worker) = (Arc::new(unmap), Mutex::new(None::<(Sender<Arrival>, Thread)>));
    move |notice| {
        let mut worker = worker.lock();
        if worker.is_none() {
            let ((sender, notices), unmap) = (channel::<Arrival>(), unmap.clone());
            let heed = move |notice: Arrival| {
                unmap(notice.hello.from.get() as usize, notice.hello.number.get())
            };
            let work = move || notices.into_iter().try_for_each(heed);
            match Thread::spawn("genever-recall", fault.clone(), work) {
                Ok(thread) => *worker = Some((sender, thread)),
                Err(error) => fault.raise(error),
            }
        }
        if let Some((sender, _)) = &*worker {
            // If the thread has ended, the group has failed.
            let _ = sender.send(notice);
        }
    }
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Type};

    use super::*;
    use crate::stream::raises_sigpipe;

    /// As when all ranks destroy a communicator at once.
    #[test]
    fn a_peer_that_closes_as_it_is_told_raises_no_signal() {
        let handle = Handle::new("127.0.0.1:1".parse().unwrap()).unwrap();
        let listener = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
        listener.bind(&handle.local_address().unwrap()).and_then(|()| listener.listen(1)).unwrap();
        std::thread::scope(|scope| {
            let recall = || Recaller::default().recall(0, 0, [&handle].into_iter());
            let owner = scope.spawn(move || raises_sigpipe(|| (0..2000).for_each(|_| recall())));
            while !owner.is_finished() {
                drop(listener.accept());
            }
            assert!(!owner.join().unwrap());
        });
    }
}
