//! Fitting vectors of any length into scratch memory of a fixed size.
//!
//! Scratch memory is divided among channels. As in NCCL, a channel is one block of the kernel, and
//! channels work side by side on different pieces (NCCL's chunks). While one channel reduces,
//! another sends and a third waits, so the steps of a long call overlap.

use genever_kernels::collective::counter_bytes;
use genever_transport::{Error, Result};

use crate::schedule::{ScheduleSpec, Span};
use crate::{Call, Collective};

/// Pieces and slots are multiples of the widest load.
const VECTOR: usize = 16;
/// Channels and their counters start on cache lines of their own.
const CACHE_LINE: usize = 128;

/// The division of a communicator's scratch memory. Each channel has two halves and then its
/// counters.
#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    pub channels: usize,
    pub half_bytes: usize,
    pub channel_bytes: usize,
}

impl Scratch {
    /// Takes fewer than `max_channels` if the slots would be too small for any schedule.
    pub fn new(bytes: usize, max_channels: usize, ranks: usize) -> Result<Self> {
        let most_slots =
            ScheduleSpec::all(ranks as u32).map(|spec| spec.slots()).max().unwrap_or(1);
        let counters = counter_bytes(ranks).next_multiple_of(CACHE_LINE);
        // Each slot can hold a vector of partial results.
        let least = counters + 2 * (most_slots as usize * 2 * VECTOR).next_multiple_of(CACHE_LINE);
        let channels = max_channels.min(bytes / least);
        if channels == 0 {
            return Err(Error::Usage(format!(
                "GENEVER_SCRATCH is {bytes} bytes, and {ranks} ranks need at least {least}"
            )));
        }
        let half_bytes = (bytes / channels - counters) / 2 / CACHE_LINE * CACHE_LINE;
        Ok(Self { channels, half_bytes, channel_bytes: 2 * half_bytes + counters })
    }

    pub fn bytes(&self) -> usize {
        self.channels * self.channel_bytes
    }
}

/// The sizes of one call, which are the same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// All parts together.
    pub total_bytes: usize,
    /// The distance between parts.
    pub part_bytes: usize,
    /// How much of each part a round takes.
    pub piece_bytes: usize,
    pub slot_bytes: usize,
    /// How many times wider than elements partial results are.
    pub widening: usize,
}

impl Geometry {
    /// A further channel is used only for pieces of `min_piece_bytes` bytes or more.
    pub fn new(
        call: &Call,
        spec: &ScheduleSpec,
        scratch: &Scratch,
        min_piece_bytes: usize,
    ) -> Self {
        let (bytes, parts) = (call.bytes(), spec.parts() as usize);
        let (total_bytes, part_bytes) = match call.collective {
            Collective::AllReduce => (bytes, bytes.div_ceil(parts).next_multiple_of(VECTOR)),
            _ => (bytes * parts, bytes),
        };
        let widening = if spec.has_partials() { call.datatype.widening() } else { 1 };
        let most = scratch.half_bytes / (spec.slots() as usize * widening);
        // Whole cache lines, where there is room for them.
        let unit = if most >= CACHE_LINE { CACHE_LINE } else { VECTOR };
        let most = most / unit * unit;
        // Every channel gets the same number of rounds.
        let rounds = scratch.channels * part_bytes.div_ceil(scratch.channels * most);
        let piece_bytes =
            part_bytes.div_ceil(rounds).max(min_piece_bytes).next_multiple_of(unit).min(most);
        Self { total_bytes, part_bytes, piece_bytes, slot_bytes: piece_bytes * widening, widening }
    }

    /// The number of rounds, summed over all channels.
    pub fn rounds(&self) -> usize {
        self.part_bytes.div_ceil(self.piece_bytes)
    }

    /// The length of the piece at `start` of `part`. The last parts of an all-reduce may be short.
    pub fn length(&self, part: u32, start: usize) -> usize {
        let in_vector = self.total_bytes.saturating_sub(part as usize * self.part_bytes + start);
        in_vector.min(self.part_bytes - start).min(self.piece_bytes)
    }

    /// Where a span lies in the round at `start`, from part 0 or from the round's first slot.
    pub fn offset(&self, span: Span, start: usize) -> usize {
        match span {
            Span::Input(part) | Span::Output(part) => part as usize * self.part_bytes + start,
            Span::Slot(slot) | Span::Partial(slot) => slot as usize * self.slot_bytes,
        }
    }
}
