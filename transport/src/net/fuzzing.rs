//! The net table's framing, what a sender keeps for sending again, and a stream that changes paths.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use super::replay::{Piece, ReplayBuffer};
use super::shared::Direction;
use super::stream::Stream;
use super::stripes::StripeThreads;
use super::tcp::Messages;
use crate::error::Error;
use crate::fuzzing::{Input, loopback};
use crate::socket::{Accepted, DialTarget, Listener, ListenerSlot, Purpose, ReconnectingSocket};

/// A receiver of one stream that never dials, and the socket that feeds it.
fn receiver() -> (Messages, Socket) {
    static THREADS: LazyLock<Arc<StripeThreads>> =
        LazyLock::new(|| StripeThreads::new(1).unwrap().into());
    let (mut ours, socket) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
    let (listener, mut receiver) = (
        ListenerSlot::new(&loopback().0).unwrap(),
        Stream::incoming(ReconnectingSocket::accepting(None), 0),
    );
    let hello = listener.handle().hello(Purpose::Messages, 1, 0);
    ours.write_all(&listener.handle().to_bytes()).unwrap();
    receiver.socket.accept(Accepted { hello, socket, descriptor: None }).unwrap();
    receiver.reconnect(&|_| {}).unwrap();
    let (threads, peer) = (THREADS.clone(), "the fuzzer".to_owned());
    (Messages::new(threads, Direction::Receive, peer, listener, vec![receiver]).unwrap(), ours)
}

pub(crate) fn receiver_hears_anything(mut input: Input) {
    const UNTOUCHED: u8 = 0xa5;
    let (chunk, room) = (16 + input.below(256), input.below(12_000));
    let mut buffer = vec![UNTOUCHED; room + 16];
    let (mut messages, mut socket) = receiver();
    let (mut unsent, total) = (input.0.chunks(chunk), input.0.len());
    loop {
        buffer.fill(UNTOUCHED);
        // SAFETY: the buffer outlives `messages`.
        let id = unsafe { messages.post(buffer.as_mut_ptr() as u64, room) }.unwrap().unwrap();
        let mut outcome = messages.test(id);
        while let Some(bytes) =
            outcome.as_ref().is_ok_and(Option::is_none).then(|| unsent.next()).flatten()
        {
            socket.write_all(bytes).unwrap();
            outcome = messages.test(id);
        }

        let header = input.take(4).try_into().ok().map(u32::from_le_bytes);
        let size = header.map(|header| header as usize % (1 << 31));
        let body = input.take(size.filter(|&size| size <= room).unwrap_or(0));
        assert!(
            buffer.starts_with(body) && buffer[body.len()..].iter().all(|&byte| byte == UNTOUCHED)
        );
        match size {
            Some(size) if size > room => return assert!(matches!(outcome, Err(Error::Usage(_)))),
            Some(size) if size == body.len() => assert_eq!(outcome, Ok(Some(size))),
            _ => return assert_eq!(outcome, Ok(None)),
        }
        let mut count = [0; 8];
        assert_eq!(socket.read(&mut count).is_ok(), header >= Some(1 << 31));
        let count = u64::from_le_bytes(count) as usize;
        assert!(count == 0 || (total - input.0.len()..=total).contains(&count));
    }
}

pub(crate) fn replay_buffer_keeps_the_stream(mut input: Input) {
    let (mut replay, mut stream, mut acknowledged) = (ReplayBuffer::new(64), Vec::new(), 0);
    // Each lent buffer with its end in the stream. It is freed when it is released.
    let lent = RefCell::new(Vec::<(usize, Option<Vec<u8>>)>::new());
    while !input.is_empty() {
        let (action, amount) = (input.below(5), input.below(64));
        let bytes: Vec<_> =
            (stream.len()..=stream.len() + amount).map(|at| (at % 251) as u8).collect();
        match action {
            0 => {
                replay.copy(&bytes[..amount]);
                stream.extend(&bytes[..amount]);
            }
            1 => {
                let (address, length, request) =
                    (bytes.as_ptr() as u64, bytes.len(), lent.borrow().len());
                // SAFETY: the bytes are kept until they are released.
                unsafe { replay.lend(Piece { address, length, request }) };
                stream.extend(&bytes);
                lent.borrow_mut().push((stream.len(), Some(bytes)));
            }
            2 => replay.sent = (replay.sent + 3 * amount as u64).min(replay.end),
            // A count, or a resume token after a break, which may both be wrong.
            _ => {
                let position = (acknowledged + 4 * amount + input.below(4)).saturating_sub(8);
                let release =
                    |request: usize| assert!(lent.borrow_mut()[request].1.take().is_some());
                let is_valid = (acknowledged..=stream.len()).contains(&position);
                assert_eq!(replay.acknowledge(position as u64, &release), is_valid);
                acknowledged = if is_valid { position } else { acknowledged };
                replay.sent = if action == 3 { replay.sent } else { 0 }.max(acknowledged as u64);
            }
        }
        assert!(lent.borrow().iter().all(|(end, bytes)| bytes.is_none() == (*end <= acknowledged)));
        let (runs, rest) = (replay.unsent(), &stream[replay.sent as usize..]);
        let unsent: Vec<u8> = runs.iter().flat_map(|run| run.iter().copied()).collect();
        assert!(if runs.is_full() {
            rest.starts_with(&unsent) && !unsent.is_empty()
        } else {
            rest == unsent
        });
    }
}

