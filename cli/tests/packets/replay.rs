//! tcpreplay feeds each source from another host. Every packet must be received whole, or counted as dropped.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use genever_harness::skip;
use genever_kernels::Gpu;
use genever_kernels::port::traffic::{Launcher, PacketCheck};
use genever_packets::{Port, PortOptions, Space};
use zerocopy::IntoBytes;

use crate::command::memory;
use crate::network::INTERFACE;
use crate::pcap::{frame, has_tcpreplay, replay};
use crate::support::{PATIENCE, bytes, counts_once, ip, on_two_hosts, open, udp};

const SENT: usize = 2000;
const FLOWS: usize = 64;
/// What `tcpdump -ddd 'ip and udp dst port 5000'` prints.
const TO_PORT_5000: &str = "11,40 0 0 12,21 0 8 2048,48 0 0 23,21 0 6 17,40 0 0 20,69 4 0 8191,177 0 0 14,72 0 0 16,21 0 1 5000,6 0 0 262144,6 0 0 0";
/// What `tcpdump -ddd 'len == 1001'` prints.
const OF_1001_BYTES: &str = "4\n128 0 0 0\n21 0 1 1001\n6 0 0 262144\n6 0 0 0\n";

/// A packet's bytes and source.
type Content = (Vec<u8>, Option<SocketAddr>);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Consumer {
    /// It has a ring for all packets.
    Roomy,
    /// It has a small ring, and holds each batch for longer than that takes to fill.
    Slow,
    /// Its whole process is stopped, so the socket overflows.
    Stopped,
}

/// Reads one queue until the port is aborted.
fn consume(port: &Port, queue: u32, consumer: Consumer, start: SystemTime) -> Vec<Content> {
    let mut all = Vec::new();
    while let Some(batch) = port.queue(queue).unwrap().receive(1, 8, PATIENCE).unwrap() {
        if consumer == Consumer::Slow {
            // The bytes are read afterwards, so a slot that was overwritten meanwhile would show.
            std::thread::sleep(Duration::from_millis(20));
        }
        for packet in batch.iter() {
            assert!((start..=SystemTime::now()).contains(&packet.arrival()));
            assert!(!packet.is_truncated());
            all.push((packet.bytes().to_vec(), packet.source()));
        }
    }
    all
}

/// Replays `frames` to each kind of consumer, which must find `expected` but for what is counted as dropped.
fn check(host: &[String], mut options: PortOptions, frames: &[Vec<u8>], expected: &[Content]) {
    let places: HashMap<_, _> = expected.iter().zip(0..).collect();
    assert_eq!(places.len(), SENT);
    for consumer in [Consumer::Roomy, Consumer::Slow, Consumer::Stopped] {
        options.slots = if consumer == Consumer::Slow { 16 } else { 2048 };
        options.socket_bytes = if consumer == Consumer::Stopped { 100_000 } else { 8 << 20 };
        let (port, start) = (&open(&options), SystemTime::now());
        let (counts, queues) = std::thread::scope(|scope| {
            let spawn = |queue| scope.spawn(move || consume(port, queue, consumer, start));
            let threads: Vec<_> = (0..options.queues).map(spawn).collect();
            let sender = scope.spawn(|| {
                replay(host, frames, consumer == Consumer::Stopped);
                counts_once(port, |it| it.released + it.dropped() >= SENT as u64)
            });
            let counts = sender.join();
            port.abort();
            let queues: Vec<_> = threads.into_iter().map(|it| it.join().unwrap()).collect();
            (counts.unwrap(), queues)
        });

        let place =
            |content| *places.get(content).expect("a packet differs from all that were sent");
        let mut found: Vec<usize> = queues.iter().flatten().map(place).collect();
        found.sort();
        let context = format!("{consumer:?}: {counts:?}");
        assert!(found.is_sorted_by(|a, b| a < b), "a packet came twice; {context}");
        assert!(queues.iter().all(|it| !it.is_empty()), "a queue got nothing; {context}");
        assert_eq!(found.len() as u64 + counts.dropped(), SENT as u64, "{context}");
        assert_eq!(counts.received, found.len() as u64, "{context}");
        let total: usize = found.iter().map(|&place| expected[place].0.len()).sum();
        assert_eq!(counts.received_bytes, total as u64, "{context}");
        assert_eq!(counts.dropped_ring > 0, consumer == Consumer::Slow, "{context}");
        assert!(counts.dropped_socket > 0 || consumer != Consumer::Stopped, "{context}");
    }
}

/// Datagram `number`, with its source. The lengths go up to the MTU's.
fn datagram(sender: &str, number: usize) -> (Vec<u8>, SocketAddr) {
    let source = SocketAddr::new(sender.parse().unwrap(), (6000 + number % FLOWS) as u16);
    (bytes(number, 8 + number * 7 % 1445), source)
}

