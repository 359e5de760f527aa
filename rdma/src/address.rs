//! What the two ends of a handshake tell each other, and how it is checked.

use std::sync::Arc;
use std::time::Duration;

use genever_verbs::{Ece, Gid, GidType, LinkLayer, Mtu, RemoteAddress};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::connection::{Connection, ConnectionSpec};
use crate::port::Port;
use crate::send_queue::SMALLEST_MAX_MESSAGE;
use crate::settings::{MAX_QUEUE_PAIRS, MAX_SERVICE_LEVEL};
use crate::{MAX_MEMBERS, Nic, PortAddress, RemoteRegion, TrafficClass};

/// Starts every address. Its last byte is the protocol's version, and changes with anything that
/// the two ends exchange.
const MAGIC: [u8; 8] = *b"GNVRDMA2";
/// Queue pair numbers and packet sequence numbers have 24 bits.
const NUMBERS: u32 = 1 << 24;

const ETHERNET: u8 = 1;
const ROCE_V2: u8 = 1 << 1;
const NEEDS_GLOBAL_ROUTE: u8 = 1 << 2;
const ATOMICS: u8 = 1 << 3;

/// The ports on which a listener would answer. Given these, a dialer makes enough queue pairs for all of
/// them, and can choose its own port by their subnets. Plain bytes of a fixed size, to be sent by any means.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct PortList {
    count: u8,
    gids: [[u8; 16]; MAX_MEMBERS],
}

impl PortList {
    /// Lists the ports of `nic`.
    pub fn of(nic: &Arc<Nic>) -> Self {
        let mut list = Self { count: nic.ports().len() as u8, ..Self::new_zeroed() };
        for (slot, port) in list.gids.iter_mut().zip(nic.ports()) {
            // A port that cannot be read now fails later, when both ends can be told why.
            let now = port.current_port().map(|port| port.gid.gid);
            *slot = now.unwrap_or(port.properties().gid).octets();
        }
        list
    }

    pub(crate) fn gids(&self) -> Vec<Gid> {
        self.gids.iter().take(self.count.into()).map(|&gid| gid.into()).collect()
    }
}

/// One end of a handshake. Plain bytes of a fixed size, to be sent by any means.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Address {
    magic: [u8; 8],
    role: [u8; 8],
    sequence: U32,
    patience_ms: U32,
    traffic_class: u8,
    service_level: u8,
    ports: [PortEntry; MAX_MEMBERS],
    /// Ends at the first whose number is 0, which is never a connected queue pair's.
    queue_pairs: [QueueEntry; MAX_QUEUE_PAIRS],
    port_count: u8,
}

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct PortEntry {
    /// The port's name, which is used only in messages.
    label: [u8; 48],
    gid: [u8; 16],
    memory: RemoteRegion,
    max_message: U32,
    lid: U16,
    mtu: U16,
    flags: u8,
    read_depth: u8,
}

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct QueueEntry {
    number: U32,
    port: u8,
    /// It is 0 without ECE.
    ece_vendor: U32,
    ece_options: U32,
}

/// The contents of an [`Address`], known to be in range.
#[derive(Clone)]
pub(crate) struct EndInfo {
    /// Never empty.
    pub ports: Vec<PortInfo>,
    /// Never empty.
    pub queue_pairs: Vec<QueueInfo>,
    pub sequence: u32,
    pub traffic_class: TrafficClass,
    /// For how long the end goes on trying to resolve its peer's address.
    pub patience: Duration,
}

#[derive(Clone)]
pub(crate) struct PortInfo {
    pub site: PortAddress,
    pub atomics: bool,
    pub max_message: u32,
    /// The start of the end's own buffers.
    pub memory: RemoteAddress,
}

#[derive(Clone, Copy)]
pub(crate) struct QueueInfo {
    pub number: u32,
    /// An index into the end's ports.
    pub port: usize,
    /// What the dialer offers, or what the listener has taken of that.
    pub ece: Option<Ece>,
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

fn unpadded(bytes: &[u8]) -> String {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default().escape_ascii().to_string()
}

/// Returns `value`, or says that the field is out of range.
fn within(field: &str, value: u32, range: std::ops::RangeInclusive<u32>) -> Result<u32, String> {
    if range.contains(&value) { Ok(value) } else { Err(format!("{field} {value}")) }
}

impl Address {
    /// `ports` are the present states of the connection's ports.
    pub(crate) fn new(
        connection: &Connection,
        ports: &[Port],
        spec: &ConnectionSpec,
        traffic_class: TrafficClass,
        patience: Duration,
    ) -> Self {
        let mut address = Self {
            magic: MAGIC,
            role: padded(spec.role),
            // Random, so that a late packet of an earlier connection is not taken for one of ours.
            sequence: fastrand::u32(..NUMBERS).into(),
            patience_ms: patience.as_millis().try_into().unwrap_or(u32::MAX).into(),
            traffic_class: traffic_class.class,
            service_level: traffic_class.service_level,
            port_count: ports.len() as u8,
            ..Self::new_zeroed()
        };
        for (index, (nic, port)) in connection.ports().iter().zip(ports).enumerate() {
            address.ports[index] = PortEntry::new(nic, port, connection.memory.remote(index));
        }
        let queues = &connection.queues[..connection.peer_queue_count];
        for (entry, queue) in address.queue_pairs.iter_mut().zip(queues) {
            entry.number.set(queue.queue_pair.number());
            entry.port = queue.port as u8;
        }
        address
    }