/// Both ends of a stream over loopback connections, which reach the receiver late and in any order.
struct MovingStream {
    sender: Stream,
    receiver: Stream,
    listener: Listener,
    arrivals: Vec<Accepted>,
    /// How many bytes the sender has been given, and how many have come out of the receiver.
    written: usize,
    read: usize,
}

impl MovingStream {
    const TIMEOUT: Duration = Duration::from_secs(30);

    fn new() -> Self {
        let listener = Listener::new(&loopback().0).unwrap();
        let handle = listener.handle();
        let target = DialTarget { handle, purpose: Purpose::Messages, from: 1, number: 0 };
        Self {
            sender: Stream::outgoing(
                ReconnectingSocket::dialling(target, Self::TIMEOUT),
                0,
                handle,
            ),
            receiver: Stream::incoming(ReconnectingSocket::accepting(None), 0),
            listener,
            arrivals: Vec::new(),
            written: 0,
            read: 0,
        }
    }

    fn bytes(start: usize, length: usize) -> Vec<u8> {
        (start..start + length).map(|at| (at % 251) as u8).collect()
    }

    fn acknowledged(&self) -> usize {
        self.sender.replay.as_ref().unwrap().acknowledged as usize
    }

    fn run_sender(&mut self) {
        self.sender.read_acks(&|_| {}).unwrap();
        self.sender.reconnect(&|_| {}).unwrap();
        self.sender.send(None).unwrap();
        assert!(self.acknowledged() <= self.read, "bytes count as received before they are");
        self.arrivals.extend(self.listener.poll().unwrap());
    }

    fn run_receiver(&mut self, room: usize) {
        let mut bytes = vec![0; room];
        let received = self.receiver.receive(&mut bytes).unwrap();
        assert_eq!(bytes[..received], Self::bytes(self.read, received));
        self.read += received;
    }

    fn admit(&mut self, arrival: usize) {
        self.receiver.socket.accept(self.arrivals.remove(arrival)).unwrap();
        self.receiver.reconnect(&|_| {}).unwrap();
    }

    /// Ends the sender's connection as the monitor of paths does.
    fn begin_move(&self) {
        if let Some(socket) = self.sender.socket.socket() {
            let _ = socket.set_linger(Some(Duration::ZERO));
            let _ = socket.shutdown(std::net::Shutdown::Read);
        }
    }
}

pub(crate) fn a_stream_outlives_moves(mut input: Input) {
    let (mut stream, mut input) = (MovingStream::new(), Input(input.take(200)));
    // Each attempt that is cut short doubles the pause before the next.
    let mut interruptions = 0..2;
    while !input.is_empty() {
        match (input.below(8), input.below(256)) {
            (0, length) => {
                let bytes = MovingStream::bytes(stream.written, length);
                stream.sender.replay.as_mut().unwrap().copy(&bytes);
                stream.written += length;
            }
            (1, room) => stream.run_receiver(1 + room),
            (2, _) => stream.receiver.acknowledge().unwrap(),
            (3, at) if !stream.arrivals.is_empty() => stream.admit(at % stream.arrivals.len()),
            (4, _) if stream.sender.socket.is_open() || interruptions.next().is_some() => {
                stream.begin_move();
            }
            _ => stream.run_sender(),
        }
    }
    let start = Instant::now();
    while stream.acknowledged() < stream.written {
        assert!(start.elapsed() < MovingStream::TIMEOUT, "it hangs");
        stream.run_sender();
        // The latest comes first, so the others are stale.
        (0..stream.arrivals.len()).rev().for_each(|arrival| stream.admit(arrival));
        stream.run_receiver(4096);
        stream.receiver.acknowledge().unwrap();
    }
    assert_eq!(stream.read, stream.written);
    // A reset leaves no port waiting.
    stream.begin_move();
}
