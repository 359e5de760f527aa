//! A port's present state and GID, read afresh for each connection: addresses come and go.

use genever_verbs::{Context, GidEntry, LinkLayer, PortAttributes, PortState};

use crate::gid::{GidPolicy, floating_lid};
use crate::send_queue::SMALLEST_MAX_MESSAGE;

pub(crate) const ADVICE: &str = "check its cable, its switch port and `rdma link`";
pub(crate) const DOWN: &str = "the port is down (check its cable, its switch port and `rdma link`)";

#[derive(Clone, Copy, Debug)]
pub(crate) struct Port {
    pub attributes: PortAttributes,
    pub gid: GidEntry,
}

impl Port {
    /// Reads a port, or says why it cannot be used. Keeps the `previous` GID if it is still there.
    pub fn read(
        context: &Context,
        number: u8,
        policy: &GidPolicy,
        previous: Option<GidEntry>,
    ) -> Result<Self, String> {
        let attributes = context.port(number).map_err(|error| error.to_string())?;
        match attributes.state {
            PortState::Active => {}
            PortState::Down => return Err(DOWN.into()),
            PortState::Unmanaged => {
                return Err("the port is not active (is a subnet manager running?)".into());
            }
        }
        if attributes.max_message < SMALLEST_MAX_MESSAGE {
            return Err(format!("its messages hold only {} bytes", attributes.max_message));
        }
        // In a container, the entries of other network namespaces are listed but unreadable.
        let entry = |index| context.gid(number, index).ok().flatten();
        let gid = match (previous, attributes.link_layer) {
            (Some(previous), _) if entry(previous.index) == Some(previous) => previous,
            (_, LinkLayer::Infiniband) => entry(1)
                .filter(|routable| floating_lid(routable.gid).is_some())
                .or_else(|| entry(0))
                .ok_or("no usable GID; entry 0 is empty (is a subnet manager running?)")?,
            (_, LinkLayer::Ethernet) => {
                let indices = (0..=u8::MAX).take(attributes.gid_table_len);
                policy.choose(&indices.filter_map(entry).collect::<Vec<_>>())?
            }
        };
        Ok(Self { attributes, gid })
    }
}

/// Reads the traffic class that NVIDIA's driver lets an administrator force on a port. The driver applies
/// it to verbs' queue pairs, but not to those that firmware commands connect.
pub(crate) fn forced_traffic_class(context: &Context, number: u8) -> Option<u8> {
    let path = context.sysfs_path().join(format!("tc/{number}/traffic_class"));
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok())
}
