//! What kernels are given of a set of queues: NCCL's context array, and the descriptions behind it.

use std::mem::offset_of;

use genever_gin_abi::device::{Context, QueueHead, QueueV0, QueueV1, Table};
use zerocopy::{FromZeros, IntoBytes};

use super::{Layout, QueueInfo, QueueShape, StrayQueue};
use crate::memory::Plan;

const SEEN_INDEX: usize = offset_of!(QueueV1, rings.cq_sq.cqe_ci);
const _: () = assert!(SEEN_INDEX == offset_of!(QueueV0, rings.cq_sq.cqe_ci));

/// The first context's signals and counters, each with the number of values in a context, and the key
/// of the sink.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ValueTables {
    pub signals: Option<(Table, usize)>,
    pub counters: Option<(Table, usize)>,
    pub sink_key: u32,
}

/// Where the structures lie in a buffer. Kernels index them by rank, so each context has an entry for
/// every rank, whether or not it has a queue to it.
#[derive(Clone, Debug)]
pub(crate) struct ContextArray {
    layout: Layout,
    shape: QueueShape,
    pub contexts: usize,
    descriptions: usize,
    issued_gets: usize,
    visible_gets: usize,
}

impl ContextArray {
    pub fn plan(plan: &mut Plan, layout: Layout, shape: &QueueShape) -> Self {
        let entries = shape.contexts * shape.ranks;
        let arrays = if shape.has_companions { 2 } else { 1 };
        Self {
            layout,
            shape: shape.clone(),
            contexts: plan.add(shape.contexts * layout.context_bytes()),
            descriptions: plan.add(arrays * entries * layout.queue_bytes()),
            issued_gets: plan.add(8 * entries),
            visible_gets: plan.add(8 * entries),
        }
    }

    /// The offset of the description that kernels find for `peer`.
    fn entry(&self, peer: usize, context: usize, companion: bool) -> usize {
        let array = usize::from(companion) * self.shape.contexts + context;
        self.descriptions + (array * self.shape.ranks + peer) * self.layout.queue_bytes()
    }

    /// The offset of a queue's description.
    pub fn description(&self, position: usize) -> usize {
        let (peer, context, companion) = self.shape.locate(position);
        // A set from `QueueShape::toward` has one entry in each context, whatever its peer's rank.
        self.entry(if self.shape.ranks == 1 { 0 } else { peer }, context, companion)
    }

    /// The offset of the index before which a queue's WQEs are written.
    pub fn ready_index(&self, position: usize) -> usize {
        self.description(position) + offset_of!(QueueHead, sq_ready_index)
    }

    /// The offset of a queue's consumer index, before which a poster has seen its WQEs succeed.
    pub fn seen_index(&self, position: usize) -> usize {
        self.description(position) + SEEN_INDEX
    }

    /// Describes a queue in the image of the buffer.
    pub fn describe_queue(&self, image: &mut [u8], position: usize, queue: &QueueInfo) {
        self.describe(image, self.description(position), queue);
    }

    /// Describes `strays` in the entries of all ranks that the set has no queues to.
    pub fn describe_strays(&self, image: &mut [u8], strays: &StrayQueue) {
        let shape = &self.shape;
        for peer in (0..shape.ranks).filter(|&peer| shape.position(0, peer).is_none()) {
            let queue = strays.describe(peer);
            for context in 0..shape.contexts {
                self.describe(image, self.entry(peer, context, false), &queue);
                if shape.has_companions {
                    self.describe(image, self.entry(peer, context, true), &queue);
                }
            }
        }
    }

    fn describe(&self, image: &mut [u8], offset: usize, queue: &QueueInfo) {
        self.layout.describe_queue(queue, &mut image[offset..][..self.layout.queue_bytes()]);
    }

    /// Describes the contexts in the zeroed image of the buffer, which lies at `base`.
    pub fn describe_contexts(&self, image: &mut [u8], base: u64, tables: &ValueTables) {
        let QueueShape { ranks, contexts, has_companions, .. } = self.shape;
        let (at, bytes) = (|offset: usize| base + offset as u64, self.layout.context_bytes());
        for context in 0..contexts {
            let table = |values: Option<(Table, usize)>| {
                values.map_or(Table::new_zeroed(), |(first, per_context)| Table {
                    buffer: first.buffer + (8 * context * per_context) as u64,
                    offset: (context * per_context) as u32,
                    ..first
                })
            };
            let first = context * ranks;
            let described = Context {
                gdqp: at(self.entry(0, context, false)),
                companion_gdqp: if has_companions { at(self.entry(0, context, true)) } else { 0 },
                counters_table: table(tables.counters),
                signals_table: table(tables.signals),
                sink_buffer_lkey: tables.sink_key.into(),
                use_mcst: 1,
                reserved: [0; 3],
                last_issued_get: at(self.issued_gets + 8 * first),
                last_visible_get: at(self.visible_gets + 8 * first),
            };
            image[self.contexts + context * bytes..][..bytes]
                .copy_from_slice(&described.as_bytes()[..bytes]);
        }
    }
}
