//! Real connections over a wire in memory, whose bytes and breaks the fuzzer chooses.

mod pair;
mod target;

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::Arc;

pub(crate) use pair::both_ends_outlive_breaks;
use parking_lot::Mutex;
pub(crate) use target::target_hears_anything;

use super::connection::{Connection, Role};
use super::frame::STRIPE_BYTES;
use super::wire::Wire;
use super::{Staging, Stripes, Tools};
use crate::engine::Mover;
use crate::fuzzing::Arena;
use crate::group::Member;
use crate::memory::Space;

const GROUP: u32 = 1;

/// One direction of the wire.
#[derive(Default)]
struct Tube {
    bytes: VecDeque<u8>,
    /// The most that one call moves.
    gulp: usize,
}

type Tubes = Arc<Mutex<[Tube; 2]>>;

/// The end of a rank, which reads the tube with its number.
struct End(Tubes, usize);

impl Wire for End {
    fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let tube = &mut self.0.lock()[1 - self.1];
        let taken = &bytes[..bytes.len().min(tube.gulp)];
        tube.bytes.extend(taken);
        Ok(taken.len())
    }

    fn receive(&mut self, room: &mut [u8], _: &mut bool) -> io::Result<usize> {
        let tube = &mut self.0.lock()[self.1];
        let most = room.len().min(tube.gulp);
        tube.bytes.read(&mut room[..most])
    }
}

/// A connection with what its lane would lend it.
struct Side {
    connection: Connection,
    mover: Mover,
    staging: Staging,
}

impl Side {
    fn new(rank: usize, tubes: &Tubes, role: impl FnOnce(Member) -> Role) -> Self {
        let (member, wire) = (Member { group: GROUP, rank }, Box::new(End(tubes.clone(), rank)));
        Self {
            connection: Connection::new(member, "the fuzzer".to_owned(), 0, wire, role(member)),
            mover: crate::engine::fuzzing::mover(),
            staging: Staging::new(&Space::host()).unwrap(),
        }
    }

    fn with_tools<T>(
        &mut self,
        arena: &Arena,
        work: impl FnOnce(&mut Connection, &mut Tools) -> T,
    ) -> T {
        let Self { connection, mover, staging } = self;
        work(connection, &mut Tools { mover, staging, windows: &arena.windows })
    }

    fn poll(&mut self, arena: &Arena) -> bool {
        !self.connection.is_finished() && self.with_tools(arena, Connection::poll).unwrap()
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
