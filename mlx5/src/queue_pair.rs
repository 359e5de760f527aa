//! A reliable connection that only sends, with a completion queue of its own.

use std::sync::Arc;

use genever_verbs::GidType;

use crate::command::{Command, Object};
use crate::layout::*;
use crate::{Error, Hca, Path, Result, Uar, UmemOffset};

/// The alignment of a ring, which is the HCA's page size.
pub const RING_ALIGNMENT: usize = 4096;
/// The room for a doorbell record, which has a cache line to itself.
pub const RECORD_BYTES: usize = 64;
/// The offset of the send queue's counter in a queue pair's doorbell record (`MLX5_SND_DBR`).
pub const SEND_RECORD: usize = 4;

/// One work request moves up to 1 GiB.
const LOG_MAX_MESSAGE: u32 = 30;
/// Within a message, every 256th packet asks for an acknowledgement, as in NCCL 2.32.
const LOG_PACKETS_PER_ACK: u32 = 8;
/// The RNR timer and retry count. Neither matters without receives, but both get their customary
/// values.
const RECEIVER_NOT_READY_DELAY: u32 = 12;
const RETRY_FOREVER: u32 = 7;

/// The memory and the UAR of a queue pair. Both rings have `depth` slots of 64 bytes.
#[derive(Clone)]
pub struct Rings {
    /// The number of slots in each ring, which must be a power of two.
    pub depth: usize,
    /// The send ring.
    pub requests: UmemOffset,
    /// The send ring's doorbell record, which must be zeroed.
    pub record: UmemOffset,
    /// The completion ring, whose slots must be marked as empty.
    pub completions: UmemOffset,
    /// The completion ring's doorbell record. It need not be updated, because the HCA ignores
    /// overruns.
    pub completion_record: UmemOffset,
    /// The UAR whose doorbell register is rung for this queue.
    pub register: Arc<Uar>,
    /// Whether the queue does without its doorbell record, and is rung at
    /// [`Uar::recordless_address`].
    pub recordless: bool,
}

/// One end of a connection. Dropping it ends the HCA's use of its rings.
pub struct QueuePair {
    /// The firmware refuses to destroy an object that is still referred to, so these three fields
    /// must be dropped in this order.
    pub(crate) pair: Object,
    pub(crate) completions: Object,
    pub(crate) rings: Rings,
    number: u32,
    completion_number: u32,
    ece: u32,
}

impl QueuePair {
    /// Creates a queue pair in the state RESET.
    pub fn new(hca: &Arc<Hca>, rings: Rings) -> Result<Self> {
        let depth = rings.depth;
        let most = hca.capabilities().max_depth;
        if depth > most {
            return Err(
                hca.unsupported(format!("its queues have at most {most} slots, not {depth}"))
            );
        }
        let offset = |location: &UmemOffset| (location.offset as u64).to_be_bytes();
        let (completions, answer) = Object::create(
            hca,
            Command::new(CREATE_CQ)
                .set(cqc::log_cq_size, depth.ilog2())
                .set(cqc::oi, true)
                .set(cqc::uar_page, rings.register.page())
                .set(cqc::c_eqn_or_apu_element, hca.event_queue)
                .set(create_cq_in::cq_umem_valid, true)
                .set(create_cq_in::cq_umem_id, rings.completions.memory.id())
                .set_bytes(create_cq_in::cq_umem_offset, &offset(&rings.completions))
                .set(cqc::dbr_umem_valid, true)
                .set(cqc::dbr_umem_id, rings.completion_record.memory.id())
                .set_bytes(cqc::dbr_addr, &offset(&rings.completion_record)),
        )?;
        let completion_number = answer.get(create_cq_out::cqn);
        // The service type of a reliable connection is 0.
        let (pair, answer) = Object::create(
            hca,
            Command::new(CREATE_QP)
                .set(create_qp_in::ece, if hca.capabilities().ece { ECE_VERSION_1 } else { 0 })
                .set(qpc::pd, hca.domain_number)
                .set(qpc::uar_page, rings.register.page())
                .set(qpc::cqn_snd, completion_number)
                .set(qpc::log_sq_size, depth.ilog2())
                .set(qpc::rq_type, NO_RECEIVE_QUEUE)
                .set(qpc::send_dbr_mode, rings.recordless)
                .set(create_qp_in::wq_umem_valid, true)
                .set(create_qp_in::wq_umem_id, rings.requests.memory.id())
                .set_bytes(create_qp_in::wq_umem_offset, &offset(&rings.requests))
                .set(qpc::dbr_umem_valid, true)
                .set(qpc::dbr_umem_id, rings.record.memory.id())
                .set_bytes(qpc::dbr_addr, &offset(&rings.record)),
        )?;
        let number = answer.get(create_qp_out::qpn);
        let ece = if hca.capabilities().ece { answer.get(create_qp_out::ece) } else { 0 };
        Ok(Self { pair, completions, rings, number, completion_number, ece })
    }

    /// The queue pair's number (QPN), by which work requests and the peer name it.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The completion queue's number (CQN), by which a WAIT request names it.
    pub fn completion_number(&self) -> u32 {
        self.completion_number
    }

    /// The ECE options that the queue pair offers, or 0 without ECE.
    pub fn ece(&self) -> u32 {
        self.ece
    }

