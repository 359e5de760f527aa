//! A path's *probe*: a connection of its own, which shows whether the path works.
//!
//! The dialler sends a heartbeat at every tick, and sees whether the peer's host acknowledges it. That host does
//! so for a stopped process too. The first heartbeat and every eighth fill a packet, which tests the MTU.
//!
//! The other end sends *notices* of 16 bytes. It *answers* the greeting and each full packet with a packet full
//! of empty ones. Any other is the address of an interface that has lost its carrier, and so comes over the paths
//! that are left.
//!
//! An answer's first byte has a packet of its own. A stopped process sends neither packet, so a byte that stays
//! alone shows that long packets are lost on the way back.

use std::io::{self, ErrorKind, IoSlice};
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use arrayvec::ArrayVec;
use rustix::net::{MMsgHdr, SendAncillaryBuffer, SendFlags};
use socket2::Socket;

use super::Route;
use super::addresses::octets;
use super::health::Outage;
use crate::runtime::Subscription;
use crate::socket::tcp_info::TcpInfo;
use crate::socket::{Dial, Handle, Purpose, notice_silence, receive_some, send_some};

pub(super) const TICK: Duration = Duration::from_millis(250);
/// A path is down after this many ticks without an acknowledgement. Linux has sent a lost packet twice more by then.
pub(super) const SILENT_TICKS: u32 = 4;
const TICKS_BETWEEN_FULL_PACKETS: u32 = 8;
const NOTICE_BYTES: usize = 16;
/// The other end takes this many bytes between two ticks for a full packet.
const FULL_PACKET_BYTES: usize = 256;
/// More than a jumbo frame.
static ZEROS: [u8; 16 << 10] = [0; _];
/// The other end forgets a probe after this much silence.
const HELD_TIMEOUT: Duration = Duration::from_secs(60);

/// Why a probe has ended.
#[derive(Debug)]
pub(super) enum ProbeEnd {
    /// The peer's host has closed or refused it. That says nothing against the path.
    Closed(io::Error),
    Failed(Outage),
}

impl From<io::Error> for ProbeEnd {
    fn from(error: io::Error) -> Self {
        use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        match error.kind() {
            ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof => Self::Closed(error),
            _ => Self::Failed(Outage::Error(error.to_string())),
        }
    }
}

/// Cuts what the other end sends into notices.
#[derive(Debug, Default)]
pub(crate) struct NoticeReader {
    partial: ArrayVec<u8, NOTICE_BYTES>,
    /// Whether a whole notice has come.
    pub has_answer: bool,
}

impl NoticeReader {
    /// Adds the addresses that have lost their carrier to `lost`.
    pub fn read(&mut self, bytes: &[u8], lost: &mut Vec<IpAddr>) {
        for &byte in bytes {
            self.partial.push(byte);
            if self.partial.is_full() {
                let notice = self.partial.take().into_inner().ok().filter(|it| *it != [0; _]);
                lost.extend(notice.map(|it| Ipv6Addr::from(it).to_canonical()));
                self.has_answer = true;
            }
        }
    }

    /// Returns true if a notice has begun and not ended.
    pub fn is_within_notice(&self) -> bool {
        !self.partial.is_empty()
    }
}

/// The dialling end.
pub(super) struct Probe {
    dial: Dial,
    subscription: Subscription,
    is_connected: bool,
    notices: NoticeReader,
    ticks: u32,
    silent_ticks: u32,
    /// For how many ticks the rest of a notice has been missing, though the heartbeats are acknowledged.
    missing_ticks: u32,
    acknowledged: u64,
    /// The length of the first heartbeat.
    first_length: u64,
    has_delivered: bool,
}

impl Probe {
    /// Without a route, it goes where the routing table leads.
    pub fn start(
        handle: &Handle,
        route: Option<&Route>,
        subscription: &Subscription,
    ) -> io::Result<Self> {
        let dial = Dial::start(handle, route, handle.hello(Purpose::Path, 0, 0))?;
        // Linux must not go on sending into a dead path after the probe is dropped.
        dial.socket.set_linger(Some(Duration::ZERO))?;
        subscription.add(&dial.socket).map_err(io::Error::other)?;
        Ok(Self {
            dial,
            subscription: subscription.clone(),
            is_connected: false,
            notices: NoticeReader::default(),
            ticks: 0,
            silent_ticks: 0,
            missing_ticks: 0,
            acknowledged: 0,
            first_length: u64::MAX,
            has_delivered: false,
        })
    }

