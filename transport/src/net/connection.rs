//! One end of a connection for messages, on either network.

use std::sync::Arc;

use genever_telemetry::trace::Moment;

use super::rdma::{Receiving, Sending};
use super::shared::Direction;
use super::tcp::Messages;
use super::{Buffer, MAX_REQUESTS, Network};
use crate::error::{Error, Result};
use crate::socket::Handle;
use crate::topology::Device;

/// The tracks of a trace.
const SEND: &str = "net send";
const RECEIVE: &str = "net receive";

/// One end of a connection: it either sends or receives. Its calls return a request's id, which is
/// below [`MAX_REQUESTS`], or `None` for "not now".
pub struct Connection {
    end: End,
    watch: Watch,
    /// By request: its length, and for a trace when it was posted.
    posts: [(u64, Option<Moment>); MAX_REQUESTS],
}

/// What telemetry shows of an end.
pub(super) type Watch = Arc<genever_telemetry::Messages>;

pub(super) fn watch(link: &'static str, sends: bool, peer: Option<&Handle>) -> Watch {
    Arc::new(genever_telemetry::Messages::new(link, sends, peer.map(|peer| peer.address().ip())))
}

enum End {
    /// The network is kept so that later connections find its stripe threads.
    Tcp(Box<Messages>, #[expect(dead_code, reason = "only held")] Arc<Network>),
    /// With the peer's address.
    Sending(Sending, String),
    Receiving(Receiving),
}

impl Connection {
    fn new(end: End, watch: Watch) -> Self {
        Self { end, watch, posts: [(0, None); _] }
    }

    pub(super) fn over_tcp(messages: Messages, network: Arc<Network>, watch: Watch) -> Self {
        Self::new(End::Tcp(Box::new(messages), network), watch)
    }

    pub(super) fn sending(sender: Sending, peer: &Handle) -> Self {
        let end = End::Sending(sender, peer.address().ip().to_string());
        Self::new(end, watch("verbs", true, Some(peer)))
    }

    pub(super) fn receiving(receiver: Receiving) -> Self {
        Self::new(End::Receiving(receiver), watch("verbs", false, None))
    }

    /// The device with which this end's memory must be registered. It is `asked` unless the port was chosen by
    /// the peer's subnet.
    pub fn device(&self, asked: &Device) -> Device {
        match &self.end {
            End::Tcp(..) => asked.clone(),
            End::Sending(sender, _) => asked.with_nic(&sender.nic),
            End::Receiving(receiver) => asked.with_nic(&receiver.nic),
        }
    }

    fn count_post(&mut self, request: usize, length: usize) {
        self.watch.posted.add(1);
        self.posts[request] = (length as u64, Moment::now());
    }

    /// Sends a message, into the buffer with its tag.
    ///
    /// # Safety
    /// The bytes must stay valid until the request is done or the connection dropped.
    pub unsafe fn send(&mut self, message: Buffer) -> Result<Option<usize>> {
        let length = message.len;
        let request = match &mut self.end {
            // SAFETY: passed on to the caller.
            End::Tcp(tcp, _) if tcp.direction() == Direction::Send => unsafe {
                tcp.post(message.address, message.len)
            },
            End::Sending(sender, _) => sender.send(message),
            _ => Err(Error::Usage("a receiving connection cannot send".to_owned())),
        }?;
        Ok(request.inspect(|&request| self.count_post(request, length)))
    }

    /// Posts a group of buffers as one request.
    ///
    /// # Safety
    /// As for [`Connection::send`], and the bytes must be writable.
    pub unsafe fn receive(&mut self, buffers: &[Buffer]) -> Result<Option<usize>> {
        let request = match (&mut self.end, buffers) {
            (End::Receiving(receiver), _) => receiver.receive(buffers),
            // SAFETY: passed on to the caller.
            (End::Tcp(tcp, _), [one]) if tcp.direction() == Direction::Receive => unsafe {
                tcp.post(one.address, one.len)
            },
            (End::Tcp(tcp, _), _) if tcp.direction() == Direction::Receive => {
                Err(Error::Usage(format!("a receive takes 1 buffer, not {}", buffers.len())))
            }
            _ => Err(Error::Usage("a sending connection cannot receive".to_owned())),
        }?;
        let length = buffers.iter().map(|buffer| buffer.len).sum();
        Ok(request.inspect(|&request| self.count_post(request, length)))
    }

    /// Makes received bytes visible to their GPU. Here `None` means that nothing is needed.
    pub fn flush(&mut self, buffers: &[Buffer]) -> Result<Option<usize>> {
        let End::Receiving(receiver) = &mut self.end else { return Ok(None) };
        receiver.flush(buffers)
    }

    /// Whether the request is done. If so, `report` gets the size of each of its messages, and its id
    /// is free.
    pub fn test(&mut self, request: usize, report: impl FnOnce(&[usize])) -> Result<bool> {
        let (watch, (length, posted_at)) = (&self.watch, self.posts[request]);
        let finish = |name, sizes: &[usize]| {
            // A flush has no sizes.
            if !sizes.is_empty() {
                let bytes = sizes.iter().sum::<usize>() as u64;
                watch.completed.add(1);
                watch.bytes.add(bytes);
                posted_at.inspect(|start| start.until_now(name, Some(bytes)));
            }
            report(sizes);
        };
        let done = match &mut self.end {
            End::Tcp(tcp, _) => {
                let name = if tcp.direction() == Direction::Send { SEND } else { RECEIVE };
                let done = tcp.test(request).map(|size| size.map(|size| finish(name, &[size])));
                let (progress, bytes) = tcp.under_way().unwrap_or_default();
                watch.under_way.set(progress);
                watch.oldest_bytes.set(bytes as u64);
                done
            }
            End::Sending(sender, _) => {
                let size = sender.test(request);
                // A send is posted only once its receive is, so each one has begun.
                watch.under_way.set((size == Ok(None)).into());
                watch.oldest_bytes.set(length);
                size.map(|size| size.map(|size| finish(SEND, &[size])))
            }
            End::Receiving(receiver) => {
                receiver.test(request).map(|sizes| sizes.map(|sizes| finish(RECEIVE, &sizes)))
            }
        };
        done.map(|done| done.is_some()).inspect_err(|_| watch.failed.set(1))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let (link, peer) = match &self.end {
            End::Tcp(tcp, _) if tcp.direction() == Direction::Send => ("tcp", tcp.peer()),
            End::Sending(_, peer) => ("verbs", peer.as_str()),
            _ => return,
        };
        let (messages, bytes) = (self.watch.completed.get(), self.watch.bytes.get());
        if messages > 0 {
            tracing::info!("sent {messages} messages and {bytes} bytes over {link} to {peer}");
        }
    }
}
