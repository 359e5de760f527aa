//! A reliable connection that only sends, with a completion queue of its own.

use std::sync::Arc;

use genever_verbs::GidType;

use crate::command::{Command, Object};
use crate::layout::*;
use crate::{Card, Error, Path, Register, Result, Spot};

/// Rings start on a page of the card.
pub const RING_ALIGNMENT: usize = 4096;
/// The room for a doorbell record, which has a cache line to itself.
pub const RECORD_BYTES: usize = 64;
/// Where in a queue pair's record the send queue's word lies.
pub const SEND_RECORD: usize = 4;

/// One work request moves up to 1 GiB.
const LOG_MAX_MESSAGE: u32 = 30;
/// Within a message, every 256th packet asks for an acknowledgement, as in NCCL 2.32.
const LOG_PACKETS_PER_ACK: u32 = 8;
/// Neither matters without receives, but both are set as everyone sets them.
const RECEIVER_NOT_READY_DELAY: u32 = 12;
const RETRY_FOREVER: u32 = 7;

/// Where a queue pair lives. Both rings have `depth` slots of 64 bytes.
#[derive(Clone)]
pub struct Rings {
    /// A power of two.
    pub depth: usize,
    /// The send ring.
    pub requests: Spot,
    /// Its record, which must be zero.
    pub record: Spot,
    /// The completion ring, whose slots must be marked as empty.
    pub completions: Spot,
    /// Its record, which nobody needs to keep: the card writes on regardless.
    pub completion_record: Spot,
    /// Where the queue is rung.
    pub register: Arc<Register>,
    /// Whether it is rung at the register's recordless address.
    pub recordless: bool,
}

/// One end of a connection. Dropping it ends the card's use of its rings.
pub struct QueuePair {
    /// The firmware destroys nothing that is still referred to, so the order of these matters.
    pair: Object,
    _completions: Object,
    _rings: Rings,
    number: u32,
    completion_number: u32,
}

impl QueuePair {
    /// Creates a queue pair in the state RESET.
    pub fn new(card: &Arc<Card>, rings: Rings) -> Result<Self> {
        let (depth, most) = (rings.depth, card.capabilities().max_depth);
        if depth > most {
            return Err(
                card.unsupported(format!("its queues have at most {most} slots, not {depth}"))
            );
        }
        let offset = |spot: &Spot| (spot.offset as u64).to_be_bytes();
        let (completions, answer) = Object::create(
            card,
            Command::new(CREATE_CQ)
                .set(cqc::log_cq_size, depth.ilog2())
                .set(cqc::oi, true)
                .set(cqc::uar_page, rings.register.page())
                .set(cqc::c_eqn_or_apu_element, card.event_queue)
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
            card,
            Command::new(CREATE_QP)
                .set(qpc::pd, card.domain_number)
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
        Ok(Self { pair, _completions: completions, _rings: rings, number, completion_number })
    }

    /// The number by which work requests and the peer name it.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The number by which a WAIT names its completion queue.
    pub fn completion_number(&self) -> u32 {
        self.completion_number
    }

    /// Takes it to the state RTS, facing the queue pair `peer_number`, which may be itself. Queues
    /// with consecutive values of `turn` leave by different ports of a bond. One that stays within
    /// the card has no turn, as in NCCL.
    pub fn connect(&self, path: &Path, peer_number: u32, turn: Option<u32>) -> Result<()> {
        let steps = [
            self.initialize(path, turn),
            self.ready_to_receive(path, peer_number),
            self.ready_to_send(path),
        ];
        steps.iter().try_for_each(|step| self.pair.modify(step)).map_err(|mut error| {
            if let Error::Refused { nic, .. } | Error::Driver { nic, .. } = &mut error {
                *nic = path.route.name.to_string();
            }
            error
        })
    }

    /// Whether it still executes work requests. This asks the firmware, and touches no ring.
    pub fn is_working(&self) -> Result<bool> {
        let answer = self.pair.query(Command::new(QUERY_QP).set(query_qp_in::qpn, self.number))?;
        Ok(answer.get(qpc::state) == STATE_READY_TO_SEND)
    }

    /// What every change of state repeats. All have the queue pair's number where a query has it.
    fn transition(&self, operation: Operation) -> Command {
        let mut command = Command::new(operation);
        command.set(query_qp_in::qpn, self.number).set(qpc::rwe, true);
        command
    }

    fn initialize(&self, Path { route, .. }: &Path, turn: Option<u32>) -> Command {
        let mut command = self.transition(RST2INIT_QP);
        command
            .set(qpc::rre, true)
            .set(qpc::pm_state, PATH_MIGRATED)
            .set(ads::vhca_port_num, route.path.port)
            .set(ads::pkey_index, route.pkey_index);
        let ports = self.pair.card.capabilities().bond_ports;
        if let Some(turn) = turn.filter(|_| ports > 1) {
            command.set(qpc::lag_tx_port_affinity, 1 + turn % ports);
        }
        command
    }

    fn ready_to_receive(&self, Path { route, mac }: &Path, peer_number: u32) -> Command {
        let (path, mut command) = (&route.path, self.transition(INIT2RTR_QP));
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
        // NCCL leaves this 0, on the only port that it uses.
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
            Some(mac) => {
                command.set_bytes(ads::rmac_47_32, &mac[..2]).set_bytes(ads::rmac_31_0, &mac[2..])
            }
            None => command
                .set(ads::rlid, path.peer_lid)
                .set(ads::sl, path.service_level)
                .set(ads::grh, path.global.is_some()),
        };
        command
    }

    /// Switches choose among their paths by the source port, so each connection has its own.
    fn source_port(&self, peer_number: u32) -> u32 {
        let ports = &self.pair.card.capabilities().source_ports;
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
