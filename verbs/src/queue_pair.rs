//! Reliable-connection queue pairs: their transitions, and posting.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use crate::error::{check, created, released};
use crate::sys::*;
use crate::{
    Access, Batch, CompletionQueue, Error, Gid, LocalSpan, MAX_INLINE, Mtu, ProtectionDomain,
    Result,
};

/// Asks a sender that found no posted receive to wait 0.64 ms.
const RECEIVER_NOT_READY_DELAY: u8 = 12;
/// The value of `rnr_retry` that means "without limit".
const RETRY_FOREVER: u8 = 7;

/// One end of a reliable connection (`ibv_qp`).
///
/// Posting is safe: the NIC touches only registered memory, and registering is what is unsafe.
pub struct QueuePair {
    raw: NonNull<ibv_qp>,
    domain: Arc<ProtectionDomain>,
    _completions: [Arc<CompletionQueue>; 2],
}

// SAFETY: a queue pair is not tied to a thread.
unsafe impl Send for QueuePair {}

/// The contents of a global route header.
#[derive(Clone, Copy, Debug)]
pub struct GlobalRoute {
    /// The peer's GID.
    pub destination: Gid,
    /// Our GID's place in the port's table.
    pub source_index: u8,
    /// On RoCE v2, the IP header's DSCP and ECN bits.
    pub traffic_class: u8,
}

/// The path to the peer, and the other attributes of the transition to RTR.
#[derive(Clone, Copy, Debug)]
pub struct ReceivePath {
    /// Our port.
    pub port: u8,
    /// The peer's queue pair.
    pub peer_number: u32,
    /// The peer's first packet sequence number, of 24 bits.
    pub peer_sequence: u32,
    /// The peer's InfiniBand local identifier.
    pub peer_lid: u16,
    /// The global route header (GRH). It is required on Ethernet, between subnets and by some
    /// ports.
    pub global: Option<GlobalRoute>,
    /// The InfiniBand service level.
    pub service_level: u8,
    /// The path MTU, which must be the same at both ends.
    pub mtu: Mtu,
    /// How many reads and atomics the peer may have in flight.
    pub read_depth: u8,
}

impl ReceivePath {
    pub(crate) fn address(&self) -> ibv_ah_attr {
        let mut address = ibv_ah_attr::default();
        address.port_num = self.port;
        address.dlid = self.peer_lid;
        address.sl = self.service_level;
        if let Some(route) = self.global {
            address.is_global = 1;
            address.grh.dgid.raw = route.destination.octets();
            address.grh.sgid_index = route.source_index;
            address.grh.traffic_class = route.traffic_class;
            address.grh.hop_limit = u8::MAX;
        }
        address
    }
}

/// The attributes of the transition to RTS.
#[derive(Clone, Copy, Debug)]
pub struct SendPolicy {
    /// Our first packet sequence number, of 24 bits.
    pub sequence: u32,
    /// An acknowledgement is awaited for 4.096 us times two to this power; 0 means for ever.
    pub timeout: u8,
    /// How often a packet is sent again, up to 7.
    pub retries: u8,
    /// How many reads and atomics we may have in flight.
    pub read_depth: u8,
}

/// Options of enhanced connection establishment (`ibv_ece`), by which two NICs agree on congestion
/// control, adaptive routing and selective repeat. Only the vendor knows what each bit means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ece {
    /// The vendor's identifier, which is never 0.
    pub vendor: u32,
    /// The options.
    pub options: u32,
}

impl Ece {
    /// Returns `None` if `vendor` is 0, which stands for a NIC without ECE.
    pub fn new(vendor: u32, options: u32) -> Option<Self> {
        (vendor != 0).then_some(Self { vendor, options })
    }
}

