//! A port's state, speed and GID table.

use std::mem::offset_of;
use std::net::Ipv6Addr;
use std::{fmt, fs};

use serde::{Deserialize, Serialize};

use crate::error::check;
use crate::sys::*;
use crate::{Context, Errno, Error, Result};

/// A global identifier. It has the form of an IPv6 address, and on RoCE it is one.
pub type Gid = Ipv6Addr;

/// The packet format that a GID stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GidType {
    /// InfiniBand's own, which on Ethernet is RoCE v1 and cannot cross a router.
    InfinibandOrRoceV1,
    /// UDP port 4791.
    RoceV2,
}

/// An occupied entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u8,
    /// Its value.
    pub gid: Gid,
    /// Its packet format.
    pub kind: GidType,
}

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkLayer {
    /// An InfiniBand fabric.
    Infiniband,
    /// Ethernet, which carries RoCE.
    Ethernet,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Infiniband => "InfiniBand",
            Self::Ethernet => "Ethernet",
        })
    }
}

/// A port's logical state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    /// There is no link.
    Down,
    /// There is a link, which no subnet manager has activated.
    Unmanaged,
    /// It carries traffic.
    Active,
}

/// The largest payload of a packet: a power of two from 256 to 4096 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mtu(pub(crate) u32);

impl Mtu {
    /// The MTU of this many bytes, if there is one.
    pub fn from_bytes(bytes: u16) -> Option<Self> {
        (IBV_MTU_256..=IBV_MTU_4096).map(Self).find(|mtu| mtu.bytes() == bytes)
    }

    /// Its size in bytes.
    pub fn bytes(self) -> u16 {
        128 << self.0
    }
}

/// A port as it is now.
#[derive(Clone, Copy, Debug)]
pub struct PortAttributes {
    /// Whether it carries traffic.
    pub state: PortState,
    /// What it is plugged into.
    pub link_layer: LinkLayer,
    /// The active MTU.
    pub mtu: Mtu,
    /// Its InfiniBand local identifier.
    pub lid: u16,
    /// Whether every packet needs a global route header, as on virtual functions.
    pub requires_global_route: bool,
    /// The size of the GID table, including its gaps.
    pub gid_table_len: usize,
    /// The most bytes that one work request may move.
    pub max_message: u32,
    /// The link's speed in Mb/s, or 0 if the driver reports a rate that we do not know.
    pub speed_mbps: u32,
}

impl Context {
    /// Queries a port.
    pub fn port(&self, port: u8) -> Result<PortAttributes> {
        let raw = self.raw_port(port)?;
        Ok(PortAttributes {
            state: match raw.state {
                IBV_PORT_INIT | IBV_PORT_ARMED => PortState::Unmanaged,
                ..=IBV_PORT_DOWN => PortState::Down,
                IBV_PORT_ACTIVE.. => PortState::Active,
            },
            link_layer: match raw.link_layer {
                IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
                _ => LinkLayer::Infiniband,
            },
            mtu: Mtu(raw.active_mtu.clamp(IBV_MTU_256, IBV_MTU_4096)),
            lid: raw.lid,
            requires_global_route: raw.flags & IBV_QPF_GRH_REQUIRED != 0,
            gid_table_len: raw.gid_tbl_len.try_into().unwrap_or(0),
            max_message: raw.max_msg_sz,
            speed_mbps: self.reported_speed(port).unwrap_or_else(|| lane_speed(&raw)),
        })
    }

    /// Prefers the extended operation: the exported function omits the newest fields.
    fn raw_port(&self, port: u8) -> Result<ibv_port_attr> {
        let context = self.raw.as_ptr();
        let mut raw = ibv_port_attr::default();
        // SAFETY: `abi_compat` says that the context ends a `verbs_context`, and `sz` says that it
        // reaches back as far as `query_port`. Neither call writes past the end of `raw`.
        let status = unsafe {
            let extended: *mut verbs_context =
                context.wrapping_byte_sub(offset_of!(verbs_context, context)).cast();
            let reaches =
                (*context).abi_compat == usize::MAX && (*extended).sz >= size_of::<verbs_context>();
            match if reaches { (*extended).query_port } else { None } {
                Some(query) => query(context, port, &mut raw, size_of::<ibv_port_attr>()),
                None => (self.library.ibv_query_port)(context, port, &mut raw),
            }
        };
        check("ibv_query_port", status).map(|()| raw)
    }

    fn reported_speed(&self, port: u8) -> Option<u32> {
        let query = self.library.ibv_query_port_speed?;
        let mut hundreds = 0;
        // SAFETY: the context is open and `hundreds` is writable.
        let status = unsafe { query(self.raw.as_ptr(), port.into(), &mut hundreds) };
        u32::try_from(hundreds).ok().filter(|&speed| status == 0 && speed != 0)?.checked_mul(100)
    }

    /// Reads one entry of a port's GID table. A gap is `None`.
    pub fn gid(&self, port: u8, index: u8) -> Result<Option<GidEntry>> {
        let context = self.raw.as_ptr();
        let mut raw = ibv_gid_entry::default();
        let status = match self.library._ibv_query_gid_ex {
            // SAFETY: the context is open, and `raw` is writable and of the size given.
            Some(query) => unsafe {
                query(context, port.into(), index.into(), &mut raw, 0, size_of::<ibv_gid_entry>())
            },
            // SAFETY: the context is open and `raw.gid` is writable.
            None => unsafe {
                (self.library.ibv_query_gid)(context, port, index.into(), &mut raw.gid)
            },
        };
        if status == libc::ENODATA {
            return Ok(None);
        }
        check("ibv_query_gid", status)?;
        let gid = Gid::from(raw.gid.raw);
        // Some drivers fill gaps with the default prefix and no interface identifier.
        if gid.is_unspecified() || gid == Gid::new(0xfe80, 0, 0, 0, 0, 0, 0, 0) {
            return Ok(None);
        }
        let is_v2 = match self.library._ibv_query_gid_ex {
            Some(_) => raw.gid_type == IBV_GID_TYPE_ROCE_V2,
            None => self.sysfs_says_roce_v2(port, index)?,
        };
        let kind = if is_v2 { GidType::RoceV2 } else { GidType::InfinibandOrRoceV1 };
        Ok(Some(GidEntry { index, gid, kind }))
    }

    fn sysfs_says_roce_v2(&self, port: u8, index: u8) -> Result<bool> {
        let path = self.sysfs_path().join(format!("ports/{port}/gid_attrs/types/{index}"));
        match fs::read_to_string(path) {
            Ok(kind) => Ok(kind.trim() == "RoCE v2"),
            // Linux releases without this file have no RoCE v2.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(false),
            Err(error) => Err(Error::Call {
                call: "reading a GID's type from sysfs",
                errno: Errno(error.raw_os_error().unwrap_or(libc::EIO)),
            }),
        }
    }
}

fn lane_speed(port: &ibv_port_attr) -> u32 {
    let lanes = match port.active_width {
        1 => 1,
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 0,
    };
    let code =
        if port.active_speed_ex != 0 { port.active_speed_ex } else { port.active_speed.into() };
    let mbps = match code {
        1 => 2_500,      // SDR
        2 => 5_000,      // DDR
        4 | 8 => 10_000, // QDR, FDR10
        16 => 14_000,    // FDR
        32 => 25_000,    // EDR
        64 => 50_000,    // HDR
        128 => 100_000,  // NDR
        256 => 200_000,  // XDR
        _ => 0,
    };
    lanes * mbps
}
