//! Merged NICs: several ports that NCCL takes for one device.
//!
//! A merged NIC is a [`Nic`] with members. Its regions are registered with each member, and the queue
//! pairs of a [`Sender`](crate::Sender) or a [`Receiver`](crate::Receiver) take turns among the members.
//! Other kinds of connection use only the first.

use std::sync::Arc;

use crate::{Identity, Nic, Properties, Result};

/// The most ports in a merged NIC.
pub const MAX_MEMBERS: usize = 8;

impl Nic {
    /// Merges this port with `others`, which must be different ports of the same link layer. The members
    /// are put in order of plane, so that a connection joins ports of the same plane.
    pub fn merge(self: &Arc<Self>, others: &[Arc<Self>]) -> Result<Arc<Self>> {
        let mut members = [std::slice::from_ref(self), others].concat();
        if let Some(problem) = obstacle(&members) {
            return Err(self.bad_request(format!("cannot merge ports: {problem}")));
        }
        if self.settings.sorts_by_plane {
            members.sort_by_key(|port| (port.identity().plane, port.properties().pci_path.clone()));
        }
        let all = || members.iter().map(|port| port.properties());
        let properties = Properties {
            speed_mbps: all().map(|port| port.speed_mbps).sum(),
            atomics: all().all(|port| port.atomics),
            dma_buf: all().all(|port| port.dma_buf),
            ..members[0].properties().clone()
        };
        let rest = members[1..].iter().map(|port| port.identity());
        let identity = Identity::merged(members[0].identity(), rest);
        Ok(Arc::new(Self::of_members(members, properties, identity)))
    }

    /// The ports of a merged NIC, in order. A plain port has none.
    pub fn members(&self) -> &[Arc<Self>] {
        &self.members
    }

    /// Returns false if `NCCL_IB_MERGE_NICS=0` keeps ports apart.
    pub fn may_merge(&self) -> bool {
        self.settings.merges_nics
    }

    /// The ports that carry this NIC's traffic: its members, or else itself.
    pub fn ports(self: &Arc<Self>) -> &[Arc<Self>] {
        if self.members.is_empty() { std::slice::from_ref(self) } else { &self.members }
    }
}

/// Says why these ports cannot be merged, if they cannot.
fn obstacle(ports: &[Arc<Nic>]) -> Option<String> {
    if !(2..=MAX_MEMBERS).contains(&ports.len()) {
        return Some(format!("a merged NIC has 2 to {MAX_MEMBERS} ports, not {}", ports.len()));
    }
    let link_layer = ports[0].properties().link_layer;
    for (index, port) in ports.iter().enumerate() {
        if !port.members.is_empty() {
            return Some(format!("{port} is a merged NIC itself"));
        }
        if ports[..index].iter().any(|earlier| Arc::ptr_eq(earlier, port)) {
            return Some(format!("{port} is named twice"));
        }
        if port.properties().link_layer != link_layer {
            let remedy = "choose ports of one kind with NCCL_IB_HCA";
            return Some(format!("{port} does not use {link_layer} ({remedy})"));
        }
    }
    None
}
