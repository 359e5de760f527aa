//! What travels on a stream: 32-byte headers, some followed by a payload that is padded to 16 bytes.
//! So every payload starts aligned, in the stream and in staging memory.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::socket::ResumeToken;
use crate::wqe::Place;

pub(super) const HEADER_BYTES: usize = 32;
pub(super) const ALIGNMENT: usize = 16;
/// A stream carries every n-th block of this size of the target's window.
pub(super) const STRIPE_BYTES: u64 = if super::HAS_TEST_SIZES { 64 } else { 128 << 10 };

/// From this length, a piece of host memory passes between its window and the stream without a staging block.
pub(super) const DIRECT_BYTES: usize = if super::HAS_TEST_SIZES { 48 } else { 16 << 10 };
/// The most bytes of such a piece. The window table stays locked while they move.
const MAX_DIRECT_BYTES: usize = 1 << 20;

/// Which stripes of a transfer one stream carries. They are counted from the start of the target's
/// window, so that transfers to the same bytes take the same stream and keep their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stripes {
    pub index: u8,
    pub count: u8,
}

impl Stripes {
    pub const ALL: Self = Self { index: 0, count: 1 };

    /// Whether any of `length` bytes at `offset`, which are at least one, lies in these stripes.
    pub fn touch(self, offset: u64, length: u64) -> bool {
        let (first, last) = (offset / STRIPE_BYTES, (offset + length - 1) / STRIPE_BYTES);
        self.next_from(first) <= last
    }

    /// The first of these stripes from `stripe` on.
    #[inline(always)]
    fn next_from(self, stripe: u64) -> u64 {
        let (index, count) = (u64::from(self.index), u64::from(self.count));
        stripe + (index + count - stripe % count) % count
    }
}

/// Bytes of the target's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub place: Place,
    pub length: u64,
    pub stripes: Stripes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    /// The payload follows.
    Put(Span),
    /// Answered by `Data`.
    Get(Span),
    Add {
        place: Place,
        addend: u64,
    },
    /// The masks of the `Atomic` that follows.
    Masks([u64; 2]),
    /// If it fetches, it is answered by `Data`, like a get.
    Atomic {
        place: Place,
        /// As in [`Atomic`](crate::wqe::Atomic), whose last two operands are the masks.
        form: u8,
        operands: [u64; 2],
        fetches: bool,
    },
    /// The payload of the oldest unanswered get or atomic follows.
    Data,
    /// This many operations have taken effect.
    Completed(u64),
    /// The next operation named these bytes, which the target does not have. Nothing follows.
    Refused(Span),
}

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Header {
    kind: u8,
    stripe: u8,
    stripes: u8,
    form: u8,
    key: U32,
    offset: U64,
    amount: U64,
    second_amount: U64,
}

impl Frame {
    #[inline(always)]
    pub fn encode(self) -> [u8; HEADER_BYTES] {
        let whole = |place, length| Span { place, length, stripes: Stripes::ALL };
        let (mut form, mut second_amount) = (0, 0);
        let (kind, Span { place, length, stripes }) = match self {
            Self::Put(span) => (1, span),
            Self::Get(span) => (2, span),
            Self::Add { place, addend } => (3, whole(place, addend)),
            Self::Data => (4, whole(Place::default(), 0)),
            Self::Completed(count) => (5, whole(Place::default(), count)),
            Self::Refused(span) => (6, span),
            Self::Masks([first, second]) => {
                second_amount = second;
                (7, whole(Place::default(), first))
            }
            Self::Atomic { place, form: its_form, operands: [first, second], fetches } => {
                (form, second_amount) = (its_form, second);
                (if fetches { 9 } else { 8 }, whole(place, first))
            }
        };
        transmute!(Header {
            kind,
            stripe: stripes.index,
            stripes: stripes.count,
            key: place.key.into(),
            offset: place.offset.into(),
            amount: length.into(),
            form,
            second_amount: second_amount.into(),
        })
    }

    #[inline(always)]
    pub fn decode(bytes: [u8; HEADER_BYTES]) -> Option<Self> {
        let header: Header = transmute!(bytes);
        let (place, amount) =
            (Place { key: header.key.get(), offset: header.offset.get() }, header.amount.get());
        let span = Span {
            place,
            length: amount,
            stripes: Stripes { index: header.stripe, count: header.stripes },
        };
        match header.kind {
            _ if header.stripe >= header.stripes => None,
            1 => Some(Self::Put(span)),
            2 => Some(Self::Get(span)),
            3 => Some(Self::Add { place, addend: amount }),
            4 => Some(Self::Data),
            5 => Some(Self::Completed(amount)),
            6 => Some(Self::Refused(span)),
            7 => Some(Self::Masks([amount, header.second_amount.get()])),
            kind @ (8 | 9) => Some(Self::Atomic {
                place,
                form: header.form,
                operands: [amount, header.second_amount.get()],
                fetches: kind == 9,
            }),
            _ => None,
        }
    }
}