    /// Takes the queue pair to the state RTS, connected to the queue pair `peer_number`, which may
    /// be itself. Queue pairs with consecutive values of `bond_index` send through different ports
    /// of a bond. Pass `None` for a loopback queue pair, as NCCL does.
    pub fn connect(&self, path: &Path, peer_number: u32, bond_index: Option<u32>) -> Result<()> {
        self.connect_with_ece(path, peer_number, bond_index, 0).map(drop)
    }

    /// As [`connect`](Self::connect), asking for the ECE options `ece`. Returns those that the HCA has taken.
    /// One end asks for what its peer offers, and the peer then asks for what that end has taken.
    pub fn connect_with_ece(
        &self,
        path: &Path,
        peer_number: u32,
        bond_index: Option<u32>,
        ece: u32,
    ) -> Result<u32> {
        let steps = || {
            self.pair.modify(&self.initialize(path, bond_index))?;
            let mut ready = self.ready_to_receive(path, peer_number);
            let answer = self.pair.modify(ready.set(init2rtr_qp_in::ece, ece))?;
            self.pair.modify(&self.ready_to_send(path))?;
            Ok(answer.get(init2rtr_qp_out::ece))
        };
        steps().map_err(|mut error| {
            if let Error::Refused { nic, .. } | Error::Driver { nic, .. } = &mut error {
                *nic = path.route.name.to_string();
            }
            error
        })
    }

    /// Returns true if the queue pair is still in the state RTS. This asks the firmware, and
    /// touches no ring.
    pub fn is_working(&self) -> Result<bool> {
        let answer = self.pair.query(Command::new(QUERY_QP).set(query_qp_in::qpn, self.number))?;
        Ok(answer.get(qpc::state) == STATE_READY_TO_SEND)
    }

    /// Starts a command with the fields that every state transition sets. In all of them, the queue
    /// pair's number is at the same offset as in `QUERY_QP`.
    fn transition(&self, operation: Operation) -> Command {
        let mut command = Command::new(operation);
        command.set(query_qp_in::qpn, self.number).set(qpc::rwe, true);
        command
    }

    fn initialize(&self, Path { route, .. }: &Path, bond_index: Option<u32>) -> Command {
        let mut command = self.transition(RST2INIT_QP);
        command
            .set(qpc::rre, true)
            .set(qpc::pm_state, PATH_MIGRATED)
            .set(ads::vhca_port_num, route.path.port)
            .set(ads::pkey_index, route.pkey_index);
        let ports = self.pair.hca.capabilities().bond_ports;
        if let Some(bond_index) = bond_index.filter(|_| ports > 1) {
            command.set(qpc::lag_tx_port_affinity, 1 + bond_index % ports);
        }
        command
    }

    fn ready_to_receive(&self, Path { route, mac }: &Path, peer_number: u32) -> Command {
        let path = &route.path;
        let mut command = self.transition(INIT2RTR_QP);
        command
            .set(init2rtr_qp_in::opt_param_mask, CHANGES_ATOMIC_ACCESS)
            .set(qpc::rae, true)
            .set(qpc::atomic_mode, STANDARD_ATOMICS)
            .set(qpc::remote_qpn, peer_number)
            .set(qpc::mtu, path.mtu.bytes().ilog2() - 7)
            .set(qpc::log_msg_max, LOG_MAX_MESSAGE)
            .set(qpc::min_rnr_nak, RECEIVER_NOT_READY_DELAY)
            .set(qpc::log_rra_max, path.read_depth.ilog2())
            .set(ads::pkey_index, route.pkey_index);
        // NCCL uses only port 1 and leaves this field 0, so it is set only for other ports.
        if path.port != 1 {
            command.set(ads::vhca_port_num, path.port);
        }
        if let Some(global) = path.global {
            command
                .set_bytes(ads::rgid_rip, &global.destination.octets())
                .set(ads::src_addr_index, global.source_index)
                .set(ads::hop_limit, u8::MAX);
            if route.gid_type == GidType::RoceV2 {
                command
                    .set(ads::dscp, global.traffic_class >> 2)
                    .set(ads::udp_sport, self.source_port(peer_number));
            }
        }
        match mac {
            // On Ethernet the service level chooses among the 8 priorities, as Linux has it for verbs.
            Some(mac) => command
                .set_bytes(ads::rmac_47_32, &mac[..2])
                .set_bytes(ads::rmac_31_0, &mac[2..])
                .set(ads::eth_prio, path.service_level & 7),
            None => command
                .set(ads::rlid, path.peer_lid)
                .set(ads::sl, path.service_level)
                .set(ads::grh, path.global.is_some()),
        };
        command
    }

    /// Switches choose among their paths by the source port, so each connection has its own.
    fn source_port(&self, peer_number: u32) -> u32 {
        let ports = &self.pair.hca.capabilities().source_ports;
        let mixed = (self.number ^ peer_number.rotate_left(12)).wrapping_mul(0x9e37_79b1) >> 8;
        u32::from(*ports.start()) + mixed % ports.len() as u32
    }

    fn ready_to_send(&self, Path { route, .. }: &Path) -> Command {
        let mut command = self.transition(RTR2RTS_QP);
        command
            .set(ads::ack_timeout, route.policy.timeout)
            .set(qpc::log_ack_req_freq, LOG_PACKETS_PER_ACK)
            .set(qpc::retry_count, route.policy.retries)
            .set(qpc::rnr_retry, RETRY_FOREVER)
            .set(qpc::log_sra_max, route.policy.read_depth.ilog2());
        command
    }
}
