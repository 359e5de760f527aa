//! Connections of the net table.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use super::Source;
use crate::Counter;
use crate::hub::{Hub, Watch};
use crate::stall::{StallDetector, Trigger};
use crate::status::{Counts, Net};
use crate::tally::Tally;

/// What one end of a connection keeps up to date.
#[derive(Debug, Default)]
pub struct MessageCounters {
    /// Requests that have been posted.
    pub posted: Counter,
    /// Requests that have completed.
    pub completed: Counter,
    /// Their payload.
    pub bytes: Counter,
    /// 0 unless a transfer has begun and not completed. Then it changes as its first stream moves.
    pub under_way: Counter,
    /// The length of the oldest such transfer.
    pub oldest_bytes: Counter,
    /// 1 once the connection has failed.
    pub failed: Counter,
    /// How often it broke and was made again.
    pub reconnects: Counter,
}

/// The counters of one end of a connection. Dropping them reports a transfer that is under way.
#[derive(Debug)]
pub struct Messages {
    counters: Arc<MessageCounters>,
    _watch: Watch,
}

impl Messages {
    /// Starts to watch an end that sends to `peer` over `link`, or receives from it.
    pub fn new(link: &'static str, sends: bool, peer: Option<IpAddr>) -> Self {
        static CONNECTIONS: AtomicU32 = AtomicU32::new(0);
        let counters = Arc::new(MessageCounters::default());
        let end = End {
            peer: peer.map(|peer| peer.to_string()).unwrap_or_default(),
            link,
            sends,
            number: CONNECTIONS.fetch_add(1, Ordering::Relaxed),
            counters: counters.clone(),
            detector: StallDetector::default(),
        };
        Self { counters, _watch: Hub::shared().watch(end) }
    }
}

impl std::ops::Deref for Messages {
    type Target = MessageCounters;

    #[inline]
    fn deref(&self) -> &MessageCounters {
        &self.counters
    }
}

struct End {
    peer: String,
    link: &'static str,
    sends: bool,
    number: u32,
    counters: Arc<MessageCounters>,
    detector: StallDetector,
}

impl Source for End {
    fn count(&self, tally: &mut Tally) {
        let counters = &self.counters;
        let (stalls, stalled) = self.detector.stalls();
        let (operations, errors) = (counters.completed.get(), counters.failed.get());
        let posted = if errors == 0 { counters.posted.get() } else { 0 };
        let counts = Counts {
            operations,
            bytes: counters.bytes.get(),
            in_flight: posted.saturating_sub(operations),
            errors,
            reconnects: counters.reconnects.get(),
            stalls,
            stalled,
        };
        let direction = if self.sends { "send" } else { "receive" };
        *tally.net.entry((self.peer.clone(), self.link, direction)).or_default() += counts;
        if counts != Counts::default() {
            tally.list_connection(Net {
                peer: self.peer.clone(),
                link: self.link.to_owned(),
                direction: direction.to_owned(),
                number: Some(self.number),
                counts,
            });
        }
    }

    fn inspect(&mut self, trigger: Trigger, _: &Tally) -> Vec<String> {
        let Self { peer, link, number, counters, .. } = self;
        let (under_way, completed) = (counters.under_way.get(), counters.completed.get());
        let waits = under_way != 0 && counters.failed.get() == 0;
        let waiting_at = waits.then_some(under_way.wrapping_add(completed << 32));
        let now = Instant::now();
        let event = self.detector.observe(waiting_at, now..now, trigger);
        let (way, transfer) = if self.sends { ("to", "send") } else { ("from", "receive") };
        let report = |event| {
            format!(
                "net connection {number} {way} {peer} ({link}): {event}: {} posted, {completed} completed; \
                 the oldest is a {transfer} of {} bytes",
                counters.posted.get(),
                counters.oldest_bytes.get()
            )
        };
        event.map(report).into_iter().collect()
    }
}