/// Datagrams for `decoy` are mixed in, which the port must not take.
fn check_udp(sender: &str, address: &str, decoy: &str, queues: u32) {
    if !has_tcpreplay() {
        return;
    }
    on_two_hosts(|host| {
        ip(&format!("address add 192.0.2.9/24 dev {INTERFACE}"));
        ip(&format!("address add 2001:db8::1/64 dev {INTERFACE} nodad"));
        ip(&format!("address add 2001:db8::9/64 dev {INTERFACE} nodad"));
        let with_interface = |address| {
            let mut options = udp(address);
            options.interface = Some(INTERFACE.to_owned());
            options
        };
        let mut options = with_interface(address);
        options.queues = queues;
        let decoys = open(&with_interface(decoy));
        let (mut frames, mut expected) = (Vec::new(), Vec::new());
        for (number, (payload, source)) in (0..SENT).map(|it| (it, datagram(sender, it))) {
            if number % 100 == 0 {
                frames.push(frame(source, decoy.parse().unwrap(), b"decoy"));
            }
            frames.push(frame(source, address.parse().unwrap(), &payload));
            expected.push((payload, Some(source)));
        }
        check(host, options, &frames, &expected);
        counts_once(&decoys, |it| it.received == 3 * SENT as u64 / 100);
    });
}

#[test]
fn udp_over_ipv4_on_three_queues() {
    check_udp("192.0.2.2", "192.0.2.1:5000", "192.0.2.9:5000", 3);
}

#[test]
fn udp_over_ipv6_on_two_queues() {
    check_udp("2001:db8::2", "[2001:db8::1]:5000", "[2001:db8::9]:5000", 2);
}

#[test]
fn multicast_over_ipv4() {
    check_udp("192.0.2.2", "239.1.2.3:5000", "239.1.2.4:5000", 1);
}

#[test]
fn multicast_over_ipv6() {
    check_udp("2001:db8::2", "[ff15::3]:5000", "[ff15::4]:5000", 1);
}

#[test]
fn whole_frames_through_a_filter_on_two_queues() {
    if !has_tcpreplay() {
        return;
    }
    on_two_hosts(|host| {
        let mut options = PortOptions::frames(INTERFACE);
        options.filter = Some(TO_PORT_5000.to_owned());
        options.queues = 2;
        let (mut frames, mut expected) = (Vec::new(), Vec::new());
        for number in 0..SENT {
            let (payload, source) = datagram("192.0.2.2", number);
            let to = |port| SocketAddr::from(([192, 0, 2, 77], port));
            if number % 10 == 0 {
                frames.push(frame(source, to(5001), &payload));
            }
            let mut whole = frame(source, to(5000), &payload);
            if number % 3 == 0 {
                whole.splice(12..12, [0x81, 0x00, 0x20, number as u8]);
            }
            frames.push(whole.clone());
            expected.push((whole, None));
        }
        check(host, options, &frames, &expected);
    });
}

/// The benchmark's kernel wants each word to exceed the one before it by a step. It must find the packets in which
/// one byte has been changed.
#[test]
fn a_kernel_checks_every_byte_from_each_source() {
    const LENGTH: usize = 1001;
    const STEP: u64 = 0x0102_0304_0506_0708;
    if memory() != "gpu" {
        return skip("it needs HARNESS_MEMORY=emulated-gpu");
    } else if !has_tcpreplay() {
        return;
    }
    on_two_hosts(|host| {
        // The first packets have one byte changed each, and the others are right.
        let packet = |number: usize| {
            let words = (0..).map(|at| STEP.wrapping_mul(at).wrapping_add(2 * number as u64));
            let mut bytes: Vec<_> = words.flat_map(u64::to_le_bytes).take(LENGTH).collect();
            bytes.get_mut(number).into_iter().for_each(|byte| *byte ^= 0x40);
            bytes
        };
        let packets: Vec<_> = (0..SENT).map(packet).collect();
        let (from, to) = ("192.0.2.2:6000".parse().unwrap(), "192.0.2.1:5000");
        let datagrams = packets.iter().map(|it| frame(from, to.parse().unwrap(), it)).collect();
        let mut of_frames = PortOptions::frames(INTERFACE);
        of_frames.filter = Some(OF_1001_BYTES.to_owned());

        let space = Space::gpu(Gpu::new(0).unwrap()).unwrap();
        let launcher = Launcher::new(space.context().unwrap()).unwrap();
        for (options, frames) in [(udp(to), &datagrams), (of_frames, &packets)] {
            let port = Port::open(&space, &options).unwrap();
            let mut words = [0u64; 3];
            let totals = space.allocate(size_of_val(&words)).unwrap();
            let (handle, bytes) = (port.device_handle().unwrap(), LENGTH as u32);
            let check = PacketCheck {
                port: handle,
                totals: totals.address(),
                step: STEP,
                bytes,
                unused: 0,
            };
            // Each part fits in a socket's buffer, so nothing is dropped however slow the emulation is.
            for (part, number) in frames.chunks(100).zip(1..) {
                replay(host, part, false);
                counts_once(&port, |it| it.received == 100 * number);
            }
            // SAFETY: the kernel has ended before the port and the totals are dropped.
            unsafe { launcher.check(&check) }.unwrap();
            let drain = || counts_once(&port, |it| it.released == SENT as u64);
            let counts = std::thread::scope(|scope| scope.spawn(drain).join());
            port.abort();
            launcher.finish().unwrap();
            totals.read(0, words.as_mut_bytes()).unwrap();
            assert_eq!((words[0], words[1]), (SENT as u64, LENGTH as u64));
            assert_eq!(counts.unwrap().dropped(), 0);
        }
    });
}
