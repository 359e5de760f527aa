//! Revoking a window from the peers that have mapped it.
//!
//! Their engines write to it without its owner. So as the owner deregisters, it sends each a notice
//! over the local socket, and the peer closes that connection once its engine has dropped its mapping.
//! A peer that has mapped the window for stores closes it once it no longer gives out the address.

use std::time::{Duration, Instant};

use socket2::Socket;

use crate::runtime::CloseTimeout;
use crate::socket::{Handle, Purpose, receive_some};

/// This is short enough for `ncclCommAbort`, which deregisters too.
const TIMEOUT: Duration = Duration::from_secs(1);

/// The owner's side of revoking.
#[derive(Debug)]
pub(crate) struct Revoker(CloseTimeout);

impl Default for Revoker {
    fn default() -> Self {
        Self(CloseTimeout::new(TIMEOUT, TIMEOUT / 100))
    }
}

impl Revoker {
    /// Tells `peers` that the window which `rank` calls `key` is going, and waits for them.
    /// Each peer comes with the purpose of its notice.
    pub fn revoke(&self, rank: usize, key: u32, peers: impl Iterator<Item = (Purpose, Handle)>) {
        // A peer that cannot be told has closed the group.
        let tell = |(purpose, handle): (Purpose, Handle)| {
            handle.greet_locally(handle.hello(purpose, rank, key)).ok()
        };
        let notices: Vec<_> = peers.filter_map(tell).collect();
        if notices.is_empty() {
            return;
        }
        let start = Instant::now();
        let limit = self.0.limit(start);
        let late = notices.iter().filter(|socket| !is_closed_by(socket, start + limit)).count();
        if late == 0 {
            self.0.reset();
        } else if self.0.has_expired(start) && limit == TIMEOUT {
            tracing::info!(
                "{late} local peers have not let go of a window within {TIMEOUT:?}, \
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

#[cfg(test)]
mod tests {
    use socket2::{Domain, Type};

    use super::*;
    use crate::socket::raises_sigpipe;

    /// As when all ranks destroy a communicator at once.
    #[test]
    fn a_peer_that_closes_as_it_is_told_raises_no_signal() {
        let handle = Handle::new("127.0.0.1:1".parse().unwrap()).unwrap();
        let listener = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
        listener.bind(&handle.local_address().unwrap()).and_then(|()| listener.listen(1)).unwrap();
        std::thread::scope(|scope| {
            let revoke =
                || Revoker::default().revoke(0, 0, [(Purpose::Revoke, handle)].into_iter());
            let owner = scope.spawn(move || raises_sigpipe(|| (0..2000).for_each(|_| revoke())));
            while !owner.is_finished() {
                drop(listener.accept());
            }
            assert!(!owner.join().unwrap());
        });
    }
}
