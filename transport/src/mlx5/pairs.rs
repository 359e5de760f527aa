//! The queue pairs of one set, with their rings and the structures that describe them to kernels.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use genever_gin_abi::mlx5::{CQE_EMPTY, SLOT_BYTES};
use genever_mlx5::{ARMED_RECORD, QueuePair, RECORD_BYTES, RING_ALIGNMENT, Rings, SEND_RECORD};
use genever_rdma::Nic;
use parking_lot::Mutex;

use super::Mlx5Backend;
use super::progress::PairState;
use super::uar::UarPool;
use super::umem::RingMemory;
use crate::bootstrap::AbortHandle;
use crate::error::{Fault, Result};
use crate::memory::{Buffer, Plan, Space};
use crate::queue::{
    ContextArray, DoorbellMode, Layout, QueueInfo, QueueShape, StrayQueue, ValueTables,
};

pub(super) struct QueuePairs {
    /// Dropped first, so that the card has stopped before anything else goes.
    pub(super) pairs: Vec<QueuePair>,
    pub queues: Vec<QueueInfo>,
    pub(super) rings: RingMemory,
    /// If the queues are assisted: their records, which the CPU writes, and the kernels' doorbells.
    _assistance: Option<(RingMemory, Buffer)>,
    strays: Option<StrayQueue>,
    pub(super) uars: Arc<UarPool>,
    pub(super) structures: Buffer,
    pub(super) array: ContextArray,
    pub(super) shape: QueueShape,
    pub(super) rank: usize,
    /// Each queue's state when it was last read.
    pub(super) known: Mutex<Vec<PairState>>,
    /// The first bad WQE. A failure of the network is the whole group's.
    pub fault: Arc<Fault>,
    pub(super) abort: AbortHandle,
    pub(super) nic: Arc<Nic>,
}

impl QueuePairs {
    /// Creates queue pairs that are not yet connected.
    pub(super) fn new(
        backend: &Mlx5Backend,
        uars: &Arc<UarPool>,
        layout: Layout,
        shape: &QueueShape,
        tables: &ValueTables,
    ) -> Result<Arc<Self>> {
        let (depth, count, UarPool { mode, space, .. }) = (shape.depth, shape.queues(), &**uars);
        let stride = (depth * SLOT_BYTES).next_multiple_of(RING_ALIGNMENT);
        let (requests, completion_records) = (count * stride, 2 * count * stride);
        let records = completion_records + count * RECORD_BYTES;
        let rings = RingMemory::new(
            &backend.hca,
            space,
            backend.rings_on_gpu,
            records + count * RECORD_BYTES,
        )?;
        let mut empty = vec![0; requests];
        empty
            .iter_mut()
            .skip(SLOT_BYTES - 1)
            .step_by(SLOT_BYTES)
            .for_each(|byte| *byte = CQE_EMPTY);
        rings.write(0, &empty)?;
        let mut armed = [0; RECORD_BYTES];
        armed[..ARMED_RECORD.len()].copy_from_slice(&ARMED_RECORD);
        rings.write(completion_records, &armed.repeat(count))?;
        let assist = || -> Result<_> {
            let records =
                RingMemory::new(&backend.hca, &Space::host(), false, count * RECORD_BYTES)?;
            Ok((records, space.allocate_pinned(count * size_of::<u64>())?))
        };
        let assistance = (*mode == DoorbellMode::Assisted).then(assist).transpose()?;
        let (record_pages, records) =
            assistance.as_ref().map_or((&rings, records), |(pages, _)| (pages, 0));

        let mut plan = Plan::default();
        let array = ContextArray::plan(&mut plan, layout, shape);
        let (structures, mut image) = (space.allocate_private(plan.0)?, vec![0; plan.0]);
        let (mut pairs, mut queues) = (Vec::with_capacity(count), Vec::with_capacity(count));
        for position in 0..count {
            let (uar, record) = (uars.of(position), records + position * RECORD_BYTES);
            let pair = QueuePair::new(
                &backend.hca,
                Rings {
                    depth,
                    requests: rings.umem_offset(requests + position * stride),
                    record: record_pages.umem_offset(record),
                    completions: rings.umem_offset(position * stride),
                    completion_record: rings
                        .umem_offset(completion_records + position * RECORD_BYTES),
                    register: uar.register.clone(),
                    recordless: *mode == DoorbellMode::Recordless,
                },
            )?;
            let word =
                |(_, words): &(_, Buffer)| words.address() + (position * size_of::<u64>()) as u64;
            queues.push(QueueInfo {
                number: pair.number(),
                completion_number: pair.completion_number(),
                depth: depth as u32,
                requests: rings.address(requests + position * stride),
                completions: rings.address(position * stride),
                record: record_pages.address(record + SEND_RECORD),
                doorbell: assistance.as_ref().map_or(uar.address, word),
                mode: *mode,
                half_bytes: uars.half_bytes as u32,
                register_state: uar.state,
                tally: 0,
            });
            array.describe_queue(&mut image, position, &queues[position]);
            pairs.push(pair);
        }
        let strays = StrayQueue::new(space, backend.member.rank, shape)?;
        if let Some(strays) = &strays {
            array.describe_strays(&mut image, strays);
        }
        array.describe_contexts(&mut image, structures.address(), tables);
        structures.write(0, &image)?;
        Ok(Arc::new(Self {
            pairs,
            queues,
            rings,
            _assistance: assistance,
            strays,
            uars: uars.clone(),
            structures,
            array,
            shape: shape.clone(),
            rank: backend.member.rank,
            known: Mutex::new(vec![PairState::default(); count]),
            fault: Arc::default(),
            abort: backend.abort.clone(),
            nic: backend.port.nic.clone(),
        }))
    }

