//! Turning any WQE into operations: the extended ones of every queue, and all of a raw queue, whose addresses
//! become offsets here.

use arrayvec::ArrayVec;
use genever_gin_abi::mlx5::SLOT_BYTES;

use super::check::access_error;
use crate::ranks::Member;
use crate::window::WindowTable;
use crate::wqe::{
    AccessError, AtomicOperation, Dialect, Extended, MAX_INLINE, MAX_LONG_INLINE, Operation, Place,
    Request, Side, WqeResult, decode, decode_extended,
};

/// What reading a queue's WQEs depends on.
#[derive(Clone, Copy)]
pub(super) struct WqeReader<'a> {
    pub windows: &'a WindowTable,
    pub member: Member,
    pub peer: usize,
    pub number: u32,
    pub dialect: Dialect,
}

/// What a WQE asks for. Its places are offsets.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "the data path does not allocate")]
pub(super) enum Work {
    /// This is never [`Request::Extended`].
    Request(Request),
    LongInline(LongInline),
}

/// An inline put that is too long for one operation. Its whole range has been checked.
#[derive(Debug)]
pub(super) struct LongInline {
    bytes: ArrayVec<u8, MAX_LONG_INLINE>,
    remote: Place,
    /// The address of `remote` in its owner's process.
    address: u64,
    done: usize,
}

impl LongInline {
    /// Returns the next piece, and whether it is the last. No piece ends within an aligned word.
    pub fn piece(&self) -> (Operation, bool) {
        let rest = &self.bytes[self.done..];
        let is_last = rest.len() <= MAX_INLINE;
        let beyond_word = (self.address as usize + self.done + MAX_INLINE) % 8;
        let length = if is_last { rest.len() } else { MAX_INLINE - beyond_word };
        let mut bytes = [0; MAX_INLINE];
        bytes[..length].copy_from_slice(&rest[..length]);
        let remote = self.remote.after(self.done as u64);
        (Operation::PutInline { bytes, remote, length: length as u32 }, is_last)
    }

    /// Moves on to the next piece.
    pub fn advance(&mut self) {
        self.done += self.piece().0.length() as usize;
    }
}

impl WqeReader<'_> {
    /// Reads WQE `index`, and returns it with the number of its slots. `slot` copies the slot that is so many
    /// places after the WQE's start. If that has not been posted yet, it and this function return `None`.
    pub fn read(
        &self,
        index: u64,
        slot: impl Fn(u32) -> Option<[u8; SLOT_BYTES]>,
    ) -> WqeResult<Option<(Work, u32)>> {
        let Some(first) = slot(0) else { return Ok(None) };
        let request = match decode(&first, self.number, index)? {
            Request::Extended => {
                let decoded = decode_extended(&first, self.dialect, slot)?;
                return decoded.map(|(wqe, slots)| Ok((self.lower(wqe)?, slots))).transpose();
            }
            Request::Operation(operation) => Request::Operation(self.with_offsets(operation)?),
            other => other,
        };
        Ok(Some((Work::Request(request), 1)))
    }

    fn lower(&self, wqe: Extended) -> WqeResult<Work> {
        let request = match wqe {
            Extended::Nothing => Request::Nothing,
            Extended::Dump { local, length } => {
                self.check("DUMP", Side::Local, local, length.into())?;
                Request::Nothing
            }
            Extended::Atomic { atomic, remote, result } => {
                let offset =
                    |side, place| self.offset("atomic", side, place, atomic.bytes().into());
                let result = result.map(|result| offset(Side::Local, result)).transpose()?;
                let remote = offset(Side::Remote, remote)?;
                let is_add = result.is_none() && atomic.is_standard() && !atomic.compares();
                Request::Operation(if is_add {
                    Operation::Add { remote, addend: atomic.operands[0] }
                } else {
                    Operation::Atomic(AtomicOperation::new(atomic, remote, result))
                })
            }
            Extended::PutInline { bytes, remote: named } => {
                let remote = self.check("inline put", Side::Remote, named, bytes.len() as u64)?;
                let address = named.offset;
                return Ok(Work::LongInline(LongInline { bytes, remote, address, done: 0 }));
            }
        };
        Ok(Work::Request(request))
    }

    fn with_offsets(&self, mut operation: Operation) -> WqeResult<Operation> {
        let (name, length) = (operation.name(), operation.length());
        if let Operation::Put { local, .. } | Operation::Get { local, .. } = &mut operation {
            *local = self.offset(name, Side::Local, *local, length)?;
        }
        if let Operation::Put { remote, .. }
        | Operation::PutInline { remote, .. }
        | Operation::Get { remote, .. }
        | Operation::Add { remote, .. } = &mut operation
        {
            *remote = self.offset(name, Side::Remote, *remote, length)?;
        }
        Ok(operation)
    }

    fn rank(&self, side: Side) -> usize {
        if side == Side::Local { self.member.rank } else { self.peer }
    }

    /// Returns a place that a WQE names, as an offset. `name` and `length` are for the error.
    fn offset(
        &self,
        name: &'static str,
        side: Side,
        named: Place,
        length: u64,
    ) -> WqeResult<Place> {
        if self.dialect.raw_sink.is_none() {
            return Ok(named);
        }
        let origin = self.windows.origin(self.member.group, self.rank(side), named.key);
        let offset = origin.and_then(|origin| {
            named.offset.checked_sub(origin).ok_or(AccessError::BeforeOrigin(origin))
        });
        let offset = offset.map_err(|miss| access_error(name, length, side, named, miss))?;
        Ok(Place { offset, ..named })
    }

    /// As [`WqeReader::offset`], and also checks the range.
    fn check(&self, name: &'static str, side: Side, named: Place, length: u64) -> WqeResult<Place> {
        let place = self.offset(name, side, named, length)?;
        let part = self.windows.part(self.member.group, self.rank(side), place, length);
        part.map(|_| place).map_err(|miss| access_error(name, length, side, place, miss))
    }
}