    /// Goes on until the socket must wait, and adds the peer's addresses that have lost their carrier to `lost`.
    pub fn poll(&mut self, lost: &mut Vec<IpAddr>) -> Result<(), ProbeEnd> {
        if !self.is_connected {
            if !self.dial.poll()? {
                return Ok(());
            }
            (self.is_connected, self.silent_ticks) = (true, 0);
            let heartbeat = full_packet(&self.dial.socket);
            self.first_length = heartbeat.len() as u64;
            send_some(&self.dial.socket, &[IoSlice::new(heartbeat)])?;
        }
        let mut bytes = [0; 2048];
        while let received @ 1.. = receive_some(&self.dial.socket, &mut bytes)? {
            self.notices.read(&bytes[..received], lost);
            self.missing_ticks = 0;
        }
        if !self.has_delivered {
            self.has_delivered = TcpInfo::read(&self.dial.socket).acknowledged > self.first_length;
        }
        Ok(())
    }

    /// Returns true if the peer's host has acknowledged a full packet, and none is known to be missing from it.
    pub fn has_delivered(&self) -> bool {
        self.has_delivered && !self.notices.is_within_notice()
    }

    /// Returns true if full packets have crossed the path both ways.
    pub fn has_crossed(&self) -> bool {
        self.has_delivered() && self.notices.has_answer
    }

    /// Checks the last heartbeats, and sends the next. Time counts in ticks, so that a pause of this process
    /// is not taken for silence.
    pub fn tick(&mut self) -> Result<(), ProbeEnd> {
        let (socket, info) = (&self.dial.socket, TcpInfo::read(&self.dial.socket));
        let has_moved =
            std::mem::replace(&mut self.acknowledged, info.acknowledged) != info.acknowledged;
        let is_heard = self.is_connected && (has_moved || info.waits_for_reader);
        self.silent_ticks = if is_heard { 0 } else { self.silent_ticks + 1 };
        if self.silent_ticks >= SILENT_TICKS {
            let is_too_long = self.is_connected && !self.has_delivered;
            let outage = if is_too_long { Outage::Mtu(info.mtu) } else { Outage::Silence };
            return Err(ProbeEnd::Failed(outage));
        }
        self.missing_ticks += u32::from(is_heard && self.notices.is_within_notice());
        if self.missing_ticks >= SILENT_TICKS {
            return Err(ProbeEnd::Failed(Outage::Mtu(info.mtu)));
        }
        if self.is_connected {
            self.ticks += 1;
            let is_full = self.ticks.is_multiple_of(TICKS_BETWEEN_FULL_PACKETS);
            send_some(socket, &[IoSlice::new(if is_full { full_packet(socket) } else { &[0] })])?;
        }
        Ok(())
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.subscription.remove(&self.dial.socket);
    }
}

/// Returns enough empty notices to fill a packet of `socket`.
fn full_packet(socket: &Socket) -> &'static [u8] {
    let length = (TcpInfo::read(socket).segment as usize).next_multiple_of(NOTICE_BYTES);
    &ZEROS[..length.clamp(NOTICE_BYTES, ZEROS.len())]
}

/// The end that was dialled. Each method returns false if the probe has ended.
pub(super) struct HeldProbe(Socket);

impl HeldProbe {
    pub fn answer(socket: Socket) -> Option<Self> {
        notice_silence(&socket, HELD_TIMEOUT);
        let probe = Self(socket);
        probe.send_answer().then_some(probe)
    }

    /// Tells the dialler that the interface with this address has lost its carrier.
    pub fn report_loss(&self, address: IpAddr) -> bool {
        self.send(&octets(address))
    }

    /// Reads the heartbeats, and answers if a full packet is among them.
    pub fn read_heartbeats(&self) -> bool {
        receive_some(&self.0, &mut [0; ZEROS.len()])
            .is_ok_and(|received| received < FULL_PACKET_BYTES || self.send_answer())
    }

    /// One system call sends both packets, so that the process cannot be stopped between them.
    fn send_answer(&self) -> bool {
        let (first, rest) = ZEROS[..NOTICE_BYTES].split_at(1);
        let (full, first) = (full_packet(&self.0), [IoSlice::new(first)]);
        let rest = [rest, full].map(IoSlice::new);
        let [none, neither] = &mut <[SendAncillaryBuffer; 2]>::default();
        let mut packets = [MMsgHdr::new(&first, none), MMsgHdr::new(&rest, neither)];
        // `EOR` keeps Linux from joining them.
        let sent =
            rustix::net::sendmmsg(&self.0, &mut packets, SendFlags::EOR | SendFlags::NOSIGNAL);
        sent == Ok(packets.len())
            && packets.iter().map(MMsgHdr::bytes_sent).sum::<usize>() == NOTICE_BYTES + full.len()
    }

    fn send(&self, notices: &[u8]) -> bool {
        send_some(&self.0, &[IoSlice::new(notices)]).is_ok_and(|sent| sent == notices.len())
    }
}
