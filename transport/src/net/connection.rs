//! One end of a connection for messages, on either network.

use std::sync::Arc;

use genever_rdma::{Receiver, RequestId, Sender};

use super::tcp::{Direction, Messages};
use super::{Buffer, Network};
use crate::error::{Error, Result};
use crate::rendezvous::Handle;

/// One end of a connection: it either sends or receives. Its calls return a request's id, which is
/// below [`MAX_REQUESTS`](super::MAX_REQUESTS), or `None` for "not now".
pub struct Connection {
    end: End,
    messages: u64,
    bytes: u64,
}

enum End {
    /// The network is kept so that later connections find its workers.
    Tcp(Box<Messages>, #[expect(dead_code, reason = "only held")] Arc<Network>),
    /// With the peer's address.
    Sending(Box<Sender>, String),
    Receiving(Box<Receiver>),
}

impl Connection {
    fn new(end: End) -> Self {
        Self { end, messages: 0, bytes: 0 }
    }

    pub(super) fn over_tcp(messages: Messages, network: Arc<Network>) -> Self {
        Self::new(End::Tcp(Box::new(messages), network))
    }

    pub(super) fn sending(sender: Sender, peer: &Handle) -> Self {
        Self::new(End::Sending(Box::new(sender), peer.address().ip().to_string()))
    }

    pub(super) fn receiving(receiver: Receiver) -> Self {
        Self::new(End::Receiving(Box::new(receiver)))
    }

    /// Sends a message, into the buffer with its tag.
    ///
    /// # Safety
    /// The bytes must stay valid until the request is done or the connection dropped.
    pub unsafe fn send(&mut self, message: Buffer) -> Result<Option<usize>> {
        match &mut self.end {
            // SAFETY: passed on to the caller.
            End::Tcp(tcp, _) if tcp.direction() == Direction::Send => unsafe {
                tcp.post(message.address, message.len)
            },
            End::Sending(sender, _) => Ok(sender.send(message)?.map(|RequestId(id)| id)),
            _ => Err(Error::Usage("a receiving connection cannot send".to_owned())),
        }
    }

    /// Posts a group of buffers as one request.
    ///
    /// # Safety
    /// As for [`Connection::send`], and the bytes must be writable.
    pub unsafe fn receive(&mut self, buffers: &[Buffer]) -> Result<Option<usize>> {
        match (&mut self.end, buffers) {
            (End::Receiving(receiver), _) => Ok(receiver.receive(buffers)?.map(|RequestId(id)| id)),
            // SAFETY: passed on to the caller.
            (End::Tcp(tcp, _), [one]) if tcp.direction() == Direction::Receive => unsafe {
                tcp.post(one.address, one.len)
            },
            (End::Tcp(tcp, _), _) if tcp.direction() == Direction::Receive => {
                Err(Error::Usage(format!("a receive takes 1 buffer, not {}", buffers.len())))
            }
            _ => Err(Error::Usage("a sending connection cannot receive".to_owned())),
        }
    }

    /// Makes received bytes visible to their GPU. Here `None` means that nothing is needed.
    pub fn flush(&mut self, buffers: &[Buffer]) -> Result<Option<usize>> {
        let End::Receiving(receiver) = &mut self.end else { return Ok(None) };
        Ok(receiver.flush(buffers)?.map(|RequestId(id)| id))
    }

    /// Whether the request is done. If so, `report` gets the size of each of its messages, and its id
    /// is free.
    pub fn test(&mut self, request: usize, report: impl FnOnce(&[usize])) -> Result<bool> {
        let size = match &mut self.end {
            End::Tcp(tcp, _) => tcp.test(request)?,
            End::Sending(sender, _) => sender.test(RequestId(request))?,
            End::Receiving(receiver) => {
                return Ok(receiver.test(RequestId(request))?.map(report).is_some());
            }
        };
        let Some(size) = size else { return Ok(false) };
        self.messages += 1;
        self.bytes += size as u64;
        report(&[size]);
        Ok(true)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let (link, peer) = match &self.end {
            End::Tcp(tcp, _) if tcp.direction() == Direction::Send => ("tcp", tcp.peer()),
            End::Sending(_, peer) => ("verbs", peer.as_str()),
            _ => return,
        };
        if self.messages > 0 {
            log::info!(
                "sent {} messages and {} bytes over {link} to {peer}",
                self.messages,
                self.bytes
            );
        }
    }
}
