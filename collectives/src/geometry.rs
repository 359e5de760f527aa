//! Fitting vectors of any length into scratch memory of a fixed size.
//!
//! Scratch memory is divided among channels. As in NCCL, a channel is one block of the kernel, and
//! channels work side by side on different pieces (NCCL's chunks). While one channel reduces,
//! another sends and a third waits, so the steps of a long call overlap.

use std::ops::RangeInclusive;

use genever_kernels::collective::counter_bytes;
use genever_transport::{Error, Result};

use crate::schedule::{Move, Outline, Program, Span};
use crate::{Call, Collective};

/// Pieces and slots are multiples of the widest load.
const VECTOR: usize = 16;
/// Channels and their counters start on cache lines of their own.
const CACHE_LINE: usize = 128;

/// The division of one window of scratch memory. Each channel has two halves and then its counters.
#[derive(Clone, Copy, Debug)]
pub struct Division {
    pub half_bytes: usize,
    pub channel_bytes: usize,
}

impl Division {
    fn new(bytes: usize, channels: usize, ranks: usize) -> Self {
        let counters = Self::counter_bytes(ranks);
        let half_bytes = (bytes / channels - counters) / 2 / CACHE_LINE * CACHE_LINE;
        Self { half_bytes, channel_bytes: 2 * half_bytes + counters }
    }

    /// The bytes of one channel's counters.
    pub fn counter_bytes(ranks: usize) -> usize {
        counter_bytes(ranks).next_multiple_of(CACHE_LINE)
    }

    /// The least bytes of a channel whose rounds have this many slots, each of one vector.
    fn least_bytes(slots: usize, ranks: usize) -> usize {
        Self::counter_bytes(ranks) + 2 * (slots * VECTOR).next_multiple_of(CACHE_LINE)
    }
}

/// The division of a communicator's scratch memory.
#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    pub channels: usize,
    /// The window in the group's own memory.
    pub main: Division,
    /// The window of the queue slots, if they lie in pinned memory. Otherwise they follow the store slots.
    pub pinned: Option<Division>,
}

impl Scratch {
    /// Divides windows of these sizes. It takes fewer than `max_channels` if the slots would be too small
    /// for one of the schedules.
    pub fn new(
        (main_bytes, pinned_bytes): (usize, Option<usize>),
        max_channels: usize,
        outlines: impl Iterator<Item = Outline>,
    ) -> Result<Self> {
        let (mut channels, mut ranks) = (max_channels, 0);
        for outline in outlines {
            ranks = outline.ranks as usize;
            // A queue slot must be able to hold partial results.
            let (store, queue) = (outline.store_slots as usize, 2 * outline.queue_slots as usize);
            let in_main = store + if pinned_bytes.is_some() { 0 } else { queue };
            for (bytes, slots) in
                pinned_bytes.map(|bytes| (bytes, queue)).into_iter().chain([(main_bytes, in_main)])
            {
                let least = Division::least_bytes(slots, ranks);
                channels = channels.min(bytes / least);
                if channels == 0 {
                    return Err(Error::Usage(format!(
                        "GENEVER_SCRATCH leaves {bytes} bytes for slots, and {ranks} ranks need at least {least}"
                    )));
                }
            }
        }
        let divide = |bytes| Division::new(bytes, channels, ranks);
        Ok(Self { channels, main: divide(main_bytes), pinned: pinned_bytes.map(divide) })
    }

    /// The window that holds the queue slots.
    pub fn for_queues(&self) -> Division {
        self.pinned.unwrap_or(self.main)
    }

    pub fn bytes(&self) -> usize {
        self.channels * (self.main.channel_bytes + self.pinned.map_or(0, |it| it.channel_bytes))
    }
}

/// The sizes of one call, which are the same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// All parts together.
    pub total_bytes: usize,
    /// The distance between parts.
    pub part_bytes: usize,
    /// How much of each part a round takes. It is also the size of a store slot.
    pub piece_bytes: usize,
    /// How many times wider than elements partial results are, and so queue slots than pieces.
    pub widening: usize,
    /// Where the queue slots start within a half.
    pub queue_slots_at: usize,
}

impl Geometry {
    /// Pieces lie within `piece_range` where the slots allow it. A further channel is used only for pieces
    /// that reach its start.
    pub fn new(
        call: &Call,
        program: &Program,
        scratch: &Scratch,
        piece_range: RangeInclusive<usize>,
    ) -> Self {
        let outline = &program.outline;
        let (bytes, parts) = (call.bytes(), outline.parts as usize);
        let (total_bytes, part_bytes) = match call.collective {
            Collective::AllReduce | Collective::Broadcast => {
                (bytes, bytes.div_ceil(parts).next_multiple_of(VECTOR))
            }
            _ => (bytes * parts, bytes),
        };
        let widening = if outline.has_partials { call.datatype.widening() } else { 1 };
        let (store, queue) =
            (outline.store_slots as usize, outline.queue_slots as usize * widening);
        let fitting = |division: Division, slots| {
            division.half_bytes.checked_div(slots).unwrap_or(usize::MAX)
        };
        let most = match scratch.pinned {
            Some(pinned) => fitting(scratch.main, store).min(fitting(pinned, queue)),
            None => fitting(scratch.main, store + queue),
        };
        let most = most.min(*piece_range.end());
        // Whole cache lines, where there is room for them.
        let unit = if most >= CACHE_LINE { CACHE_LINE } else { VECTOR };
        let most = most / unit * unit;
        // Every channel gets the same number of rounds, and so does every variant.
        let rounds = scratch.channels * part_bytes.div_ceil(scratch.channels * most);
        let rounds = rounds.next_multiple_of(program.variants.len());
        let piece_bytes =
            part_bytes.div_ceil(rounds).max(*piece_range.start()).next_multiple_of(unit).min(most);
        let queue_slots_at = if scratch.pinned.is_some() { 0 } else { store * piece_bytes };
        Self { total_bytes, part_bytes, piece_bytes, widening, queue_slots_at }
    }

    /// The number of rounds, summed over all channels.
    pub fn rounds(&self) -> usize {
        self.part_bytes.div_ceil(self.piece_bytes)
    }

    /// Where each round's piece starts within a part.
    pub fn starts(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.part_bytes).step_by(self.piece_bytes)
    }

    /// The length of the piece at `start` of `part`. The last parts of a vector may be short.
    pub fn length(&self, part: u32, start: usize) -> usize {
        let in_vector = self.total_bytes.saturating_sub(part as usize * self.part_bytes + start);
        in_vector.min(self.part_bytes - start).min(self.piece_bytes)
    }

    /// The bytes that `data` moves in the round at `start`.
    pub fn moved(&self, data: &Move, start: usize) -> usize {
        let widening = if matches!(data.from, Span::Partial(_)) { self.widening } else { 1 };
        self.length(data.part, start) * widening
    }

    pub fn queue_slot_bytes(&self) -> usize {
        self.piece_bytes * self.widening
    }

    /// The bytes that `program` moves between its rank and the peers that `counts` accepts.
    pub fn traffic(&self, program: &Program, counts: impl Fn(u32) -> bool) -> u64 {
        let in_round = |(piece, start)| -> u64 {
            let transfers = program.variant(piece).iter().flat_map(|stage| stage.transfers());
            transfers
                .filter(|&(peer, _)| counts(peer))
                .map(|(_, data)| self.moved(&data, start) as u64)
                .sum()
        };
        self.starts().enumerate().map(in_round).sum()
    }
}
