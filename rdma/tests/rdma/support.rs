//! Fixtures that work on any device.

use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use genever_rdma::*;
use zerocopy::{FromBytes, IntoBytes};

/// Settings from space-separated assignments.
pub fn settings(assignments: &str) -> Settings {
    let lookup = |name: &str| {
        let mut pairs = assignments.split(' ').filter_map(|pair| pair.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
    };
    Settings::from_lookup(lookup).unwrap()
}

/// Port 1 of a device.
pub fn nic(name: &str, assignments: &str) -> Arc<Nic> {
    let mut found = discover(&settings(&format!("NCCL_IB_HCA=={name}:1 {assignments}")));
    found.nics.pop().unwrap_or_else(|| panic!("no {name}: {:#?}", found.left_out))
}

/// Why a port or a device is left out.
pub fn left_out(what: &str, assignments: &str) -> String {
    let found = discover(&settings(assignments));
    let reason = found.left_out.iter().find(|reason| reason.starts_with(&format!("{what}:")));
    reason.unwrap_or_else(|| panic!("{what} is not left out: {found:#?}")).clone()
}

#[track_caller]
pub fn assert_mentions(message: impl Display, parts: &[&str]) {
    let message = message.to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}

/// Polls until there is a value, for at most a minute.
#[track_caller]
pub fn wait<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "timed out");
        std::thread::yield_now();
    }
}

/// An address after a trip through plain bytes.
fn carried(address: &Address) -> Address {
    Address::read_from_bytes(address.as_bytes()).unwrap()
}

pub fn exchange<A: Endpoint, B: Endpoint>(
    dialer: &Arc<Nic>,
    listener: &Arc<Nic>,
    options: ConnectOptions,
) -> Result<(Handshake<A>, Handshake<B>)> {
    let mut dialer = Handshake::dial(dialer, options)?;
    let untouched = ConnectOptions { traffic_class: TrafficClass::default(), ..options };
    let listener = Handshake::answer(listener, untouched, &carried(dialer.address()))?;
    dialer.meet(&carried(listener.address()))?;
    Ok((dialer, listener))
}

pub fn finish<A: Endpoint, B: Endpoint>(mut ends: (Handshake<A>, Handshake<B>)) -> (A, B) {
    let (mut a, mut b) = (None, None);
    wait(|| {
        a = a.take().or_else(|| ends.0.poll().unwrap());
        b = b.take().or_else(|| ends.1.poll().unwrap());
        (a.is_some() && b.is_some()).then_some(())
    });
    a.zip(b).unwrap()
}

pub fn connect<A: Endpoint, B: Endpoint>(dialer: &Arc<Nic>, listener: &Arc<Nic>) -> (A, B) {
    finish(exchange(dialer, listener, ConnectOptions::default()).unwrap())
}

/// The error that ends an exchange of addresses.
pub fn refusal(dialer: &Arc<Nic>, listener: &Arc<Nic>) -> Error {
    exchange::<RdmaStream, RdmaStream>(dialer, listener, ConnectOptions::default()).err().unwrap()
}

/// `None` for `WouldBlock`.
pub fn ready<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

/// Flushes, and waits for an operation.
pub fn complete(end: &mut OneSided, ticket: Option<u64>) {
    end.flush().unwrap();
    wait(|| (end.poll().unwrap() >= ticket.unwrap()).then_some(()));
}

pub fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Registered host memory.
pub struct Memory {
    pub region: Region, // first, so that the NIC loses access before the words are freed
    words: Box<[AtomicU64]>,
    len: usize,
}

impl Memory {
    pub fn new(nic: &Arc<Nic>, contents: &[u8], ordering: MemoryOrdering) -> Self {
        let mut words = vec![0u64; contents.len().div_ceil(8)];
        words.as_mut_bytes()[..contents.len()].copy_from_slice(contents);
        let words: Box<[_]> = words.into_iter().map(AtomicU64::new).collect();
        let options = RegisterOptions { ordering, dma_buf: None };
        // SAFETY: the words outlive the region, and are only read atomically.
        let region = unsafe { nic.register(words.as_ptr() as u64, contents.len(), options) };
        Self { region: region.unwrap(), words, len: contents.len() }
    }

    pub fn strict(nic: &Arc<Nic>, contents: &[u8]) -> Self {
        Self::new(nic, contents, MemoryOrdering::Strict)
    }

    pub fn relaxed(nic: &Arc<Nic>, contents: &[u8]) -> Self {
        Self::new(nic, contents, MemoryOrdering::Relaxed)
    }

    pub fn address(&self) -> u64 {
        self.words.as_ptr() as u64
    }

    pub fn word(&self, index: usize) -> u64 {
        self.words[index].load(Acquire)
    }

    pub fn bytes(&self) -> Vec<u8> {
        let words: Vec<u64> = self.words.iter().map(|word| word.load(Acquire)).collect();
        words.as_bytes()[..self.len].to_vec()
    }

    pub fn buffer(&self, offset: usize, len: usize, tag: i32) -> Buffer<'_> {
        Buffer { address: self.address() + offset as u64, len, tag, region: Some(&self.region) }
    }
}

/// Connects two NICs, writes 64 KiB across and checks it.
pub fn assert_carries_data(dialer: &Arc<Nic>, listener: &Arc<Nic>) {
    let data = noise(65536, 1);
    let (from, to) = (Memory::strict(dialer, &data), Memory::strict(listener, &[0; 65536]));
    let (mut end, _peer): (OneSided, OneSided) = connect(dialer, listener);
    let ticket = end.write((&from.region, 0), (&to.region.remote(), 0), data.len()).unwrap();
    complete(&mut end, ticket);
    assert!(to.bytes() == data);
}
