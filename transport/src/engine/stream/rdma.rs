//! A byte stream over an RDMA connection, for what the NIC cannot do on the windows themselves.

use std::io::{self, Read, Write};

use genever_rdma::RdmaStream;

use super::byte_stream::ByteStream;
use crate::verbs::Pending;

pub(super) enum RdmaByteStream {
    Connecting(Pending<RdmaStream>),
    Open(Box<RdmaStream>),
}

impl RdmaByteStream {
    fn attempt(
        &mut self,
        call: impl FnOnce(&mut RdmaStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let Self::Open(stream) = self else { return Ok(0) };
        call(stream).or_else(|error| {
            if error.kind() == io::ErrorKind::WouldBlock { Ok(0) } else { Err(error) }
        })
    }
}

impl ByteStream for RdmaByteStream {
    fn is_ready(&mut self) -> io::Result<bool> {
        if let Self::Connecting(pending) = self {
            let Some(stream) = pending.poll() else { return Ok(false) };
            *self = Self::Open(Box::new(stream.map_err(io::Error::other)?));
        }
        Ok(true)
    }

    fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|stream| stream.write(bytes))
    }

    fn receive(&mut self, room: &mut [u8], _: &mut bool) -> io::Result<usize> {
        self.attempt(|stream| stream.read(room))
    }

    fn holds_bytes(&mut self) -> bool {
        self.attempt(|stream| stream.is_delivered().map(|delivered| usize::from(!delivered)))
            .is_ok_and(|held| held > 0)
    }
}
