//! Sending numbered datagrams.
//!
//! A datagram's first 8-byte word is its *tag*, which is its scrambled number. Each further word exceeds the one
//! before it by [`STEP`], and the last may be cut short.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{LOOPBACK, STALL_TIMEOUT};

pub const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
const SCRAMBLE: u64 = 0xd6e8_feb8_6659_fd93;

fn fill(datagram: &mut [u8], mut word: u64) {
    let (words, rest) = datagram.as_chunks_mut();
    for bytes in words {
        *bytes = word.to_le_bytes();
        word = word.wrapping_add(STEP);
    }
    rest.copy_from_slice(&word.to_le_bytes()[..rest.len()]);
}

/// What a receiver has checked, in the order of the kernel's totals.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub packets: u64,
    pub wrong: u64,
    /// The sum of the tags, which shows a datagram that has come in another's place.
    pub tags: u64,
}

impl Totals {
    /// Checks every byte of a datagram that should have `bytes`.
    pub fn check(&mut self, datagram: &[u8], bytes: usize) {
        let (words, rest) = datagram.as_chunks();
        let tag = words.first().map_or(0, |&word| u64::from_le_bytes(word));
        let (mut expected, mut difference) = (tag, 0);
        for &word in words {
            difference |= u64::from_le_bytes(word) ^ expected;
            expected = expected.wrapping_add(STEP);
        }
        let is_right =
            datagram.len() == bytes && difference == 0 && expected.to_le_bytes().starts_with(rest);
        *self = self.plus(Self { packets: 1, wrong: (!is_right).into(), tags: tag });
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            packets: self.packets + other.packets,
            wrong: self.wrong + other.wrong,
            tags: self.tags.wrapping_add(other.tags),
        }
    }
}

/// How a flow keeps from outrunning its receiver.
#[derive(Clone, Copy)]
pub struct Pace {
    /// The datagrams of one call, which Linux cuts apart (GSO).
    pub train: u64,
    /// The most datagrams that may be on their way.
    window: u64,
    /// If set, datagrams go at this rate, and the window does not hold.
    pub per_second: Option<f64>,
}

impl Pace {
    /// As fast as possible, with no more on their way than fit in a socket's buffer and in a ring.
    pub fn lossless(bytes: usize, socket_bytes: usize, slots: u32) -> Self {
        // Linux may charge a datagram twice its length, and its bookkeeping.
        let window = (socket_bytes / (2 * bytes + 1024)).clamp(1, slots as usize) as u64;
        let train = (65_507 / bytes as u64).min(64).min(window.div_ceil(2));
        Self { train, window, per_second: None }
    }
}

/// A socket that sends to one address.
pub struct Flow {
    socket: UdpSocket,
    bytes: usize,
    buffer: Vec<u8>,
    first_number: u64,
    /// What the receiver should find.
    pub sent: Totals,
}

impl Flow {
    /// Flows with different ids send different numbers.
    pub fn new(id: usize, to: SocketAddr, bytes: usize) -> Result<Self> {
        let socket = UdpSocket::bind(LOOPBACK).context("binding a socket on loopback")?;
        socket.connect(to)?;
        let (level, size) = (libc::IPPROTO_UDP, bytes as i32);
        // SAFETY: the call reads the four bytes of `size`.
        let status = unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                level,
                libc::UDP_SEGMENT,
                (&raw const size).cast(),
                4,
            )
        };
        ensure!(status == 0, "setting UDP_SEGMENT failed: {}", std::io::Error::last_os_error());
        let first_number = ((id as u64) << 40) + 1;
        Ok(Self { socket, bytes, buffer: vec![0; 1 << 16], first_number, sent: Totals::default() })
    }

    /// Sends `count` datagrams in one call.
    pub fn send(&mut self, count: u64) -> Result<()> {
        let train = &mut self.buffer[..count as usize * self.bytes];
        for datagram in train.chunks_exact_mut(self.bytes) {
            let tag = (self.first_number + self.sent.packets).wrapping_mul(SCRAMBLE);
            fill(datagram, tag);
            self.sent = self.sent.plus(Totals { packets: 1, wrong: 0, tags: tag });
        }
        self.socket.send(train).context("sending over loopback")?;
        Ok(())
    }

    /// Sends for `time`, and waits for the receiver. `done` counts the datagrams of this call that the receiver
    /// has finished with or dropped.
    pub fn run(&mut self, pace: Pace, time: Duration, done: impl Fn() -> u64) -> Result<()> {
        let start = Instant::now();
        let (mut sent, mut seen) = (0, 0);
        while sent == 0 || start.elapsed() < time {
            if let Some(rate) = pace.per_second {
                if sent as f64 > start.elapsed().as_secs_f64() * rate {
                    std::thread::yield_now();
                    continue;
                }
            } else if sent + pace.train > seen + pace.window {
                seen = wait_for(sent + pace.train - pace.window, &done)?;
            }
            self.send(pace.train)?;
            sent += pace.train;
        }
        wait_for(sent, &done).map(drop)
    }
}

/// Waits until `count` returns at least `least`, and returns that.
pub fn wait_for(least: u64, count: impl Fn() -> u64) -> Result<u64> {
    let start = Instant::now();
    loop {
        let now = count();
        if now >= least {
            return Ok(now);
        }
        ensure!(
            start.elapsed() < STALL_TIMEOUT,
            "{} datagrams have neither been received nor dropped after {STALL_TIMEOUT:?}",
            least - now
        );
        std::thread::yield_now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_wrong_byte_and_length_is_found() {
        let mut right = [0; 29];
        fill(&mut right, 77);
        let wrong = |datagram: &[u8]| {
            let mut totals = Totals::default();
            totals.check(datagram, 29);
            totals.wrong
        };
        assert_eq!([wrong(&right), wrong(&right[..28]), wrong(&[])], [0, 1, 1]);
        for at in 0..right.len() {
            let mut changed = right;
            changed[at] ^= 0x10;
            assert_eq!(wrong(&changed), 1, "byte {at}");
        }
    }
}
