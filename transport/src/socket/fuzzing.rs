//! Handles, greetings and the notices of paths from the fuzzer.

use std::io::{Read, Write};
use std::net::IpAddr;

use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

pub(crate) use super::paths::fuzzing::connections_follow_the_paths;
use super::paths::{NoticeReader, PathAddresses};
use super::{Handle, Listener, Purpose};
use crate::fuzzing::{Input, loopback};

/// The model's reading of 16 bytes as an address.
fn address(bytes: &[u8; 16]) -> IpAddr {
    match bytes.split_last_chunk::<4>() {
        Some(([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff], last)) => IpAddr::from(*last),
        _ => IpAddr::from(*bytes),
    }
}

pub(crate) fn paths_hear_anything(mut input: Input) {
    let (chunk, bytes, first) = (1 + input.below(40), input.array::<54>(), [192, 0, 2, 1].into());
    let interfaces = PathAddresses::read_from_bytes(&bytes).unwrap().interfaces(first);
    let all = [first].into_iter().chain(bytes[6..].as_chunks().0.iter().map(address));
    let listed = all.zip(&bytes[2..6]).take_while(|(_, flags)| **flags >= 128);
    let expected = listed.map(|(address, &flags)| (address, flags >= 192, usize::from(flags % 64)));
    assert!(interfaces.iter().map(|it| (it.address, it.shares, it.position)).eq(expected));

    let (mut reader, mut lost) = (NoticeReader::default(), Vec::new());
    input.0.chunks(chunk).for_each(|piece| reader.read(piece, &mut lost));
    let notices = input.0.as_chunks().0;
    assert_eq!(reader.has_answer, !notices.is_empty());
    assert_eq!(reader.is_within_notice(), input.0.len() > 16 * notices.len());
    assert!(notices.iter().filter(|it| **it != [0; 16]).map(address).eq(lost));
}

pub(crate) fn listener_hears_anything(mut input: Input) {
    let mut listener = Listener::new(&loopback().0).unwrap();
    let ours = listener.handle();
    // The fuzzer cannot guess a secret, so it says how its bytes differ from the right ones.
    let spoil = |right: &[u8], changes: &[u8]| -> Vec<u8> {
        changes.iter().zip(right.iter().chain(std::iter::repeat(&0))).map(|(a, b)| a ^ b).collect()
    };
    let (chunk, length) = (1 + input.below(40), input.below(140));
    let bytes = spoil(&ours.to_bytes(), input.take(length));
    let is_ours = bytes.len() >= size_of::<Handle>() && bytes[..12] == ours.to_bytes()[..12];
    match Handle::from_bytes(&bytes) {
        Ok(handle) => assert!(is_ours && bytes.starts_with(handle.as_bytes()), "{handle:?}"),
        Err(error) => assert!(!is_ours, "{error}"),
    }

    let hello = ours.hello(Purpose::Tree, 0, 0);
    let (greeting, length) = (spoil(hello.as_bytes(), input.take(100)), size_of_val(&hello));
    let (mut socket, mut arrivals) = (ours.reach_locally().unwrap(), Vec::new());
    for piece in greeting.chunks(chunk) {
        // The listener may have hung up.
        let _ = socket.send_with_flags(piece, libc::MSG_NOSIGNAL);
        arrivals.extend(listener.poll().unwrap());
    }
    let is_valid = greeting.len() >= length
        && greeting[..16] == ours.secret
        && Purpose::try_read_from_bytes(&greeting[16..17]).is_ok();
    assert_eq!(arrivals.len(), usize::from(is_valid));
    if let Some(mut arrival) = arrivals.pop() {
        socket.write_all(b"end").unwrap();
        drop(socket);
        let mut heard = arrival.hello.as_bytes().to_vec();
        arrival.socket.read_to_end(&mut heard).unwrap();
        assert_eq!(heard, [&greeting[..], b"end"].concat());
    }
}
