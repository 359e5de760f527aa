//! The path between two ends: whether there is one, and taking queue pairs onto it.

use std::sync::Arc;

use genever_verbs::{self as verbs, GidType, GlobalRoute, LinkLayer, QueuePair};
use genever_verbs::{ReceivePath, SendPolicy};
use rustix::io::Errno;

use crate::address::End;
use crate::gid::{Family, floating_lid, subnet};
use crate::{Error, Nic, Result};

/// The kernel gives up on resolving a MAC address after a second, which a busy start can exceed.
const RESOLUTION_ATTEMPTS: usize = 3;

pub(crate) struct Route<'a> {
    nic: &'a Nic,
    local: &'a End,
    peer: &'a End,
    gid_index: u8,
    /// Both ends, for messages.
    pub name: Arc<str>,
}

impl<'a> Route<'a> {
    pub fn new(nic: &'a Nic, gid_index: u8, local: &'a End, peer: &'a End) -> Result<Self> {
        if let Some(problem) = mismatch(local, peer) {
            return Err(Error::Incompatible { nic: nic.label.clone(), problem });
        }
        let (ours, theirs) = (local.gid.to_canonical(), peer.gid.to_canonical());
        let name =
            format!("{nic} (GID {ours}, index {gid_index}) to {} (GID {theirs})", peer.label);
        Ok(Self { nic, local, peer, gid_index, name: name.into() })
    }

    /// Takes a new queue pair to RTS, facing the peer's queue pair `peer_number`.
    pub fn connect(&self, queue_pair: &mut QueuePair, peer_number: u32) -> Result<()> {
        let Self { nic, local, .. } = self;
        let failed = |step, remedy| {
            move |cause| Error::Transition { path: self.name.clone(), step, cause, remedy }
        };
        queue_pair
            .initialize(nic.properties().port, nic.settings.pkey_index, local.atomics)
            .map_err(failed("RESET to INIT", "another NCCL_IB_PKEY, which is an index"))?;

        let path = self.receive_path(peer_number);
        let remedy = match local.link_layer {
            LinkLayer::Ethernet => {
                "pinging one GID from the other, then NCCL_IB_GID_INDEX, NCCL_IB_ADDR_RANGE or \
                 NCCL_IB_HCA"
            }
            LinkLayer::Infiniband => "another NCCL_IB_SL or NCCL_IB_HCA",
        };
        retry_on_timeout(|| queue_pair.ready_to_receive(&path))
            .map_err(failed("INIT to RTR", remedy))?;

        let policy = SendPolicy {
            sequence: local.sequence,
            timeout: nic.settings.timeout,
            retries: nic.settings.retries,
            read_depth: path.read_depth,
        };
        queue_pair
            .ready_to_send(&policy)
            .map_err(failed("RTR to RTS", "another NCCL_IB_TIMEOUT or NCCL_IB_RETRY_CNT"))
    }

    fn receive_path(&self, peer_number: u32) -> ReceivePath {
        let Self { local, peer, .. } = self;
        let ethernet = local.link_layer == LinkLayer::Ethernet;
        let routed = !ethernet && subnet(local.gid) != subnet(peer.gid);
        let global = ethernet || routed || local.needs_global_route || peer.needs_global_route;
        ReceivePath {
            port: self.nic.properties().port,
            peer_number,
            peer_sequence: peer.sequence,
            peer_lid: floating_lid(peer.gid).filter(|_| routed).unwrap_or(peer.lid),
            global: global.then_some(GlobalRoute {
                destination: peer.gid,
                source_index: self.gid_index,
                traffic_class: if ethernet { local.traffic_class.class } else { 0 },
            }),
            service_level: local.traffic_class.service_level,
            mtu: local.mtu.min(peer.mtu),
            read_depth: local.read_depth.min(peer.read_depth),
        }
    }
}

fn retry_on_timeout(mut step: impl FnMut() -> verbs::Result<()>) -> verbs::Result<()> {
    for _ in 1..RESOLUTION_ATTEMPTS {
        match step() {
            Err(error) if error.errno() == Some(Errno::TIMEDOUT.raw_os_error()) => {}
            outcome => return outcome,
        }
    }
    step()
}

fn mismatch(local: &End, peer: &End) -> Option<String> {
    let version = |end: &End| if end.gid_type == GidType::RoceV2 { "RoCE v2" } else { "RoCE v1" };
    let (ours, theirs, remedy) = if local.link_layer != peer.link_layer {
        let remedy = "choose ports of one kind with NCCL_IB_HCA";
        (local.link_layer.to_string(), peer.link_layer.to_string(), remedy)
    } else if local.gid_type != peer.gid_type {
        (version(local).into(), version(peer).into(), "unset or correct NCCL_IB_GID_INDEX")
    } else if Family::of(local.gid.into()) != Family::of(peer.gid.into()) {
        let address = |end: &End| end.gid.to_canonical().to_string();
        (address(local), address(peer), "choose IPv4 or IPv6 with NCCL_IB_ADDR_FAMILY")
    } else if local.queue_pairs.len() != peer.queue_pairs.len() {
        let count = |end: &End| format!("{} queue pairs", end.queue_pairs.len());
        (count(local), count(peer), "the address answers another handshake")
    } else {
        return None;
    };
    Some(format!("it uses {ours}, but the peer's {} uses {theirs} ({remedy})", peer.label))
}
