//! What the two ends of a handshake tell each other, and how it is checked.

use genever_verbs::{GidType, LinkLayer, Mtu, RemoteAddress};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::connection::ConnectionSpec;
use crate::port::Port;
use crate::send_queue::SMALLEST_MAX_MESSAGE;
use crate::settings::{MAX_QUEUE_PAIRS, MAX_SERVICE_LEVEL};
use crate::{Nic, PortAddress, RemoteRegion, TrafficClass};

/// Starts every address. Its last byte is the protocol's version, and changes with anything that
/// the two ends exchange.
const MAGIC: [u8; 8] = *b"GNVRDMA1";
/// Queue pair numbers and packet sequence numbers have 24 bits.
const NUMBERS: u32 = 1 << 24;

const ETHERNET: u8 = 1;
const ROCE_V2: u8 = 1 << 1;
const NEEDS_GLOBAL_ROUTE: u8 = 1 << 2;
const ATOMICS: u8 = 1 << 3;

/// One end of a handshake. Plain bytes of a fixed size, to be sent by any means.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Address {
    magic: [u8; 8],
    role: [u8; 8],
    /// The port's name, which is used only in messages.
    label: [u8; 48],
    gid: [u8; 16],
    memory: RemoteRegion,
    max_message: U32,
    sequence: U32,
    lid: U16,
    mtu: U16,
    flags: u8,
    read_depth: u8,
    traffic_class: u8,
    service_level: u8,
    /// Ends at the first 0, which is never a connected queue pair's number.
    queue_pairs: [U32; MAX_QUEUE_PAIRS],
}

/// The contents of an [`Address`], known to be in range.
#[derive(Clone)]
pub(crate) struct EndInfo {
    pub site: PortAddress,
    pub atomics: bool,
    pub max_message: u32,
    pub sequence: u32,
    pub traffic_class: TrafficClass,
    pub queue_pairs: Vec<u32>,
    /// The start of the end's own buffers.
    pub memory: RemoteAddress,
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

fn unpadded(bytes: &[u8]) -> String {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default().escape_ascii().to_string()
}

impl Address {
    pub(crate) fn new(
        nic: &Nic,
        port: &Port,
        spec: &ConnectionSpec,
        traffic_class: TrafficClass,
        queue_pairs: impl Iterator<Item = u32>,
        memory: RemoteRegion,
    ) -> Self {
        let flags = [
            (ETHERNET, port.attributes.link_layer == LinkLayer::Ethernet),
            (ROCE_V2, port.gid.kind == GidType::RoceV2),
            (NEEDS_GLOBAL_ROUTE, port.attributes.requires_global_route),
            (ATOMICS, nic.properties().atomics),
        ];
        let mut address = Self {
            magic: MAGIC,
            role: padded(spec.role),
            label: padded(&nic.label),
            gid: port.gid.gid.octets(),
            memory,
            max_message: port.attributes.max_message.into(),
            // Random, so that a late packet of an earlier connection is not taken for one of ours.
            sequence: fastrand::u32(..NUMBERS).into(),
            lid: port.attributes.lid.into(),
            mtu: port.attributes.mtu.bytes().into(),
            flags: flags.iter().filter(|(_, set)| *set).map(|(flag, _)| flag).sum(),
            read_depth: nic.device.attributes.read_depth,
            traffic_class: traffic_class.class,
            service_level: traffic_class.service_level,
            queue_pairs: FromZeros::new_zeroed(),
        };
        for (slot, number) in address.queue_pairs.iter_mut().zip(queue_pairs) {
            slot.set(number);
        }
        address
    }

    /// Checks an address that should belong to an end of the kind that `spec` describes.
    pub(crate) fn parse(&self, spec: &ConnectionSpec) -> Result<EndInfo, String> {
        if self.magic != MAGIC {
            return Err("the peer's address is damaged or comes from another release".into());
        }
        let label = unpadded(&self.label);
        if self.role != padded(spec.role) {
            let role = unpadded(&self.role);
            return Err(format!("{label} offers a {role} where a {} is needed", spec.role));
        }
        let bad = |field: &str, value: u64| format!("the address of {label} has {field} {value}");
        let within = |field: &str, value: u32, range: std::ops::RangeInclusive<u32>| {
            if range.contains(&value) { Ok(value) } else { Err(bad(field, value.into())) }
        };
        let numbers = self.queue_pairs.iter().map(|number| number.get()).take_while(|&n| n != 0);
        let queue_pairs = numbers
            .map(|number| within("queue pair number", number, 1..=NUMBERS - 1))
            .collect::<Result<Vec<_>, _>>()?;
        let most = if spec.striped { MAX_QUEUE_PAIRS as u32 } else { 1 };
        within("queue pair count", queue_pairs.len() as u32, 1..=most)?;
        within("read depth", self.read_depth.into(), 1..=u8::MAX.into())?;
        within("service level", self.service_level.into(), 0..=MAX_SERVICE_LEVEL.into())?;
        let has = |flag| self.flags & flag != 0;
        let memory = self.memory.at(0, spec.memory_len());
        let site = PortAddress {
            link_layer: if has(ETHERNET) { LinkLayer::Ethernet } else { LinkLayer::Infiniband },
            gid: self.gid.into(),
            gid_type: if has(ROCE_V2) { GidType::RoceV2 } else { GidType::InfinibandOrRoceV1 },
            lid: self.lid.get(),
            mtu: Mtu::from_bytes(self.mtu.get())
                .ok_or_else(|| bad("MTU", self.mtu.get().into()))?,
            needs_global_route: has(NEEDS_GLOBAL_ROUTE),
            read_depth: self.read_depth,
            label: label.clone(),
        };
        Ok(EndInfo {
            site,
            atomics: has(ATOMICS),
            max_message: within(
                "message limit",
                self.max_message.get(),
                SMALLEST_MAX_MESSAGE..=u32::MAX,
            )?,
            sequence: within("sequence number", self.sequence.get(), 0..=NUMBERS - 1)?,
            traffic_class: TrafficClass {
                class: self.traffic_class,
                service_level: self.service_level,
            },
            queue_pairs,
            memory: memory.ok_or_else(|| bad("buffer size", self.memory.size()))?,
        })
    }
}
