//! Hearing at once that one of this host's interfaces has lost its carrier.

use std::io;

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};
use socket2::Socket;

use crate::runtime::keep_from_children;

/// A netlink socket that becomes readable when any interface changes.
pub(super) struct CarrierWatch {
    pub socket: Socket,
}

impl CarrierWatch {
    pub fn new() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let open =
            || rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None);
        let socket = keep_from_children(|| Ok(open()?.into()))?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, libc::RTMGRP_LINK as u32))?;
        Ok(Self { socket })
    }

    /// If an interface has changed since the last call, returns the names of those that have a carrier.
    pub fn poll(&self) -> Option<Vec<String>> {
        let mut has_changed = false;
        // The messages are not parsed, since Linux drops some when many come at once.
        while let Ok(_) | Err(Errno::NOBUFS) =
            rustix::net::recv(&self.socket, &mut [0; 16], RecvFlags::empty())
        {
            has_changed = true;
        }
        let all = has_changed.then(if_addrs::get_if_addrs)?.ok()?;
        Some(all.into_iter().filter(if_addrs::Interface::is_oper_up).map(|it| it.name).collect())
    }
}
