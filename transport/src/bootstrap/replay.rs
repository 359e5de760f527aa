//! Delivering bootstrap messages once and in order across reconnections. It does no I/O itself.
//!
//! Messages are numbered from 1 and kept until they are acknowledged. A new connection starts with
//! all that are kept, and the receiver passes over those that it has had.

use std::collections::VecDeque;
use std::io;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::tree::Message;

/// This is far above the largest all-gather of the largest group.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// Precedes a message. With length 0 it acknowledges the messages up to `number`.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
struct Header {
    length: U32,
    number: U64,
}

#[derive(Debug, Default)]
pub(super) struct ReplayBuffer {
    /// The frames that were sent and are not yet acknowledged.
    kept: VecDeque<Vec<u8>>,
    acknowledged: u64,
    received: u64,
    input: Vec<u8>,
    /// What the current connection has yet to send.
    pub output: VecDeque<u8>,
}

impl ReplayBuffer {
    pub fn send(&mut self, message: &Message) {
        let bytes = postcard::to_stdvec(message).expect("messages serialise");
        let number = self.acknowledged + self.kept.len() as u64 + 1;
        let header = Header { length: (bytes.len() as u32).into(), number: number.into() };
        let frame = [header.as_bytes(), &bytes].concat();
        self.output.extend(&frame);
        self.kept.push_back(frame);
    }

    /// Whether the other end has every message.
    pub fn is_settled(&self) -> bool {
        self.kept.is_empty()
    }

    /// Starts over on a new connection.
    pub fn rewind(&mut self) {
        self.input.clear();
        self.output.clear();
        self.acknowledge();
        self.output.extend(self.kept.iter().flatten());
    }

    fn acknowledge(&mut self) {
        self.output.extend(Header { length: 0.into(), number: self.received.into() }.as_bytes());
    }

    /// Takes bytes from the connection, and adds the new messages among them to `messages`.
    pub fn receive(&mut self, bytes: &[u8], messages: &mut Vec<Message>) -> io::Result<()> {
        let garbled = |what: String| io::Error::new(io::ErrorKind::InvalidData, what);
        self.input.extend(bytes);
        let (mut unread, before) = (&self.input[..], self.received);
        while let Ok((header, rest)) = Header::read_from_prefix(unread) {
            let (length, number) = (header.length.get() as usize, header.number.get());
            if length > MAX_MESSAGE_BYTES {
                return Err(garbled(format!("it announced a message of {length} bytes")));
            }
            let Some((body, rest)) = rest.split_at_checked(length) else { break };
            unread = rest;
            if length == 0 {
                let count = number.saturating_sub(self.acknowledged);
                if count > self.kept.len() as u64 {
                    return Err(garbled(format!("it acknowledged the unsent message {number}")));
                }
                self.kept.drain(..count as usize);
                self.acknowledged += count;
            } else if number == self.received + 1 {
                messages.push(postcard::from_bytes(body).map_err(|it| garbled(it.to_string()))?);
                self.received = number;
            } else if number > self.received {
                return Err(garbled(format!("it sent message {number} after {}", self.received)));
            }
        }
        self.input.drain(..self.input.len() - unread.len());
        if self.received != before {
            self.acknowledge();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn carry(ends: &mut [ReplayBuffer; 2], got: &mut [Vec<Message>; 2], from: usize, most: usize) {
        let output = &mut ends[from].output;
        let bytes: Vec<_> = output.drain(..most.min(output.len())).collect();
        ends[1 - from].receive(&bytes, &mut got[1 - from]).unwrap();
    }

    proptest! {
        #[test]
        fn messages_arrive_once_wherever_connections_break(
            steps in prop::collection::vec((0..5, 0..2_usize, 0..60_usize), 0..200),
        ) {
            let mut ends: [ReplayBuffer; 2] = Default::default();
            let [mut sent, mut got]: [[Vec<Message>; 2]; 2] = Default::default();
            for (step, (action, side, amount)) in steps.into_iter().enumerate() {
                match action {
                    0 => ends.iter_mut().for_each(ReplayBuffer::rewind),
                    1 => {
                        let message = Message::Failed(format!("{step:amount$}"));
                        ends[side].send(&message);
                        sent[1 - side].push(message);
                    }
                    _ => carry(&mut ends, &mut got, side, amount),
                }
            }
            [0, 1, 0].into_iter().for_each(|side| carry(&mut ends, &mut got, side, usize::MAX));
            prop_assert_eq!(got, sent);
            prop_assert!(ends.iter().all(ReplayBuffer::is_settled));
        }
    }

    #[test]
    fn a_bad_header_is_refused_before_its_body() {
        let refusal = |length: u32, number: u64| {
            let header = Header { length: length.into(), number: number.into() };
            let bytes = [header.as_bytes(), &[0]].concat();
            ReplayBuffer::default().receive(&bytes, &mut Vec::new()).unwrap_err().to_string()
        };
        assert_eq!(refusal(u32::MAX, 1), "it announced a message of 4294967295 bytes");
        assert_eq!(refusal(0, 1), "it acknowledged the unsent message 1");
        assert_eq!(refusal(1, 2), "it sent message 2 after 0");
    }
}
