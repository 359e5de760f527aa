//! Routes between two ports: checking that one exists, and resolving it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_verbs::{self as verbs, GidType, GlobalRoute, LinkLayer};
use genever_verbs::{AddressHandle, Gid, Mtu, ReceivePath, SendPolicy};
use serde::{Deserialize, Serialize};

use crate::gid::{Family, floating_lid, subnet};
use crate::port::Port;
use crate::retry::Retries;
use crate::{Error, Nic, Result, Settings, TrafficClass};

/// How often a caller that waits for a retry is asked whether to stop.
const STOP_CHECK: Duration = Duration::from_millis(20);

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
    /// ports are incompatible. A traffic class that sysfs forces on the port overrides `class`.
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
                traffic_class: if ethernet { nic.forced_class.unwrap_or(class.class) } else { 0 },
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

    /// Has Linux resolve the path, with the retries that `NCCL_IB_MQP_RETRY_*` allow.
    pub fn resolve(&self, nic: &Nic) -> Result<AddressHandle> {
        self.resolve_before(nic, None, &|| false)
    }

    /// As [`resolve`](Self::resolve), but no retry starts after `deadline`, or once `must_stop` has
    /// returned true.
    pub fn resolve_before(
        &self,
        nic: &Nic,
        deadline: Option<Instant>,
        must_stop: &dyn Fn() -> bool,
    ) -> Result<AddressHandle> {
        let mut retries = Retries::new(nic.settings.retry, deadline);
        loop {
            let cause = match AddressHandle::new(&nic.domain, &self.path) {
                Ok(handle) => return Ok(handle),
                Err(cause) => cause,
            };
            let due = retries.after_on(nic, &self.name, &cause);
            if !due.is_some_and(|due| wait_until(due, must_stop)) {
                let error = self.failed("finding the peer", self.remedy(), cause);
                return Err(nic.explain(&error).unwrap_or(error));
            }
        }
    }

    pub(crate) fn failed(
        &self,
        step: &'static str,
        remedy: &'static str,
        cause: verbs::Error,
    ) -> Error {
        Error::Transition { path: self.name.clone(), step, cause, remedy }
    }

    /// What to try if the peer cannot be addressed.
    pub(crate) fn remedy(&self) -> &'static str {
        match self.link_layer {
            LinkLayer::Ethernet => {
                "pinging one GID from the other, then NCCL_IB_GID_INDEX, NCCL_IB_ADDR_RANGE or \
                 NCCL_IB_HCA"
            }
            LinkLayer::Infiniband => "another NCCL_IB_SL or NCCL_IB_HCA",
        }
    }
}

/// Sleeps until `due`. Returns false as soon as `must_stop` returns true.
fn wait_until(due: Instant, must_stop: &dyn Fn() -> bool) -> bool {
    while !must_stop() {
        let Some(left) = due.checked_duration_since(Instant::now()) else { return true };
        std::thread::sleep(left.min(STOP_CHECK));
    }
    false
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