    pub(crate) fn set_ece(&mut self, queue: usize, ece: Option<Ece>) {
        let (vendor, options) = ece.map_or((0, 0), |ece| (ece.vendor, ece.options));
        self.queue_pairs[queue].ece_vendor.set(vendor);
        self.queue_pairs[queue].ece_options.set(options);
    }

    /// Checks an address that should belong to an end of the kind that `spec` describes.
    pub(crate) fn parse(&self, spec: &ConnectionSpec) -> Result<EndInfo, String> {
        if self.magic != MAGIC {
            return Err("the peer's address is damaged or comes from another release".into());
        }
        let label = unpadded(&self.ports[0].label);
        if self.role != padded(spec.role) {
            let role = unpadded(&self.role);
            return Err(format!("{label} offers a {role} where a {} is needed", spec.role));
        }
        self.parse_fields(spec).map_err(|field| format!("the address of {label} has {field}"))
    }

    fn parse_fields(&self, spec: &ConnectionSpec) -> Result<EndInfo, String> {
        let port_count = within("port count", self.port_count.into(), 1..=MAX_MEMBERS as u32)?;
        let ports = self.ports[..port_count as usize].iter().map(|port| port.parse(spec));
        let parse_queue = |entry: &QueueEntry| {
            Ok(QueueInfo {
                number: within("queue pair number", entry.number.get(), 1..=NUMBERS - 1)?,
                port: within("port index", entry.port.into(), 0..=port_count - 1)? as usize,
                ece: Ece::new(entry.ece_vendor.get(), entry.ece_options.get()),
            })
        };
        let entries = self.queue_pairs.iter().take_while(|entry| entry.number != 0);
        let queue_pairs = entries.map(parse_queue).collect::<Result<Vec<_>, String>>()?;
        let most = if spec.striped { MAX_QUEUE_PAIRS as u32 } else { 1 };
        within("queue pair count", queue_pairs.len() as u32, 1..=most)?;
        within("service level", self.service_level.into(), 0..=MAX_SERVICE_LEVEL.into())?;
        Ok(EndInfo {
            ports: ports.collect::<Result<_, _>>()?,
            queue_pairs,
            sequence: within("sequence number", self.sequence.get(), 0..=NUMBERS - 1)?,
            traffic_class: TrafficClass {
                class: self.traffic_class,
                service_level: self.service_level,
            },
            patience: Duration::from_millis(self.patience_ms.get().into()),
        })
    }
}

impl PortEntry {
    fn new(nic: &Nic, port: &Port, memory: RemoteRegion) -> Self {
        let flags = [
            (ETHERNET, port.attributes.link_layer == LinkLayer::Ethernet),
            (ROCE_V2, port.gid.kind == GidType::RoceV2),
            (NEEDS_GLOBAL_ROUTE, port.attributes.requires_global_route),
            (ATOMICS, nic.properties().atomics),
        ];
        Self {
            label: padded(&nic.label),
            gid: port.gid.gid.octets(),
            memory,
            max_message: port.attributes.max_message.into(),
            lid: port.attributes.lid.into(),
            mtu: port.attributes.mtu.bytes().into(),
            flags: flags.iter().filter(|(_, set)| *set).map(|(flag, _)| flag).sum(),
            read_depth: nic.device.attributes.read_depth,
        }
    }

    fn parse(&self, spec: &ConnectionSpec) -> Result<PortInfo, String> {
        within("read depth", self.read_depth.into(), 1..=u8::MAX.into())?;
        let has = |flag| self.flags & flag != 0;
        let site = PortAddress {
            link_layer: if has(ETHERNET) { LinkLayer::Ethernet } else { LinkLayer::Infiniband },
            gid: self.gid.into(),
            gid_type: if has(ROCE_V2) { GidType::RoceV2 } else { GidType::InfinibandOrRoceV1 },
            lid: self.lid.get(),
            mtu: Mtu::from_bytes(self.mtu.get()).ok_or_else(|| format!("MTU {}", self.mtu))?,
            needs_global_route: has(NEEDS_GLOBAL_ROUTE),
            read_depth: self.read_depth,
            label: unpadded(&self.label),
        };
        let limits = SMALLEST_MAX_MESSAGE..=u32::MAX;
        let memory = self.memory.at(0, spec.memory_len());
        Ok(PortInfo {
            site,
            atomics: has(ATOMICS),
            max_message: within("message limit", self.max_message.get(), limits)?,
            memory: memory.ok_or_else(|| format!("buffer size {}", self.memory.size()))?,
        })
    }
}
