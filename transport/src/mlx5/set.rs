//! The queue pairs of one set, with their rings and the structures that describe them to kernels.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use genever_gin_abi::mlx5::{CQE_EMPTY, SLOT_BYTES};
use genever_mlx5::{QueuePair, RECORD_BYTES, RING_ALIGNMENT, Rings, SEND_RECORD};
use parking_lot::Mutex;

use super::Fabric;
use super::bells::Bells;
use super::memory::Pages;
use super::progress::Progress;
use crate::error::{Fault, Result};
use crate::memory::{Buffer, Plan, Space};
use crate::queue::{Description, Directory, Layout, Shape, Strays, Tables, Way};
use crate::rendezvous::Alert;

pub(crate) struct Set {
    /// First, so that the card has stopped before anything else goes.
    pub(super) pairs: Vec<QueuePair>,
    pub queues: Vec<Description>,
    pub(super) rings: Pages,
    /// If the queues are assisted: their records, which the CPU writes, and the kernels' doorbells.
    _assistance: Option<(Pages, Buffer)>,
    strays: Option<Strays>,
    pub(super) bells: Arc<Bells>,
    pub(super) structures: Buffer,
    pub(super) directory: Directory,
    pub(super) shape: Shape,
    pub(super) rank: usize,
    /// How each queue stood when it was last read.
    pub(super) known: Mutex<Vec<Progress>>,
    /// The first bad WQE. A failure of the network is the whole group's.
    pub fault: Fault,
    pub(super) alert: Alert,
}

impl Set {
    /// Creates queue pairs that are not yet connected.
    pub(super) fn new(
        fabric: &Fabric,
        bells: &Arc<Bells>,
        layout: Layout,
        shape: &Shape,
        tables: &Tables,
    ) -> Result<Arc<Self>> {
        let (depth, count, Bells { way, space, .. }) = (shape.depth, shape.queues(), &**bells);
        let stride = (depth * SLOT_BYTES).next_multiple_of(RING_ALIGNMENT);
        let (requests, completion_records) = (count * stride, 2 * count * stride);
        let records = completion_records + count * RECORD_BYTES;
        let rings =
            Pages::new(&fabric.card, space, fabric.rings_on_gpu, records + count * RECORD_BYTES)?;
        let mut empty = vec![0; requests];
        empty
            .iter_mut()
            .skip(SLOT_BYTES - 1)
            .step_by(SLOT_BYTES)
            .for_each(|byte| *byte = CQE_EMPTY);
        rings.write(0, &empty)?;
        let assist = || -> Result<_> {
            let records = Pages::new(&fabric.card, &Space::host(), false, count * RECORD_BYTES)?;
            Ok((records, space.allocate_pinned(count * size_of::<u64>())?))
        };
        let assistance = (*way == Way::Assisted).then(assist).transpose()?;
        let (record_pages, records) =
            assistance.as_ref().map_or((&rings, records), |(pages, _)| (pages, 0));

        let mut plan = Plan::default();
        let directory = Directory::plan(&mut plan, layout, shape);
        let (structures, mut image) = (space.allocate_private(plan.0)?, vec![0; plan.0]);
        let (mut pairs, mut queues) = (Vec::with_capacity(count), Vec::with_capacity(count));
        for place in 0..count {
            let (bell, record) = (bells.of(place), records + place * RECORD_BYTES);
            let pair = QueuePair::new(
                &fabric.card,
                Rings {
                    depth,
                    requests: rings.spot(requests + place * stride),
                    record: record_pages.spot(record),
                    completions: rings.spot(place * stride),
                    completion_record: rings.spot(completion_records + place * RECORD_BYTES),
                    register: bell.register.clone(),
                    recordless: *way == Way::Recordless,
                },
            )?;
            let word =
                |(_, words): &(_, Buffer)| words.address() + (place * size_of::<u64>()) as u64;
            queues.push(Description {
                number: pair.number(),
                completion_number: pair.completion_number(),
                depth: depth as u32,
                requests: rings.address(requests + place * stride),
                completions: rings.address(place * stride),
                record: record_pages.address(record + SEND_RECORD),
                doorbell: assistance.as_ref().map_or(bell.address, word),
                way: *way,
                half_bytes: bells.half_bytes as u32,
                register_state: bell.state,
                tally: 0,
            });
            directory.describe_queue(&mut image, place, &queues[place]);
            pairs.push(pair);
        }
        let strays = Strays::new(space, fabric.rank, shape)?;
        if let Some(strays) = &strays {
            directory.describe_strays(&mut image, strays);
        }
        directory.describe_contexts(&mut image, structures.address(), tables);
        structures.write(0, &image)?;
        Ok(Arc::new(Self {
            pairs,
            queues,
            rings,
            _assistance: assistance,
            strays,
            bells: bells.clone(),
            structures,
            directory,
            shape: shape.clone(),
            rank: fabric.rank,
            known: Mutex::new(vec![Progress::default(); count]),
            fault: Fault::default(),
            alert: fabric.alert.clone(),
        }))
    }

    /// The address of NCCL's context array.
    pub fn contexts(&self) -> u64 {
        self.structures.address() + self.directory.contexts as u64
    }

    /// Fails the set if a kernel has posted to a rank that is not among its peers.
    pub(super) fn watch_strays(&self) {
        if let Some(strays) = &self.strays {
            strays.watch(&self.fault);
        }
    }

    /// An index in the structures.
    ///
    /// # Safety
    /// The set must be in host memory, and the offset must come from its directory.
    pub(super) unsafe fn index(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: passed on to the caller.
        unsafe { AtomicU64::from_ptr((self.structures.address() + offset as u64) as *mut u64) }
    }

    /// Where kernels ring an assisted queue.
    ///
    /// # Safety
    /// The set must be assisted.
    pub(super) unsafe fn word(&self, place: usize) -> &AtomicU64 {
        // SAFETY: its doorbells are then words of host memory that it owns.
        unsafe { AtomicU64::from_ptr(self.queues[place].doorbell as *mut u64) }
    }

    /// Does what a kernel does once it has written the WQEs before `end`.
    ///
    /// # Safety
    /// The set must be in host memory, and one thread at a time may publish to a queue.
    pub unsafe fn publish(&self, place: usize, end: u64) {
        // SAFETY: passed on to the caller.
        unsafe {
            if self.index(self.directory.ready_index(place)).swap(end, Ordering::Release) == end {
                return;
            }
            match self.bells.way {
                Way::Assisted => self.word(place).store(end, Ordering::Release),
                _ => self.ring(place, end),
            }
        }
    }

    /// Tells the card of the WQEs before `end`.
    ///
    /// # Safety
    /// The queue's record must be in host memory, and one thread at a time may ring for it.
    pub(super) unsafe fn ring(&self, place: usize, end: u64) {
        let Description { number, record, way, .. } = self.queues[place];
        // SAFETY: passed on to the caller.
        unsafe {
            self.bells.of(place).register.ring(
                number,
                end,
                (way != Way::Recordless).then_some(record),
            )
        }
    }
}

impl std::fmt::Debug for Set {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.shape.fmt(formatter)
    }
}
