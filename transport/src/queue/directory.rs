//! What kernels are given of a set of queues: NCCL's context array, and the descriptions behind it.

use std::mem::offset_of;

use genever_gin_abi::device::{Context, QueueHead, QueueV0, QueueV1, Table};
use zerocopy::{FromZeros, IntoBytes};

use super::{Description, Layout, Shape};
use crate::memory::Plan;

const SEEN_INDEX: usize = offset_of!(QueueV1, rings.cq_sq.cqe_ci);
const _: () = assert!(SEEN_INDEX == offset_of!(QueueV0, rings.cq_sq.cqe_ci));

/// The first context's signals and counters, each with the number of values in a context, and the key
/// of the sink.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tables {
    pub signals: Option<(Table, usize)>,
    pub counters: Option<(Table, usize)>,
    pub sink_key: u32,
}

/// Where the structures lie in a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Directory {
    layout: Layout,
    shape: Shape,
    pub contexts: usize,
    descriptions: usize,
    issued_gets: usize,
    visible_gets: usize,
}

impl Directory {
    pub fn plan(plan: &mut Plan, layout: Layout, shape: Shape) -> Self {
        Self {
            layout,
            shape,
            contexts: plan.add(shape.contexts * layout.context_bytes()),
            descriptions: plan.add(shape.queues * layout.queue_bytes()),
            issued_gets: plan.add(8 * shape.main_queues()),
            visible_gets: plan.add(8 * shape.main_queues()),
        }
    }

    /// The offset of a queue's description.
    pub fn description(&self, place: usize) -> usize {
        self.descriptions + place * self.layout.queue_bytes()
    }

    /// The offset of the index before which a queue's WQEs are written.
    pub fn ready_index(&self, place: usize) -> usize {
        self.description(place) + offset_of!(QueueHead, sq_ready_index)
    }

    /// The offset of the index before which someone has seen them succeed.
    pub fn seen_index(&self, place: usize) -> usize {
        self.description(place) + SEEN_INDEX
    }

    /// Describes a queue in the image of the buffer.
    pub fn describe_queue(&self, image: &mut [u8], place: usize, queue: &Description) {
        let bytes = self.description(place)..self.description(place + 1);
        self.layout.describe_queue(queue, &mut image[bytes]);
    }

    /// Describes the contexts in the zeroed image of the buffer, which lies at `base`.
    pub fn describe_contexts(&self, image: &mut [u8], base: u64, tables: &Tables) {
        let (Shape { ranks, contexts, queues, .. }, main) = (self.shape, self.shape.main_queues());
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
                gdqp: at(self.description(first)),
                companion_gdqp: if queues > main { at(self.description(main + first)) } else { 0 },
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
