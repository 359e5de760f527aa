//! A wire over an RDMA connection, for what the NIC cannot do on the windows themselves.

use std::io::{self, Read, Write};

use genever_rdma::Pipe;

use super::wire::Wire;
use crate::verbs::Pending;

pub(super) enum RdmaPipe {
    Connecting(Pending<Pipe>),
    Open(Box<Pipe>),
}

impl RdmaPipe {
    fn attempt(&mut self, call: impl FnOnce(&mut Pipe) -> io::Result<usize>) -> io::Result<usize> {
        let Self::Open(pipe) = self else { return Ok(0) };
        call(pipe).or_else(|error| {
            if error.kind() == io::ErrorKind::WouldBlock { Ok(0) } else { Err(error) }
        })
    }
}

impl Wire for RdmaPipe {
    fn is_ready(&mut self) -> io::Result<bool> {
        if let Self::Connecting(pending) = self {
            let Some(pipe) = pending.poll() else { return Ok(false) };
            *self = Self::Open(Box::new(pipe.map_err(io::Error::other)?));
        }
        Ok(true)
    }

    fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|pipe| pipe.write(bytes))
    }

    fn receive(&mut self, room: &mut [u8], _: &mut bool) -> io::Result<usize> {
        self.attempt(|pipe| pipe.read(room))
    }

    fn holds_bytes(&mut self) -> bool {
        self.attempt(|pipe| pipe.is_delivered().map(|delivered| usize::from(!delivered)))
            .is_ok_and(|held| held > 0)
    }
}
