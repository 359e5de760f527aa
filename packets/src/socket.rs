//! What the sockets of both sources share: options, errors and the count of drops.

use std::fmt::Display;
use std::io;
use std::os::fd::AsRawFd;

use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Error, Result};

/// C structures for which all-zero bytes are a value.
pub trait Blank {}
impl Blank for libc::iovec {}
impl Blank for libc::mmsghdr {}

pub fn blank<T: Blank>() -> T {
    // SAFETY: the structures above hold only integers and raw pointers.
    unsafe { std::mem::zeroed() }
}

/// Turns a failed system call into an error that says what it was for.
pub fn failed<E: Into<io::Error>>(what: impl Display) -> impl FnOnce(E) -> Error {
    move |error| Error::System(format!("{what} failed: {}", error.into()))
}

/// Opens a socket that never blocks, and that no forked child holds.
pub fn open(domain: Domain, kind: Type) -> io::Result<Socket> {
    genever_fork::keep_from_children(|| Socket::new(domain, kind.nonblocking(), None))
}

pub fn interface_index(socket: &Socket, name: &str) -> Result<u32> {
    rustix::net::netdevice::name_to_index(socket, name)
        .map_err(|_| Error::Usage(format!("there is no interface {name:?}: see `ip link`")))
}

pub fn set_option<T: IntoBytes + Immutable>(
    socket: &Socket,
    level: i32,
    name: i32,
    value: T,
) -> io::Result<()> {
    let (bytes, length) = (value.as_bytes().as_ptr(), size_of::<T>() as u32);
    // SAFETY: the call reads `length` bytes, and no option that is set here holds a pointer.
    let status = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, bytes.cast(), length) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub fn option<T: FromBytes>(socket: &Socket, level: i32, name: i32) -> io::Result<T> {
    let (mut value, mut length) = (T::new_zeroed(), size_of::<T>() as u32);
    let output = (&raw mut value).cast();
    // SAFETY: the call writes at most `length` bytes, and any bytes are a `T`.
    let status = unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, output, &mut length) };
    if status == 0 { Ok(value) } else { Err(io::Error::last_os_error()) }
}

/// A queue's socket, and the packets that Linux has dropped at it.
pub struct CountedSocket {
    pub socket: Socket,
    pub is_udp: bool,
    drops: Mutex<u64>,
}

impl CountedSocket {
    /// Fails if Linux does not report the drops.
    pub fn new(socket: Socket, is_udp: bool) -> Result<Self> {
        let counted = Self { socket, is_udp, drops: Mutex::new(0) };
        counted.update(&mut counted.drops.lock()).map_err(failed("reading a socket's drops"))?;
        Ok(counted)
    }

    /// Linux's count has 32 bits, so this must be called before it has grown by more.
    pub fn drops(&self) -> u64 {
        let mut drops = self.drops.lock();
        // The call has worked on this socket before.
        let _ = self.update(&mut drops);
        *drops
    }

    fn update(&self, total: &mut u64) -> io::Result<()> {
        let added = if self.is_udp {
            let words: [u32; 9] = option(&self.socket, libc::SOL_SOCKET, libc::SO_MEMINFO)?;
            words[libc::SK_MEMINFO_DROPS as usize].wrapping_sub(*total as u32)
        } else {
            // Reading `tpacket_stats` resets them.
            let [_packets, drops]: [u32; 2] =
                option(&self.socket, libc::SOL_PACKET, libc::PACKET_STATISTICS)?;
            drops
        };
        *total += u64::from(added);
        Ok(())
    }
}
