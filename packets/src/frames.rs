//! `AF_PACKET` sockets as a source of whole frames.
//!
//! Linux copies each frame into a ring that the process maps, and hands it over with a store to the frame's status.
//! The ring is of version 2, since version 3 holds frames back until a block is full or a millisecond has passed.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU32, Ordering};

use genever_kernels::port::Address;
use libc::SOL_PACKET;
use memmap2::{Advice, MmapOptions, MmapRaw};
use socket2::{Domain, Socket, Type};

use crate::inbox::{Arrival, Inbox};
use crate::socket::{self, failed, option, set_option};
use crate::{Error, PortOptions, Result, filter};

/// The most frames in one batch.
const BATCH: usize = 256;
/// Linux allocates the ring in blocks, and no frame crosses the end of one.
const BLOCK_BYTES: usize = 128 << 10;
/// Room for what Linux puts before a frame, which takes 66 bytes on Ethernet.
const HEADROOM: usize = 128;
/// An Ethernet header starts with the destination and the source.
const ADDRESS_BYTES: usize = 6;

/// Returns a socket and its ring for each queue.
pub fn bind(interface: &str, options: &PortOptions) -> Result<Vec<(Socket, FrameRing)>> {
    let program = filter::program(options.filter.as_deref())?;
    let mut queues = Vec::new();
    let mut group = None;
    for _ in 0..options.queues {
        let socket = socket::open(Domain::PACKET, Type::RAW).map_err(open_error)?;
        let index = socket::interface_index(&socket, interface)?;
        // Until a socket is in the group, it would get a copy of every frame.
        socket.attach_filter(&[filter::NOTHING]).map_err(failed("attaching a filter"))?;
        let ring = FrameRing::new(&socket, options).map_err(failed("making a packet ring"))?;
        bind_to(&socket, index).map_err(failed(format_args!("binding {interface}")))?;
        if options.promiscuous {
            be_promiscuous(&socket, index).map_err(failed("entering promiscuous mode"))?;
        }
        if options.queues > 1 {
            group = Some(join(&socket, group).map_err(failed("joining a fanout group"))?);
        }
        queues.push((socket, ring));
    }
    for (socket, _) in &queues {
        socket.attach_filter(&program).map_err(|error| {
            Error::Usage(format!("Linux refuses the filter as a BPF program: {error}"))
        })?;
    }
    Ok(queues)
}

fn open_error(error: io::Error) -> Error {
    let remedy = match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "; whole frames need CAP_NET_RAW: run `setcap cap_net_raw+ep PROGRAM`, start the container with \
             --cap-add NET_RAW, or open a UDP port, which needs no privilege"
        }
        _ => "",
    };
    Error::System(format!("opening a packet socket failed: {error}{remedy}"))
}

fn bind_to(socket: &Socket, index: u32) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: index as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let length = size_of_val(&address) as u32;
    // SAFETY: the call reads `length` bytes of `address`.
    if unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // The call succeeds on an interface that is down, and leaves the error here.
    socket.take_error()?.map_or(Ok(()), Err)
}

/// The mode ends when the socket is closed.
fn be_promiscuous(socket: &Socket, index: u32) -> io::Result<()> {
    // These are the fields of `packet_mreq`: the interface, the type, and an empty address.
    let kind: u32 = zerocopy::transmute!([libc::PACKET_MR_PROMISC as u16, 0]);
    set_option(socket, SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, [index, kind, 0, 0])
}

/// Joins the sockets among which Linux spreads flows, or starts such a group. Returns its id.
fn join(socket: &Socket, group: Option<u32>) -> io::Result<u32> {
    let request = group.unwrap_or(libc::PACKET_FANOUT_FLAG_UNIQUEID << 16);
    set_option(socket, SOL_PACKET, libc::PACKET_FANOUT, request | libc::PACKET_FANOUT_HASH << 16)?;
    Ok(option::<u32>(socket, SOL_PACKET, libc::PACKET_FANOUT)? & 0xffff)
}

/// The ring that Linux fills for one socket.
pub struct FrameRing {
    map: MmapRaw,
    frame_bytes: usize,
    frames: usize,
    next: usize,
}

impl FrameRing {
    fn new(socket: &Socket, options: &PortOptions) -> io::Result<Self> {
        let frame_bytes = (HEADROOM + options.max_bytes as usize).next_multiple_of(64);
        let blocks = options.socket_bytes.div_ceil(BLOCK_BYTES);
        let frames = blocks * (BLOCK_BYTES / frame_bytes);
        let version = libc::tpacket_versions::TPACKET_V2 as i32;
        set_option(socket, SOL_PACKET, libc::PACKET_VERSION, version)?;
        // These are the fields of `tpacket_req`.
        let request = [BLOCK_BYTES, blocks, frame_bytes, frames].map(|field| field as u32);
        set_option(socket, SOL_PACKET, libc::PACKET_RX_RING, request)?;
        let map = MmapOptions::new().len(blocks * BLOCK_BYTES).map_raw(socket)?;
        // A child's mapping would keep the socket open.
        map.advise(Advice::DontFork)?;
        Ok(Self { map, frame_bytes, frames, next: 0 })
    }

    /// Moves one batch to `inbox`. Returns false if there was none.
    pub fn receive(&mut self, inbox: &mut Inbox) -> Result<bool> {
        let per_block = BLOCK_BYTES / self.frame_bytes;
        for count in 0..BATCH {
            let offset =
                self.next / per_block * BLOCK_BYTES + self.next % per_block * self.frame_bytes;
            let frame = self.map.as_mut_ptr().wrapping_add(offset);
            // SAFETY: a frame is aligned and starts with its status, which Linux writes atomically.
            let status = unsafe { AtomicU32::from_ptr(frame.cast()) };
            if status.load(Ordering::Acquire) & libc::TP_STATUS_USER == 0 {
                return Ok(count > 0);
            }
            inbox.reclaim()?;
            // SAFETY: the frame lies in the ring, and Linux leaves it alone until its status is reset.
            let (header, whole) = unsafe {
                let header = frame.cast::<libc::tpacket2_hdr>().read();
                (header, std::slice::from_raw_parts(frame, self.frame_bytes))
            };
            let bytes = whole.get(header.tp_mac.into()..).unwrap_or_default();
            push(inbox, &header, &bytes[..bytes.len().min(header.tp_snaplen as usize)]);
            status.store(libc::TP_STATUS_KERNEL, Ordering::Release);
            self.next = (self.next + 1) % self.frames;
        }
        Ok(true)
    }
}

/// Pushes a frame as it was on the wire, with the VLAN tag that Linux has taken out of it.
fn push(inbox: &mut Inbox, header: &libc::tpacket2_hdr, bytes: &[u8]) {
    let tag = [header.tp_vlan_tpid.to_be_bytes(), header.tp_vlan_tci.to_be_bytes()];
    let has_tag = header.tp_status & libc::TP_STATUS_VLAN_VALID != 0;
    let tag = if has_tag { tag.as_flattened() } else { &[] };
    let mut source = Address::default();
    let (addresses, rest) = bytes.split_at(bytes.len().min(2 * ADDRESS_BYTES));
    if let Some(address) = addresses.get(ADDRESS_BYTES..) {
        source.bytes[..address.len()].copy_from_slice(address);
    }
    let arrival = Arrival {
        time_ns: u64::from(header.tp_sec) * 1_000_000_000 + u64::from(header.tp_nsec),
        source,
        full_length: header.tp_len.saturating_add(tag.len() as u32),
    };
    inbox.push(arrival, &[addresses, tag, rest]);
}
