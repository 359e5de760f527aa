//! The test that a new connection really carries data.
//!
//! Every queue pair writes a pattern of the largest MTU to the peer and reads it back: a switch with
//! a small MTU passes small packets, and each queue pair may be hashed onto another path. Where both
//! NICs claim atomics, adding 1 to a zeroed word shows the byte order that they count in.

use genever_verbs::Operation;

use crate::Result;
use crate::connection::Connection;

const PATTERN_LEN: usize = 4096;

// The probe's area, at the start of each end's buffer.
const SOURCE: usize = 0;
const TARGET: usize = SOURCE + PATTERN_LEN;
const ECHO: usize = TARGET + PATTERN_LEN;
const COUNTER: usize = ECHO + PATTERN_LEN;
const COUNTER_ECHO: usize = COUNTER + 8;
/// Eight bytes for results that nobody reads, during the probe and after it.
pub(crate) const SINK: usize = COUNTER_ECHO + 8;
pub(crate) const AREA: usize = SINK.next_multiple_of(4096);

/// The most work requests that the probe puts on one queue.
pub(crate) const REQUESTS: usize = 4;

fn pattern() -> [u8; PATTERN_LEN] {
    std::array::from_fn(|index| (index % 251) as u8 + 1)
}

pub(crate) fn start(connection: &mut Connection) -> Result<()> {
    connection.memory.write(SOURCE, &pattern());
    let (target, counter) = (connection.peer_at(TARGET), connection.peer_at(COUNTER));
    for index in 0..connection.peer_queue_count {
        let queue = &mut connection.queues[index];
        let memory = &connection.memory;
        queue.push(Operation::Write(target), memory.span(SOURCE, PATTERN_LEN));
        queue.push(Operation::Read(target), memory.span(ECHO, PATTERN_LEN));
        if index == 0 && connection.peer.atomics {
            queue.push(Operation::FetchAdd(counter, 1), memory.span(SINK, 8));
            queue.push_fenced(Operation::Read(counter), memory.span(COUNTER_ECHO, 8));
        }
        connection.post(index)?;
    }
    Ok(())
}

/// Checks the results of a probe whose requests have completed. Returns true if the data came back
/// intact.
pub(crate) fn finish(connection: &mut Connection) -> bool {
    let (mut echo, mut counter) = ([0; PATTERN_LEN], [0; 8]);
    connection.memory.read(ECHO, &mut echo);
    connection.memory.read(COUNTER_ECHO, &mut counter);
    let counter = u64::from_ne_bytes(counter);
    if connection.peer.atomics && counter != 1 {
        tracing::info!(
            "{}: atomics are not used, because 0 + 1 gave {counter:#x}",
            connection.peer.path
        );
        connection.peer.atomics = false;
    }
    echo == pattern()
}
