//! Emptying a send ring into its socket.
//!
//! One `sendmmsg` takes many packets from where they lie. Neighbouring datagrams of one length and destination
//! form a *train*: one message, which Linux or the NIC cuts up again (`UDP_SEGMENT`, or GSO).

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering;

use genever_kernels::port::Address;
use socket2::{SockAddr, Socket};

use crate::counters::Counters;
use crate::memory::QueueMemory;
use crate::socket::blank;
use crate::{DeviceHandle, Error, Result, address};

/// The most packets in one call, which is also the most that older kernels take in a train.
const BATCH: usize = 64;
/// The longest UDP payload over IPv4.
const MAX_TRAIN_BYTES: usize = 65_507;

/// Packets that are sent as one message.
#[derive(Clone, Copy, Default)]
struct Train {
    to: Address,
    length: u32,
    count: usize,
}

/// The control message that gives a train's segment size.
#[repr(C)]
struct Segmenting {
    header: libc::cmsghdr,
    size: u16,
}

pub struct Outbox<'a> {
    shape: DeviceHandle,
    memory: &'a QueueMemory,
    counters: &'a Counters,
    is_udp: bool,
    /// The oldest packet that has not been sent.
    next: u64,
    /// Packets before this one are sent singly, because Linux has refused their train.
    single_until: u64,
}

impl<'a> Outbox<'a> {
    pub fn new(
        shape: DeviceHandle,
        memory: &'a QueueMemory,
        counters: &'a Counters,
        is_udp: bool,
    ) -> Self {
        Self { shape, memory, counters, is_udp, next: 0, single_until: 0 }
    }

    fn is_published(&self, index: u64) -> bool {
        // The acquire pairs with the sender's release.
        self.memory.sequence(index).load(Ordering::Acquire) == index + 1
    }

    pub fn is_empty(&self) -> bool {
        !self.is_published(self.next)
    }

    /// Counts the packets in the ring, including those behind a slot whose sender has been aborted.
    pub fn unsent(&self) -> usize {
        let slots = self.next..self.next + u64::from(self.shape.send_slots);
        slots.filter(|&index| self.is_published(index)).count()
    }

    /// Returns packet `index` as a train of one, if it is there. Its header is read once, and checked.
    fn peek(&self, index: u64) -> Result<Option<Train>> {
        if !self.is_published(index) {
            return Ok(None);
        }
        let slot = self.memory.outgoing(index);
        // SAFETY: the slot lies in the ring, and any bytes are valid for these fields.
        let (to, length) = unsafe {
            ((&raw const (*slot).peer).read_volatile(), (&raw const (*slot).length).read_volatile())
        };
        if length > self.shape.max_bytes {
            return Err(Error::Usage(format!(
                "a kernel has overwritten the send ring: packet {index} claims {length} bytes"
            )));
        }
        Ok(Some(Train { to, length, count: 1 }))
    }

    fn may_join(&self, train: &Train, packet: &Train) -> bool {
        self.is_udp
            && self.next >= self.single_until
            && (train.to, train.length) == (packet.to, packet.length)
            && (1..=MAX_TRAIN_BYTES).contains(&((train.count + 1) * train.length as usize))
    }

    /// Sends one batch. Returns false if there was nothing to send, or no room in the socket.
    pub fn send(&mut self, socket: &Socket) -> Result<bool> {
        if self.is_empty() {
            return Ok(false);
        }
        let mut payloads = [blank::<libc::iovec>(); BATCH];
        let mut trains = [Train::default(); BATCH];
        let (mut packets, mut messages) = (0, 0);
        while packets < BATCH
            && let Some(packet) = self.peek(self.next + packets as u64)?
        {
            let bytes = self.memory.outgoing(self.next + packets as u64).wrapping_add(1);
            payloads[packets] = libc::iovec { iov_base: bytes.cast(), iov_len: packet.length as _ };
            packets += 1;
            match trains[..messages].last_mut() {
                Some(train) if self.may_join(train, &packet) => train.count += 1,
                _ => {
                    trains[messages] = packet;
                    messages += 1;
                }
            }
        }
        match self.transmit(socket, &trains[..messages], &mut payloads) {
            Ok(sent) => {
                for train in &trains[..sent] {
                    self.counters.sent.add(train.count as u64);
                    self.counters.sent_bytes.add(train.count as u64 * u64::from(train.length));
                    self.advance(train.count);
                }
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            // Linux takes no train of datagrams that exceed the MTU, nor one for some devices.
            Err(_) if trains[0].count > 1 => self.single_until = self.next + packets as u64,
            // A packet's destination or content must not fail the port.
            Err(error) => {
                self.counters.note(&error);
                self.counters.send_errors.add(1);
                self.advance(1);
            }
        }
        Ok(true)
    }

    fn advance(&mut self, packets: usize) {
        self.next += packets as u64;
        self.memory.sent().store(self.next, Ordering::Release);
    }

    /// Returns how many trains Linux took, or its reason to refuse the first.
    fn transmit(
        &self,
        socket: &Socket,
        trains: &[Train],
        payloads: &mut [libc::iovec],
    ) -> io::Result<usize> {
        let mut messages = [blank::<libc::mmsghdr>(); BATCH];
        let mut names = [const { None::<SockAddr> }; BATCH];
        let mut controls = [const { None::<Segmenting> }; BATCH];
        let mut payload = payloads.as_mut_ptr();
        let places = messages.iter_mut().zip(&mut names).zip(&mut controls);
        for (train, ((message, name), control)) in trains.iter().zip(places) {
            let message = &mut message.msg_hdr;
            message.msg_iov = payload;
            message.msg_iovlen = train.count;
            payload = payload.wrapping_add(train.count);
            if self.is_udp {
                let name = name.insert(address::for_sockets(train.to).into());
                message.msg_name = name.as_ptr().cast_mut().cast();
                message.msg_namelen = name.len();
            }
            if train.count > 1 {
                let header = libc::cmsghdr {
                    cmsg_len: size_of::<libc::cmsghdr>() + size_of::<u16>(),
                    cmsg_level: libc::IPPROTO_UDP,
                    cmsg_type: libc::UDP_SEGMENT,
                };
                let control = control.insert(Segmenting { header, size: train.length as u16 });
                message.msg_control = std::ptr::from_mut(control).cast();
                message.msg_controllen = size_of::<Segmenting>();
            }
        }
        let count = trains.len() as u32;
        // SAFETY: the messages point to the arrays above, and to checked ranges of the send ring.
        let sent = unsafe { libc::sendmmsg(socket.as_raw_fd(), messages.as_mut_ptr(), count, 0) };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }
}