impl QueuePair {
    /// Creates a queue pair with room for this many sends and receives, of one segment each.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        (sends, send_depth): (&Arc<CompletionQueue>, usize),
        (receives, receive_depth): (&Arc<CompletionQueue>, usize),
    ) -> Result<Self> {
        let mut wanted = ibv_qp_init_attr::default();
        wanted.qp_type = IBV_QPT_RC;
        wanted.send_cq = sends.raw.as_ptr();
        wanted.recv_cq = receives.raw.as_ptr();
        wanted.cap = ibv_qp_cap {
            max_send_wr: send_depth.try_into().unwrap_or(u32::MAX),
            max_recv_wr: receive_depth.try_into().unwrap_or(u32::MAX),
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: MAX_INLINE as u32,
        };
        // SAFETY: the domain and both queues are alive, and the result keeps them so.
        let raw =
            unsafe { (domain.context.library.ibv_create_qp)(domain.raw.as_ptr(), &mut wanted) };
        Ok(Self {
            raw: created("ibv_create_qp", raw)?,
            domain: domain.clone(),
            _completions: [sends.clone(), receives.clone()],
        })
    }

    /// The number by which the peer addresses it.
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive, and its number never changes.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    /// RESET to INIT: binds it to a port and a partition. Receives may be posted from here on.
    pub fn initialize(&mut self, port: u8, pkey_index: u16, atomics: bool) -> Result<()> {
        let mut next = ibv_qp_attr::default();
        next.qp_state = IBV_QPS_INIT;
        next.port_num = port;
        next.pkey_index = pkey_index;
        next.qp_access_flags = Access { atomics, relaxed_ordering: false }.flags();
        self.modify(next, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS)
    }

    /// Returns the ECE options that a new queue pair offers, or those that it took on its way to
    /// RTR. Returns `None` if the library or the NIC has no ECE.
    pub fn ece(&self) -> Option<Ece> {
        let query = self.domain.context.library.ibv_query_ece?;
        let mut raw = ibv_ece::default();
        // SAFETY: the queue pair is alive and `raw` is writable.
        let status = unsafe { query(self.raw.as_ptr(), &mut raw) };
        Ece::new(raw.vendor_id, raw.options).filter(|_| status == 0)
    }

    /// Asks for the peer's ECE options in the next transition, which must be the one to RTR. A NIC
    /// refuses if it has no ECE or is of another vendor, and then connects without options.
    pub fn set_ece(&mut self, ece: Ece) -> Result<()> {
        const CALL: &str = "ibv_set_ece";
        let set = self.domain.context.library.ibv_set_ece.ok_or(Error::Missing(CALL))?;
        let mut raw = ibv_ece { vendor_id: ece.vendor, options: ece.options, comp_mask: 0 };
        // SAFETY: the queue pair is alive and `raw` is a whole `ibv_ece`.
        check(CALL, unsafe { set(self.raw.as_ptr(), &mut raw) })
    }

    /// INIT to RTR. On RoCE Linux resolves the peer's MAC address during this call.
    pub fn ready_to_receive(&mut self, path: &ReceivePath) -> Result<()> {
        let mut next = ibv_qp_attr::default();
        next.qp_state = IBV_QPS_RTR;
        next.path_mtu = path.mtu.0;
        next.dest_qp_num = path.peer_number;
        next.rq_psn = path.peer_sequence;
        next.max_dest_rd_atomic = path.read_depth;
        next.min_rnr_timer = RECEIVER_NOT_READY_DELAY;
        next.ah_attr = path.address();
        let peer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.modify(next, peer | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
    }

    /// RTR to RTS.
    pub fn ready_to_send(&mut self, policy: &SendPolicy) -> Result<()> {
        let mut next = ibv_qp_attr::default();
        next.qp_state = IBV_QPS_RTS;
        next.sq_psn = policy.sequence;
        next.timeout = policy.timeout;
        next.retry_cnt = policy.retries;
        next.rnr_retry = RETRY_FOREVER;
        next.max_rd_atomic = policy.read_depth;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(next, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Any state to ERR: it executes no more packets, and its posted requests complete as flushed.
    pub fn halt(&mut self) -> Result<()> {
        let mut next = ibv_qp_attr::default();
        next.qp_state = IBV_QPS_ERR;
        self.modify(next, 0)
    }

    /// Returns the packet sequence number that it expects next. Some drivers report the first one for ever.
    pub fn receive_sequence(&self) -> Result<u32> {
        const CALL: &str = "ibv_query_qp";
        let query = self.domain.context.library.ibv_query_qp.ok_or(Error::Missing(CALL))?;
        let (mut state, mut created) = (ibv_qp_attr::default(), ibv_qp_init_attr::default());
        // SAFETY: the queue pair is alive, and both structures are whole and writable.
        check(CALL, unsafe { query(self.raw.as_ptr(), &mut state, IBV_QP_RQ_PSN, &mut created) })?;
        Ok(state.rq_psn)
    }

    fn modify(&mut self, mut next: ibv_qp_attr, fields: c_int) -> Result<()> {
        let modify = self.domain.context.library.ibv_modify_qp;
        // SAFETY: the queue pair is alive and `next` is a whole `ibv_qp_attr`.
        check("ibv_modify_qp", unsafe {
            modify(self.raw.as_ptr(), &mut next, IBV_QP_STATE | fields)
        })
    }

    /// Posts and empties a batch. After an error, any leading part of it may have been posted.
    pub fn post(&mut self, batch: &mut Batch) -> Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        let post = self.domain.context.operations().post_send;
        let mut refused = ptr::null_mut();
        // SAFETY: the queue pair is alive, and the list and its inline bytes outlast the call.
        let status =
            batch.drain_into(|head| unsafe { post(self.raw.as_ptr(), head, &mut refused) });
        check("ibv_post_send", status)
    }

    /// Posts one receive. An empty span serves empty sends and writes with an immediate value.
    pub fn post_receive(&mut self, id: u64, into: LocalSpan) -> Result<()> {
        let mut span = ibv_sge::from(into);
        let num_sge = (into.len != 0).into();
        let mut request =
            ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &mut span, num_sge };
        let post = self.domain.context.operations().post_recv;
        let mut refused = ptr::null_mut();
        // SAFETY: the queue pair is alive, and the request outlasts the call.
        check("ibv_post_recv", unsafe { post(self.raw.as_ptr(), &mut request, &mut refused) })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: we own the queue pair, and its parents are dropped after this.
        released("ibv_destroy_qp", unsafe {
            (self.domain.context.library.ibv_destroy_qp)(self.raw.as_ptr())
        });
    }
}