/// How much one end has received: the operations or the replies' data, whichever it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Position {
    /// How many have arrived whole.
    pub count: u64,
    /// If the next one's header has come, how far into its span the payload has got.
    pub within: Option<u64>,
}

impl Position {
    /// The position that an end reports after it has given up.
    pub const ENDED: Self = Self { count: u64::MAX, within: None };
    /// The same, if it has given up because its long packets never arrive.
    pub const BLACK_HOLE: Self = Self { count: u64::MAX, within: Some(0) };

    pub fn encode(self) -> ResumeToken {
        let words = [self.count, self.within.map_or(0, |within| within + 1)].map(U64::new);
        let mut token = [0; _];
        token[..size_of_val(&words)].copy_from_slice(words.as_bytes());
        token
    }

    pub fn decode(token: ResumeToken) -> Self {
        let [count, within, ..]: [U64; size_of::<ResumeToken>() / 8] = transmute!(token);
        Self { count: count.get(), within: within.get().checked_sub(1) }
    }
}

/// The rest of a payload: which bytes of this rank's memory it comes from or goes to.
#[derive(Clone, Copy, Debug)]
pub(super) struct Payload {
    own: Place,
    span: Span,
    done: u64,
}

impl Payload {
    /// The payload for `span`, whose first byte corresponds to `own`. The span must lie in a window.
    #[inline(always)]
    pub fn new(own: Place, span: Span) -> Self {
        let mut payload = Self { own, span, done: 0 };
        payload.skip_other_stripes();
        payload
    }

    /// How far into the span the payload has got.
    pub fn done(&self) -> u64 {
        self.done
    }

    /// Returns the rest of the payload from `done` bytes into the span, if that lies within it.
    pub fn rest_from(mut self, done: u64) -> Option<Self> {
        (done < self.span.length).then(|| {
            self.done = done;
            self.skip_other_stripes();
            self
        })
    }

    pub fn is_finished(&self) -> bool {
        self.done >= self.span.length
    }

    /// Takes the next contiguous piece, of at most `room` bytes.
    #[inline(always)]
    pub fn take(&mut self, room: usize) -> Option<(Place, usize)> {
        let mut length = self.span.length.saturating_sub(self.done).min(room as u64);
        if self.span.stripes.count > 1 {
            length = length.min(STRIPE_BYTES - (self.span.place.offset + self.done) % STRIPE_BYTES);
        }
        let place = self.own.after(self.done);
        self.done += length;
        self.skip_other_stripes();
        (length > 0).then_some((place, length as usize))
    }

    /// Returns the next contiguous piece without taking it, if it has at least `least` bytes.
    #[inline(always)]
    pub fn long_piece(&self, least: usize) -> Option<(Place, usize)> {
        if self.span.length.saturating_sub(self.done) < least as u64 {
            return None;
        }
        { *self }.take(MAX_DIRECT_BYTES).filter(|&(_, length)| length >= least)
    }

    /// Goes back to `place`, which lies in the last piece.
    pub fn return_to(&mut self, place: Place) {
        self.done = place.offset - self.own.offset;
    }

    #[inline(always)]
    fn skip_other_stripes(&mut self) {
        let (stripes, start) = (self.span.stripes, self.span.place.offset);
        if stripes.count > 1 {
            let next = stripes.next_from((start + self.done) / STRIPE_BYTES);
            self.done = self.done.max((next * STRIPE_BYTES).saturating_sub(start));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

        #[test]
        fn the_streams_together_carry_each_byte_once(
            offset in 0u64..500, length in 1u64..1000, count in 1u8..8, room in 1usize..200,
        ) {
            let mut pieces = Vec::new();
            for index in 0..count {
                let span = Span { place: Place { key: 1, offset }, length, stripes: Stripes { index, count } };
                let mut payload = Payload::new(Place { key: 2, offset: 0 }, span);
                prop_assert_eq!(span.stripes.touch(offset, length), !payload.is_finished());
                while let Some((place, length)) = payload.take(room) {
                    prop_assert!(length <= room);
                    prop_assert_eq!((offset + place.offset) / STRIPE_BYTES % u64::from(count), u64::from(index));
                    pieces.push((place.offset, length as u64));
                }
                prop_assert!(payload.is_finished());
            }
            pieces.sort_unstable();
            let end = pieces.iter().try_fold(0, |at, &(start, length)| (start == at).then_some(at + length));
            prop_assert_eq!(end, Some(length));
        }
    }
}
