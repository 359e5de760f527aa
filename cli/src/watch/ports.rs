//! The queues of packet ports, in `genever top` and `genever metrics`.

use genever_telemetry::status::{PacketCounts, PortQueue, Process};

use super::table::short;

/// Each counter's name in the metrics, its help text and its value.
pub fn counters(counts: &PacketCounts) -> [(&'static str, &'static str, u64); 9] {
    [
        ("received", "Packets that were put into a receive ring.", counts.received),
        ("received_bytes", "The bytes of those packets.", counts.received_bytes),
        ("truncated", "Received packets that were longer than a slot.", counts.truncated),
        ("released", "Received packets whose slots are free again.", counts.released),
        ("dropped_ring", "Packets that found the receive ring full.", counts.dropped_ring),
        ("dropped_socket", "Packets that Linux dropped at the socket.", counts.dropped_socket),
        ("sent", "Packets that were handed to Linux.", counts.sent),
        ("sent_bytes", "The bytes of those packets.", counts.sent_bytes),
        ("send_errors", "Packets that Linux refused to send.", counts.send_errors),
    ]
}

/// Drops fit none of the table's columns, so each queue gets a line of text.
pub fn line(earlier: Option<&Process>, process: &Process, queue: &PortQueue) -> String {
    let is_same = |it: &&PortQueue| (it.id, it.queue) == (queue.id, queue.queue);
    let with_rate = |count: fn(&PacketCounts) -> u64| {
        let total = short(count(&queue.counts) as f64);
        let Some(earlier) = earlier else { return total };
        let old = earlier.ports.iter().find(is_same).map_or(0, |it| count(&it.counts));
        let added = count(&queue.counts).saturating_sub(old) as f64;
        format!("{total} ({}/s)", short(added / (process.seconds - earlier.seconds)))
    };
    let mut line = format!(
        "  port {} queue {}: received {}, bytes {}, held {}, dropped {}",
        queue.port,
        queue.queue,
        with_rate(|it| it.received),
        with_rate(|it| it.received_bytes),
        queue.counts.received.saturating_sub(queue.counts.released),
        with_rate(PacketCounts::dropped),
    );
    let PacketCounts { dropped_socket, truncated, sent, send_errors, .. } = queue.counts;
    if dropped_socket > 0 {
        line += &format!(" of which {} at the socket", short(dropped_socket as f64));
    }
    for (name, count) in [("truncated", truncated), ("sent", sent), ("send errors", send_errors)] {
        if count > 0 {
            line += &format!(", {name} {}", short(count as f64));
        }
    }
    if !queue.last_error.is_empty() {
        line += &format!(", last error: {}", queue.last_error);
    }
    line
}
