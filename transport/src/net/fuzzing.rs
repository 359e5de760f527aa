//! The net table's framing, and what a sender keeps for sending again.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::sync::{Arc, LazyLock};

use socket2::{Domain, Socket, Type};

use super::backlog::{Backlog, Piece};
use super::flow::Flow;
use super::minder::Minder;
use super::progress::Direction;
use super::tcp::Messages;
use super::workers::Workers;
use crate::error::Error;
use crate::fuzzing::{Input, loopback};
use crate::rendezvous::{Arrival, Listener, Purpose};
use crate::stream::Line;

/// A receiver of one stream that never dials, and the socket that feeds it.
fn receiver() -> (Messages, Socket) {
    static THREADS: LazyLock<(Arc<Workers>, Arc<Minder>)> =
        LazyLock::new(|| (Workers::new(1).unwrap().into(), Minder::new().unwrap().into()));
    let (mut ours, socket) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
    let (listener, mut flow) =
        (Listener::new(&loopback().0).unwrap(), Flow::incoming(Line::awaited(None), 0));
    let hello = listener.handle().hello(Purpose::Messages, 1, 0);
    ours.write_all(&listener.handle().to_bytes()).unwrap();
    flow.line.answer(Arrival { hello, socket, descriptor: None }).unwrap();
    flow.mend(&|_| {}).unwrap();
    let ((workers, minder), peer) = (THREADS.clone(), "the fuzzer".to_owned());
    (Messages::new(workers, minder, Direction::Receive, peer, listener, vec![flow]).unwrap(), ours)
}

pub(crate) fn receiver_hears_anything(mut input: Input) {
    const UNTOUCHED: u8 = 0xa5;
    let (gulp, room) = (16 + input.below(256), input.below(12_000));
    let mut buffer = vec![UNTOUCHED; room + 16];
    let (mut messages, mut socket) = receiver();
    let (mut unsent, total) = (input.0.chunks(gulp), input.0.len());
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

pub(crate) fn backlog_keeps_the_stream(mut input: Input) {
    let (mut backlog, mut stream, mut acknowledged) = (Backlog::new(64), Vec::new(), 0);
    // Each lent buffer with its end in the stream. It is freed when it is released.
    let lent = RefCell::new(Vec::<(usize, Option<Vec<u8>>)>::new());
    while !input.is_empty() {
        let (action, amount) = (input.below(5), input.below(64));
        let bytes: Vec<_> =
            (stream.len()..=stream.len() + amount).map(|at| (at % 251) as u8).collect();
        match action {
            0 => {
                backlog.copy(&bytes[..amount]);
                stream.extend(&bytes[..amount]);
            }
            1 => {
                let (address, length, request) =
                    (bytes.as_ptr() as u64, bytes.len(), lent.borrow().len());
                // SAFETY: the bytes are kept until they are released.
                unsafe { backlog.lend(Piece { address, length, request }) };
                stream.extend(&bytes);
                lent.borrow_mut().push((stream.len(), Some(bytes)));
            }
            2 => backlog.sent = (backlog.sent + 3 * amount as u64).min(backlog.end),
            // A count, or a note after a break, which may both be wrong.
            _ => {
                let position = (acknowledged + 4 * amount + input.below(4)).saturating_sub(8);
                let release =
                    |request: usize| assert!(lent.borrow_mut()[request].1.take().is_some());
                let is_valid = (acknowledged..=stream.len()).contains(&position);
                assert_eq!(backlog.acknowledge(position as u64, &release), is_valid);
                acknowledged = if is_valid { position } else { acknowledged };
                backlog.sent = if action == 3 { backlog.sent } else { 0 }.max(acknowledged as u64);
            }
        }
        assert!(lent.borrow().iter().all(|(end, bytes)| bytes.is_none() == (*end <= acknowledged)));
        let (runs, rest) = (backlog.unsent(), &stream[backlog.sent as usize..]);
        let unsent: Vec<u8> = runs.iter().flat_map(|run| run.iter().copied()).collect();
        assert!(if runs.is_full() {
            rest.starts_with(&unsent) && !unsent.is_empty()
        } else {
            rest == unsent
        });
    }
}
