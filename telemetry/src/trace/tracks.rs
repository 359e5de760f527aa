//! Counter tracks, made from snapshots.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::json;

use super::writer::Writer;
use crate::status::{Counts, Process};

/// The most peers and queues that have counter tracks at once.
const MAX_SUBJECTS: usize = 256;

/// Keeps the trace's writer running.
pub struct Tracks {
    writer: Arc<Writer>,
    /// By name, what was last shown.
    shown: HashMap<String, Shown>,
    sampled_at: f64,
}

#[derive(Clone, Copy, Default)]
struct Shown {
    bytes: u64,
    /// The work in flight, and the bytes a second if they are known.
    values: (u64, Option<u64>),
}

impl Tracks {
    /// `None` if there is no trace.
    pub fn new() -> Option<Self> {
        Some(Self { writer: Writer::shared()?, shown: HashMap::new(), sampled_at: 0.0 })
    }

    /// Records the values that have changed.
    pub fn sample(&mut self, process: &Process) {
        let seconds = process.seconds - std::mem::replace(&mut self.sampled_at, process.seconds);
        let mut before = std::mem::take(&mut self.shown);
        for (name, counts, is_unmeasured) in subjects(process).take(MAX_SUBJECTS) {
            let last = before.remove(&name);
            let bytes = counts.bytes.saturating_sub(last.unwrap_or_default().bytes);
            let rate = (bytes > 0 || !is_unmeasured).then_some((bytes as f64 / seconds) as u64);
            let values = (counts.in_flight, rate);
            if last.is_none_or(|last| last.values != values) {
                self.show(&name, values);
            }
            self.shown.insert(name, Shown { bytes: counts.bytes, values });
        }
        for (closed, last) in before {
            self.show(&closed, (0, last.values.1.map(|_| 0)));
        }
    }

    fn show(&self, name: &str, (in_flight, rate): (u64, Option<u64>)) {
        let mut args = json!({"in flight": in_flight});
        if let Some(rate) = rate {
            args["bytes/s"] = rate.into();
        }
        self.writer.note(json!({"ph": "C", "name": name, "args": args}));
    }
}

/// Returns names, counts, and whether the bytes are unmeasured. Peers come before single queues.
fn subjects(process: &Process) -> impl Iterator<Item = (String, Counts, bool)> {
    let net = process
        .net
        .iter()
        .map(|it| (format!("net {} {}", it.direction, it.peer), it.counts, false));
    let peers = process.groups.iter().flat_map(|group| {
        group.peers.iter().map(|it| {
            (format!("group {} peer {}", group.id, it.peer), it.counts, it.bytes_unmeasured)
        })
    });
    let queues = process.groups.iter().flat_map(|group| {
        group.queues.iter().map(|it| {
            let (id, peer, context, number) = (group.id, it.peer, it.context, it.number);
            let name = format!("group {id} peer {peer} context {context} queue {number:#x}");
            (name, it.counts, it.bytes_unmeasured)
        })
    });
    net.chain(peers).chain(queues)
}
