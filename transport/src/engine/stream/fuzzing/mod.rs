//! Real connections over a stream in memory, whose bytes and breaks the fuzzer chooses.

mod pair;
mod target;

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::Arc;

pub(crate) use pair::both_ends_outlive_breaks;
use parking_lot::Mutex;
pub(crate) use target::target_hears_anything;

use super::byte_stream::ByteStream;
use super::connection::{Connection, Role};
use super::frame::STRIPE_BYTES;
use super::{Resources, Staging, Stripes};
use crate::engine::CopyQueue;
use crate::fuzzing::Arena;
use crate::memory::Space;
use crate::ranks::Member;

const GROUP: u32 = 1;

/// One direction of the stream.
#[derive(Default)]
struct Direction {
    bytes: VecDeque<u8>,
    /// The most that one call moves.
    chunk: usize,
}

type Directions = Arc<Mutex<[Direction; 2]>>;

/// The end of a rank, which reads the direction with its number.
struct End(Directions, usize);

impl ByteStream for End {
    fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let direction = &mut self.0.lock()[1 - self.1];
        let taken = &bytes[..bytes.len().min(direction.chunk)];
        direction.bytes.extend(taken);
        Ok(taken.len())
    }

    fn receive(&mut self, room: &mut [u8], _: &mut bool) -> io::Result<usize> {
        let direction = &mut self.0.lock()[self.1];
        let most = room.len().min(direction.chunk);
        direction.bytes.read(&mut room[..most])
    }
}

/// A connection with what its progress thread would lend it.
struct Side {
    connection: Connection,
    copy_queue: CopyQueue,
    staging: Staging,
}

impl Side {
    fn new(rank: usize, directions: &Directions, role: impl FnOnce(Member) -> Role) -> Self {
        let (member, stream) =
            (Member { group: GROUP, rank }, Box::new(End(directions.clone(), rank)));
        Self {
            connection: Connection::new(member, "the fuzzer".to_owned(), 0, stream, role(member)),
            copy_queue: crate::engine::fuzzing::copy_queue(),
            staging: Staging::new(&Space::host()).unwrap(),
        }
    }

    fn with_resources<T>(
        &mut self,
        arena: &Arena,
        work: impl FnOnce(&mut Connection, &mut Resources) -> T,
    ) -> T {
        let Self { connection, copy_queue, staging } = self;
        work(connection, &mut Resources { copy_queue, staging, windows: &arena.windows })
    }

    fn poll(&mut self, arena: &Arena) -> bool {
        !self.connection.is_finished() && self.with_resources(arena, Connection::poll).unwrap()
    }
}

/// The model's stripes: which of `length` bytes at `offset` a stream carries.
fn carried(
    offset: u64,
    length: u64,
    Stripes { index, count }: Stripes,
) -> impl Iterator<Item = usize> {
    let is_ours =
        move |at: &u64| (offset + at) / STRIPE_BYTES % u64::from(count) == u64::from(index);
    (0..length).filter(is_ours).map(|at| at as usize)
}
