//! Describing queues and keys to NVSHMEM's kernels.

use std::mem::offset_of;
use std::ops::Range;

use genever_gin_abi::ibgda::{self, CompletionQueue, Indices, Key, QUEUE_TYPE_RC, Queue, State};
use genever_transport::{Buffer, Group, MemoryKind, RawQueue, RawQueues, Result, Space};
use zerocopy::{FromZeros, IntoBytes};

use super::keys::{HeapKeys, LocalKeys};
use super::options::Options;
use super::release::Interface;

/// NVSHMEM 3.5 uses two counters whatever the number of queues.
const MIN_GROUPS: usize = 2;

/// The state that NVSHMEM copies to the GPU, and the memory that it points to.
pub struct DeviceState {
    pub state: Box<State>,
    space: Space,
    ranks: usize,
    _descriptions: Buffer,
    lkeys: HeapKeys,
    rkeys: HeapKeys,
    local_keys: LocalKeys,
}

impl DeviceState {
    pub fn new(
        group: &Group,
        queues: &RawQueues,
        options: &Options,
        interface: Interface,
        log2_chunk: usize,
    ) -> Result<Self> {
        let (space, ranks, per_peer) =
            (group.space().clone(), group.ranks(), options.queues_per_peer);
        let position = |index: usize, peer: usize| match interface {
            Interface::V3 => peer * per_peer + index,
            Interface::V4 => index * ranks + peer,
        };
        // The buffer holds the queues, then their completion queues, then the counters.
        let groups = per_peer.max(MIN_GROUPS);
        let completions = per_peer * ranks * size_of::<Queue>();
        let switches = completions + per_peer * ranks * size_of::<CompletionQueue>();
        let descriptions = space.allocate_private(switches + groups)?;
        let at = |offset: usize| descriptions.address() + offset as u64;
        let mut image = vec![0; switches];
        for index in 0..per_peer {
            for peer in 0..ranks {
                let send = position(index, peer) * size_of::<Queue>();
                let completion = completions + position(index, peer) * size_of::<CompletionQueue>();
                let (qp, cq) =
                    describe(queues.queue(index, peer)?, options, at(send), at(completion));
                image[send..][..size_of_val(&qp)].copy_from_slice(qp.as_bytes());
                image[completion..][..size_of_val(&cq)].copy_from_slice(cq.as_bytes());
            }
        }
        descriptions.write(0, &image)?;

        let state = Box::new(State {
            // Kernels reach their own rank through `dcis`. The queue's own type decides the layout of its WQEs.
            dcis: at(position(0, group.rank()) * size_of::<Queue>()),
            num_shared_dcis: 1,
            ndcts_per_pe: 1,
            num_dct_groups: 1,
            rcs: at(0),
            cqs: at(completions),
            num_rc_per_pe: per_peer as u32,
            num_default_rc_per_pe: if interface == Interface::V3 { 0 } else { per_peer as u32 },
            rc_map_type: options.map_type,
            qp_group_switches: at(switches),
            num_qp_groups: groups as u32,
            num_requests_in_batch: options.batch as u32,
            log2_cumem_granularity: log2_chunk as u64,
            num_devices_initialized: 1,
            nic_buf_on_gpumem: (space.kind() == MemoryKind::Gpu).into(),
            support_half_av_seg: 1,
            may_skip_cst: 1,
            ..State::new_zeroed()
        });
        let (lkeys, rkeys, local_keys) = Default::default();
        Ok(Self { state, space, ranks, _descriptions: descriptions, lkeys, rkeys, local_keys })
    }

    /// Gives kernels the key of the heap's bytes at `offsets`, which is the same toward every rank.
    pub fn add_heap(&mut self, key: u32, heap_base: u64, offsets: Range<u64>) -> Result<()> {
        let (state, ranks) = (&mut *self.state, self.ranks);
        let chunk = 1 << state.log2_cumem_granularity;
        let (first, end) = ((offsets.start / chunk) as usize, offsets.end.div_ceil(chunk) as usize);
        let until = |next_addr| Key { key: key.into(), padding: 0, next_addr };
        let lkeys = (&mut state.constant_lkeys, &mut state.lkeys);
        self.lkeys.set(&self.space, first..end, until(heap_base + offsets.end), lkeys)?;
        let rkeys = (&mut state.constant_rkeys, &mut state.rkeys);
        self.rkeys.set(&self.space, first * ranks..end * ranks, until(offsets.end), rkeys)
    }

    /// Gives kernels the key of a buffer outside the heap.
    pub fn add_local(&mut self, key: u32, bytes: Range<u64>, kind: MemoryKind) -> Result<()> {
        self.local_keys.add(&self.space, key, bytes, kind)?;
        self.state.local_only_mhandle_head = self.local_keys.head();
        Ok(())
    }

    /// A key of the heap stays in its table, where it names nothing once its window is gone.
    pub fn remove(&mut self, key: u32) -> Result<()> {
        self.local_keys.remove(key)
    }
}

/// Describes a queue whose two structures will lie at `qp` and `cq`.
fn describe(queue: RawQueue, options: &Options, qp: u64, cq: u64) -> (Queue, CompletionQueue) {
    let index = |offset: usize| qp + (offset_of!(Queue, mvars) + offset) as u64;
    let prod_idx = index(offset_of!(Indices, prod_idx));
    let send = Queue {
        version: ibgda::version::<Queue>(),
        qp_type: QUEUE_TYPE_RC,
        qpn: queue.number,
        nslots: options.fetch_slots as u32,
        buf: queue.results,
        lkey: queue.result_key.into(),
        rkey: queue.result_key.into(),
        nwqes: queue.depth as u16,
        wqe: queue.requests,
        dbrec: queue.record,
        bf: queue.doorbell,
        cq,
        prod_idx,
        mvars: Indices { version: ibgda::version::<Indices>(), ..Indices::new_zeroed() },
        ..Queue::new_zeroed()
    };
    let completions = CompletionQueue {
        version: ibgda::version::<CompletionQueue>(),
        qp_type: QUEUE_TYPE_RC,
        cqe: queue.completion,
        prod_idx,
        cons_idx: index(offset_of!(Indices, cons_idx)),
        resv_head: index(offset_of!(Indices, resv_head)),
        ready_head: index(offset_of!(Indices, ready_head)),
        cqn: queue.number,
        ncqes: queue.depth,
        qpn: queue.number,
        ..CompletionQueue::new_zeroed()
    };
    (send, completions)
}