    /// The address of NCCL's context array.
    pub fn contexts(&self) -> u64 {
        self.structures.address() + self.array.contexts as u64
    }

    /// Fails the set if a kernel has posted to a rank that is not among its peers.
    pub(super) fn watch_strays(&self) {
        if let Some(strays) = &self.strays {
            strays.watch(&self.fault);
        }
    }

    /// Returns a producer or consumer index in the structures.
    ///
    /// # Safety
    /// The set must be in host memory, and the offset must come from its `ContextArray`.
    pub(super) unsafe fn index(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: passed on to the caller.
        unsafe { AtomicU64::from_ptr((self.structures.address() + offset as u64) as *mut u64) }
    }

    /// Returns the word in host memory that kernels ring for an assisted queue.
    ///
    /// # Safety
    /// The set must be assisted.
    pub(super) unsafe fn word(&self, position: usize) -> &AtomicU64 {
        // SAFETY: its doorbells are then words of host memory that it owns.
        unsafe { AtomicU64::from_ptr(self.queues[position].doorbell as *mut u64) }
    }

    /// Does what a kernel does once it has written the WQEs before `end`.
    ///
    /// # Safety
    /// The set must be in host memory, and one thread at a time may publish to a queue.
    pub unsafe fn publish(&self, position: usize, end: u64) {
        // SAFETY: passed on to the caller.
        unsafe {
            if self.index(self.array.ready_index(position)).swap(end, Ordering::Release) == end {
                return;
            }
            match self.uars.mode {
                DoorbellMode::Assisted => self.word(position).store(end, Ordering::Release),
                _ => self.ring(position, end),
            }
        }
    }

    /// Tells the card of the WQEs before `end`.
    ///
    /// # Safety
    /// The queue's record must be in host memory, and one thread at a time may ring for it.
    pub(super) unsafe fn ring(&self, position: usize, end: u64) {
        let QueueInfo { number, record, mode, .. } = self.queues[position];
        // SAFETY: passed on to the caller.
        unsafe {
            self.uars.of(position).register.ring(
                number,
                end,
                (mode != DoorbellMode::Recordless).then_some(record),
            )
        }
    }
}

impl std::fmt::Debug for QueuePairs {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.shape.fmt(formatter)
    }
}
