//! Choosing a port's GID. Each rank decides from its own table; indices never cross the wire.

use std::net::IpAddr;

use genever_verbs::{Gid, GidEntry, GidType};
use ipnet::IpNet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.to_canonical().is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// The user's settings for choosing the GID of a RoCE port.
#[derive(Clone, Debug)]
pub(crate) struct GidPolicy {
    pub index: Option<u8>,
    pub family: Option<Family>,
    pub range: Option<IpNet>,
}

impl GidPolicy {
    /// Chooses among a RoCE port's readable entries, or says why none will do.
    pub fn choose(&self, table: &[GidEntry]) -> Result<GidEntry, String> {
        if let Some(index) = self.index {
            let entry = table.iter().find(|entry| entry.index == index);
            return entry.copied().ok_or_else(|| {
                format!("NCCL_IB_GID_INDEX={index} is empty or unreadable; {}", list(table))
            });
        }
        let candidates = table.iter().filter(|entry| self.accepts(entry.gid.to_canonical()));
        let best = candidates.min_by_key(|entry| {
            (entry.kind != GidType::RoceV2, Family::of(entry.gid.into()) != Family::V4, entry.index)
        });
        best.copied().ok_or_else(|| {
            let remedy = if self.family.is_some() || self.range.is_some() {
                "change NCCL_IB_ADDR_FAMILY or NCCL_IB_ADDR_RANGE"
            } else {
                "give its interface an IP address, or set NCCL_IB_GID_INDEX"
            };
            format!("no usable GID; {} ({remedy})", list(table))
        })
    }

    /// Returns true if `address` passes the settings. Every interface has a link-local address,
    /// configured or not, so one is accepted only if `NCCL_IB_ADDR_RANGE` covers it.
    fn accepts(&self, address: IpAddr) -> bool {
        let link_local = match address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        self.family.is_none_or(|family| family == Family::of(address))
            && self.range.map_or(!link_local, |range| range.contains(&address))
    }
}

fn list(table: &[GidEntry]) -> String {
    let describe = |entry: &GidEntry| {
        let version = if entry.kind == GidType::RoceV2 { 2 } else { 1 };
        format!("{}: {} v{version}", entry.index, entry.gid.to_canonical())
    };
    format!("the table holds [{}]", table.iter().map(describe).collect::<Vec<_>>().join(", "))
}

/// The LID by which other InfiniBand subnets reach this GID, if the subnet manager assigned one.
pub(crate) fn floating_lid(gid: Gid) -> Option<u16> {
    Some(gid.segments()[2]).filter(|&lid| lid != 0)
}

/// The InfiniBand subnet of a GID: the part of its prefix that follows the floating LID.
pub(crate) fn subnet(gid: Gid) -> u16 {
    gid.segments()[3]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::tests::settings;

    const LINK_LOCAL: &str = "fe80::966d:aeff:fe01:2";

    /// Lists each address as RoCE v1 and then v2, as Linux does.
    fn choose(assignments: &str, addresses: &[(u8, &str)]) -> Result<u8, String> {
        let both = |&(index, address): &(u8, &str)| {
            [(index, GidType::InfinibandOrRoceV1), (index + 1, GidType::RoceV2)]
                .map(|(index, kind)| GidEntry { index, gid: address.parse().unwrap(), kind })
        };
        let table: Vec<_> = addresses.iter().flat_map(both).collect();
        settings(assignments).unwrap().gid.choose(&table).map(|entry| entry.index)
    }

    const CROWDED: &[(u8, &str)] = &[
        (0, LINK_LOCAL),
        (2, "::ffff:169.254.3.3"),
        (4, "fd00::5"),
        (6, "::ffff:10.1.0.5"),
        (10, "::ffff:10.2.0.5"),
    ];

    #[test]
    fn the_first_routable_ipv4_v2_entry_wins() {
        assert_eq!(choose("", CROWDED), Ok(7));
    }

    #[test]
    fn ipv6_serves_when_there_is_no_ipv4() {
        assert_eq!(choose("", &CROWDED[..3]), Ok(5));
    }

    #[test]
    fn family_range_and_index_are_honoured() {
        assert_eq!(choose("NCCL_IB_ADDR_FAMILY=AF_INET6", CROWDED), Ok(5));
        assert_eq!(choose("NCCL_IB_ADDR_RANGE=10.2.0.0/16", CROWDED), Ok(11));
        assert_eq!(choose("NCCL_IB_ADDR_RANGE=fe80::/64", CROWDED), Ok(1));
        assert_eq!(choose("NCCL_IB_GID_INDEX=0 NCCL_IB_ADDR_RANGE=10.2.0.0/16", CROWDED), Ok(0));
    }

    #[test]
    fn a_wish_that_cannot_be_met_is_named_with_the_table() {
        for assignment in ["NCCL_IB_GID_INDEX=8", "NCCL_IB_ADDR_RANGE=192.168.0.0/16"] {
            let reason = choose(assignment, CROWDED).unwrap_err();
            assert!(reason.contains(assignment.split('=').next().unwrap()), "{reason}");
            assert!(reason.contains("7: 10.1.0.5 v2"), "{reason}");
        }
    }
}
