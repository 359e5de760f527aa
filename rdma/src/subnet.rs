//! Choosing a RoCE port by its subnet (`NCCL_IB_SUBNET_AWARE_ROUTING`).
//!
//! Where hosts are cabled directly, each cable is a subnet, and only one of a host's ports reaches a
//! given peer. NCCL names a device without knowing that.

use std::net::IpAddr;
use std::sync::{Arc, Weak};

use genever_verbs::{Gid, LinkLayer};

use crate::Nic;

/// IPv6 subnets have prefixes of this length.
const IPV6_PREFIX: u8 = 64;

impl Nic {
    /// Returns the NIC for a connection to the ports with the GIDs `peers`. That is this one if each of
    /// its ports shares a subnet with one of them, or if no port of the host does.
    pub(crate) fn facing(self: &Arc<Self>, peers: &[Gid]) -> Arc<Self> {
        let reaches = |port: &Arc<Self>| peers.iter().any(|&peer| port.is_in_subnet_of(peer));
        if self.ports().iter().all(reaches) {
            return self.clone();
        }
        // A member comes first, since NCCL chose this NIC for being near the GPU.
        let others = self.host_ports.get().into_iter().flatten().filter_map(Weak::upgrade);
        let Some(port) = self.ports().iter().cloned().chain(others).find(reaches) else {
            return self.clone();
        };
        tracing::info!("{port} takes the place of {self}, since it is in the peer's subnet");
        port
    }

    /// Returns true if ports are chosen by subnet, and this one is in that of `peer`.
    pub(crate) fn is_in_subnet_of(&self, peer: Gid) -> bool {
        let is_roce = self.properties().link_layer == LinkLayer::Ethernet;
        let Some(prefix) = self.settings.subnet_prefix.filter(|_| is_roce) else { return false };
        self.current_port().is_ok_and(|port| share_subnet(port.gid.gid, peer, prefix))
    }
}

/// Link-local addresses all have one prefix, which says nothing of their cables.
fn share_subnet(ours: Gid, theirs: Gid, ipv4_prefix: u8) -> bool {
    match (ours.to_canonical(), theirs.to_canonical()) {
        (IpAddr::V4(ours), IpAddr::V4(theirs)) => {
            (ours.to_bits() ^ theirs.to_bits()).leading_zeros() >= ipv4_prefix.into()
        }
        (IpAddr::V6(ours), IpAddr::V6(theirs)) => {
            (ours.to_bits() ^ theirs.to_bits()).leading_zeros() >= IPV6_PREFIX.into()
                && !ours.is_unicast_link_local()
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::tests::settings;

    #[test]
    fn a_subnet_has_24_bits_in_ipv4_and_64_in_ipv6() {
        assert_eq!(settings("").unwrap().subnet_prefix, None);
        let prefix = settings("NCCL_IB_SUBNET_AWARE_ROUTING=1").unwrap().subnet_prefix.unwrap();
        for (ours, theirs, expected) in [
            ("::ffff:10.1.2.3", "::ffff:10.1.2.254", true),
            ("::ffff:10.1.2.3", "::ffff:10.1.3.3", false),
            ("fd00:0:0:1::1", "fd00:0:0:1:ffff::2", true),
            ("fd00:0:0:2::1", "fd00:0:0:3::1", false),
            ("fe80::1", "fe80::2", false),
            ("::ffff:10.1.2.3", "::10.1.2.3", false),
        ] {
            let is_shared = share_subnet(ours.parse().unwrap(), theirs.parse().unwrap(), prefix);
            assert_eq!(is_shared, expected, "{ours} and {theirs}");
        }
    }
}
