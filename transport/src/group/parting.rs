//! What a rank owes its peers as it deregisters a window, or exits without closing.

use std::sync::mpsc::channel;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::Group;
use crate::rendezvous::{LastWords, Recaller};

/// The longest that one group holds up an exit. The application may have left its GPU blocked.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Parting {
    recaller: Recaller,
    last_words: OnceLock<LastWords>,
}

impl Group {
    /// Ends the access of the local peers that have mapped this rank's part of a window.
    pub(crate) fn recall(&self, key: u32) {
        let peers = self.local_peers().map(|peer| self.handle(peer));
        self.0.parting.recaller.recall(self.rank(), key, peers);
    }

    /// Has an exit with status 0 deliver what is posted and acknowledge what has come, as closing
    /// does: a program may end as soon as its own last wait is over.
    pub(super) fn finish_at_exit(&self) {
        let group = Arc::downgrade(&self.0);
        let words = move |status| {
            let Some(group) = group.upgrade().map(Self).filter(|_| status == 0) else { return };
            let (busy, finished) = channel::<()>();
            let _ = std::thread::Builder::new().name("genever-exit".to_owned()).spawn(move || {
                group.drain();
                group.engine().acknowledge(group.0.routing.member);
                drop(busy);
            });
            let _ = finished.recv_timeout(EXIT_PATIENCE);
        };
        self.0.parting.last_words.get_or_init(|| LastWords::new(words));
    }
}
