//! Routes between two ports: checking that one exists, and connecting queue pairs over it.

use std::sync::Arc;

use genever_verbs::{self as verbs, GidType, GlobalRoute, LinkLayer, QueuePair};
use genever_verbs::{AddressHandle, Gid, Mtu, ReceivePath, SendPolicy};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::address::EndInfo;
use crate::gid::{Family, floating_lid, subnet};
use crate::port::Port;
use crate::{Error, Nic, Result, Settings, TrafficClass};

/// Linux gives up on resolving a MAC address after a second, which a busy start can exceed.
const RESOLUTION_ATTEMPTS: usize = 3;

/// A port's address: its GID, its LID and whatever else a peer needs to connect to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[doc(alias = "Site")]
pub struct PortAddress {
    pub(crate) label: String,
    pub(crate) link_layer: LinkLayer,
    pub(crate) gid: Gid,
    pub(crate) gid_type: GidType,
    pub(crate) lid: u16,
    pub(crate) mtu: Mtu,
    pub(crate) needs_global_route: bool,
    pub(crate) read_depth: u8,
}

/// A snapshot of a local port, from which a [`Route`] starts.
#[derive(Clone, Debug)]
pub struct Origin {
    /// The port's address, to send to peers.
    pub site: PortAddress,
    pub(crate) gid_index: u8,
}

impl Nic {
    /// Reads the port's present addresses.
    pub fn origin(&self) -> Result<Origin> {
        let Port { attributes, gid } = self.current_port()?;
        let site = PortAddress {
            label: self.label.to_string(),
            link_layer: attributes.link_layer,
            gid: gid.gid,
            gid_type: gid.kind,
            lid: attributes.lid,
            mtu: attributes.mtu,
            needs_global_route: attributes.requires_global_route,
            read_depth: self.device.attributes.read_depth,
        };
        Ok(Origin { site, gid_index: gid.index })
    }
}

/// The attributes that connect a queue pair to a peer. Queue pair and sequence numbers are left 0.
#[derive(Clone, Debug)]
pub struct Route {
    /// The names of both ends, for messages.
    pub name: Arc<str>,
    /// The attributes of the transition to RTR.
    pub path: ReceivePath,
    /// The attributes of the transition to RTS.
    pub policy: SendPolicy,
    /// The index of the partition key.
    pub pkey_index: u16,
    /// What both ports are plugged into.
    pub link_layer: LinkLayer,
    /// The packet format of both ports.
    pub gid_type: GidType,
}

impl Route {
    /// Returns the route from `origin`, which is a snapshot of `nic`, to `peer`. Fails if the two
    /// ports are incompatible.
    pub fn new(
        nic: &Nic,
        origin: &Origin,
        peer: &PortAddress,
        class: TrafficClass,
    ) -> Result<Self> {
        let Origin { site: local, gid_index } = origin;
        if let Some(problem) = mismatch(local, peer) {
            return Err(Error::Incompatible { nic: nic.label.clone(), problem });
        }
        let (ours, theirs) = (local.gid.to_canonical(), peer.gid.to_canonical());
        let name =
            format!("{nic} (GID {ours}, index {gid_index}) to {} (GID {theirs})", peer.label);
        let ethernet = local.link_layer == LinkLayer::Ethernet;
        let routed = !ethernet && subnet(local.gid) != subnet(peer.gid);
        let global = ethernet || routed || local.needs_global_route || peer.needs_global_route;
        let read_depth = local.read_depth.min(peer.read_depth);
        let path = ReceivePath {
            port: nic.properties().port,
            peer_number: 0,
            peer_sequence: 0,
            peer_lid: floating_lid(peer.gid).filter(|_| routed).unwrap_or(peer.lid),
            global: global.then_some(GlobalRoute {
                destination: peer.gid,
                source_index: *gid_index,
                traffic_class: if ethernet { class.class } else { 0 },
            }),
            service_level: class.service_level,
            mtu: local.mtu.min(peer.mtu),
            read_depth,
        };
        let Settings { timeout, retries, pkey_index, .. } = nic.settings;
        Ok(Self {
            name: name.into(),
            path,
            policy: SendPolicy { sequence: 0, timeout, retries, read_depth },
            pkey_index,
            link_layer: local.link_layer,
            gid_type: local.gid_type,
        })
    }

    /// Has Linux resolve the path.
    pub fn resolve(&self, nic: &Nic) -> Result<AddressHandle> {
        retry_on_timeout(|| AddressHandle::new(&nic.domain, &self.path))
            .map_err(self.failed("finding the peer", self.remedy()))
    }

    /// Takes a new queue pair of `local` to RTS, facing the queue pair `peer_number` of `peer`.
    pub(crate) fn connect(
        &self,
        queue_pair: &mut QueuePair,
        local: &EndInfo,
        (peer, peer_number): (&EndInfo, u32),
    ) -> Result<()> {
        queue_pair
            .initialize(self.path.port, self.pkey_index, local.atomics)
            .map_err(self.failed("RESET to INIT", "another NCCL_IB_PKEY, which is an index"))?;
        let path = ReceivePath { peer_number, peer_sequence: peer.sequence, ..self.path };
        retry_on_timeout(|| queue_pair.ready_to_receive(&path))
            .map_err(self.failed("INIT to RTR", self.remedy()))?;
        queue_pair
            .ready_to_send(&SendPolicy { sequence: local.sequence, ..self.policy })
            .map_err(self.failed("RTR to RTS", "another NCCL_IB_TIMEOUT or NCCL_IB_RETRY_CNT"))
    }

    fn failed(&self, step: &'static str, remedy: &'static str) -> impl Fn(verbs::Error) -> Error {
        move |cause| Error::Transition { path: self.name.clone(), step, cause, remedy }
    }

    /// What to try if the peer cannot be addressed.
    fn remedy(&self) -> &'static str {
        match self.link_layer {
            LinkLayer::Ethernet => {
                "pinging one GID from the other, then NCCL_IB_GID_INDEX, NCCL_IB_ADDR_RANGE or \
                 NCCL_IB_HCA"
            }
            LinkLayer::Infiniband => "another NCCL_IB_SL or NCCL_IB_HCA",
        }
    }
}

fn retry_on_timeout<T>(mut step: impl FnMut() -> verbs::Result<T>) -> verbs::Result<T> {
    for _ in 1..RESOLUTION_ATTEMPTS {
        match step() {
            Err(error) if error.errno() == Some(Errno::TIMEDOUT.raw_os_error()) => {}
            outcome => return outcome,
        }
    }
    step()
}

fn mismatch(local: &PortAddress, peer: &PortAddress) -> Option<String> {
    let version =
        |end: &PortAddress| if end.gid_type == GidType::RoceV2 { "RoCE v2" } else { "RoCE v1" };
    let (ours, theirs, remedy) = if local.link_layer != peer.link_layer {
        let remedy = "choose ports of one kind with NCCL_IB_HCA";
        (local.link_layer.to_string(), peer.link_layer.to_string(), remedy)
    } else if local.gid_type != peer.gid_type {
        (version(local).into(), version(peer).into(), "unset or correct NCCL_IB_GID_INDEX")
    } else if Family::of(local.gid.into()) != Family::of(peer.gid.into()) {
        let address = |end: &PortAddress| end.gid.to_canonical().to_string();
        (address(local), address(peer), "choose IPv4 or IPv6 with NCCL_IB_ADDR_FAMILY")
    } else {
        return None;
    };
    Some(format!("it uses {ours}, but the peer's {} uses {theirs} ({remedy})", peer.label))
}
