//! The test that a new connection really carries data.
//!
//! Every queue pair writes a pattern of the largest MTU to the peer and reads it back: a switch with
//! a small MTU passes small packets, and each queue pair may be hashed onto another path. If the
//! connection makes adds and both NICs claim atomics, adding 1 to a zeroed word shows the byte order
//! that they count in.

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
    for index in 0..connection.peer_queue_count {
        let [target, counter] = [TARGET, COUNTER].map(|offset| connection.peer_at(index, offset));
        let queue = &mut connection.queues[index];
        let (memory, port) = (&connection.memory, queue.port);
        queue.push(Operation::Write(target), memory.span(port, SOURCE, PATTERN_LEN));
        queue.push(Operation::Read(target), memory.span(port, ECHO, PATTERN_LEN));
        if index == 0 && connection.peer.atomics {
            queue.push(Operation::FetchAdd(counter, 1), memory.span(port, SINK, 8));
            queue.push_fenced(Operation::Read(counter), memory.span(port, COUNTER_ECHO, 8));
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
            connection.path(0)
        );
        connection.peer.atomics = false;
    }
    echo == pattern()
}
