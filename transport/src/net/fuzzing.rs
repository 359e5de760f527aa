//! The net table's framing, and what a sender keeps for sending again.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::sync::{Arc, LazyLock};

use socket2::{Domain, Socket, Type};

use super::replay::{Piece, ReplayBuffer};
use super::shared::Direction;
use super::stream::Stream;
use super::stripes::StripeThreads;
use super::tcp::Messages;
use crate::error::Error;
use crate::fuzzing::{Input, loopback};
use crate::socket::{Accepted, ListenerSlot, Purpose, ReconnectingSocket};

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
