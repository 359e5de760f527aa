//! The Rust calls, against ordinary sockets on loopback.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use genever_packets::PortOptions;

use crate::support::{
    PATIENCE, assert_holds, bytes, client, counts_once, open, refusal, take, udp,
};

const ANY_PORT: &str = "127.0.0.1:0";

#[test]
fn a_receive_ends_by_count_by_deadline_or_by_abort() {
    let port = open(&udp(ANY_PORT));
    let (queue, client) = (port.queue(0).unwrap(), client(&port));
    (0..5).for_each(|number| _ = client.send(&[number]).unwrap());
    assert_eq!(take(&port, 3), [[0], [1], [2]]);
    counts_once(&port, |it| it.received == 5);

    let (start, timeout) = (Instant::now(), Duration::from_millis(30));
    assert_eq!(queue.receive(3, 3, timeout).unwrap().unwrap().len(), 2);
    assert!(start.elapsed() >= timeout);
    assert!(queue.receive(1, 1, Duration::ZERO).unwrap().unwrap().is_empty());

    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| queue.receive(1, 1, PATIENCE).unwrap().is_none());
        port.abort();
        assert!(waiting.join().unwrap());
    });
    port.check().unwrap();
}

#[test]
fn an_oversized_datagram_is_flagged_and_an_empty_one_arrives() {
    for gro in [false, true] {
        let mut options = udp(ANY_PORT);
        (options.max_bytes, options.gro) = (100, gro);
        let port = open(&options);
        let lengths = [0, 100, 101, 65_507, 99];
        let client = client(&port);
        lengths.iter().for_each(|&length| _ = client.send(&bytes(length, length)).unwrap());
        let batch = port.queue(0).unwrap().receive(5, 5, PATIENCE).unwrap().unwrap();
        assert_eq!(batch.len(), 5);
        for (packet, length) in batch.iter().zip(lengths) {
            assert_eq!(packet.bytes(), bytes(length, length.min(100)));
            assert_eq!((packet.full_length(), packet.is_truncated()), (length, length > 100));
        }
        assert_eq!(port.counts().truncated, 2);
    }
}

#[test]
fn the_ring_fills_up_behind_the_oldest_batch_that_is_held() {
    let mut options = udp(ANY_PORT);
    options.slots = 4;
    let port = open(&options);
    let (queue, client) = (port.queue(0).unwrap(), client(&port));
    let send =
        |numbers: std::ops::Range<u8>| numbers.for_each(|it| _ = client.send(&[it]).unwrap());
    send(0..3);
    let oldest = queue.receive(1, 1, PATIENCE).unwrap().unwrap();
    assert_eq!(take(&port, 2), [[1], [2]]);
    send(3..6);
    assert_eq!(counts_once(&port, |it| it.dropped_ring == 2).released, 0);
    assert_eq!(oldest.iter().next().unwrap().bytes(), [0]);

    drop(oldest);
    counts_once(&port, |it| it.released == 3);
    send(6..9);
    assert_eq!(take(&port, 4), [[3], [6], [7], [8]]);
}

/// Datagrams that Linux has carried as one have one time of arrival, which shows that both ends have batched.
#[test]
fn trains_are_sent_and_received_as_one_and_cut_apart() {
    let mut options = udp(ANY_PORT);
    (options.send_slots, options.gro) = (128, true);
    let (sender, receiver) = (open(&options), open(&options));
    let lengths = [&[700; 40][..], &[3, 0, 0], &[701; 20]].concat();
    let all: Vec<_> = lengths.iter().enumerate().map(|(at, &length)| bytes(at, length)).collect();
    let has_train = (0..100).any(|_| {
        for bytes in &all {
            assert!(sender.queue(0).unwrap().send_to(receiver.address().unwrap(), bytes).unwrap());
        }
        let batch = receiver.queue(0).unwrap().receive(63, 63, PATIENCE).unwrap().unwrap();
        assert!(batch.iter().map(|it| it.bytes()).eq(&all));
        assert!(batch.iter().all(|it| it.source() == sender.address()));
        batch.iter().zip(batch.iter().skip(8)).any(|(a, b)| a.arrival() == b.arrival())
    });
    assert!(has_train);
}

#[test]
fn threads_share_a_queue_and_a_small_send_ring() {
    let mut options = udp(ANY_PORT);
    options.send_slots = 2;
    let port = open(&options);
    let (queue, client) = (port.queue(0).unwrap(), client(&port));
    let all: Vec<_> = (0..60).map(|number| bytes(number, number)).collect();
    all.iter().for_each(|bytes| _ = client.send(bytes).unwrap());
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                for _ in 0..10 {
                    for packet in queue.receive(2, 2, PATIENCE).unwrap().unwrap().iter() {
                        assert!(queue.send_to(packet.source().unwrap(), packet.bytes()).unwrap());
                    }
                }
            });
        }
    });
    // Closing sends what is left.
    drop(port);
    let mut buffer = [0; 100];
    let receive = |_| client.recv(&mut buffer).map(|length| buffer[..length].to_vec()).unwrap();
    let mut answers: Vec<_> = all.iter().map(receive).collect();
    answers.sort_by_key(Vec::len);
    assert_eq!(answers, all);
}

#[test]
fn a_destination_that_linux_refuses_is_counted_and_harms_no_other() {
    let mut options = udp(ANY_PORT);
    options.send_slots = 8;
    let port = open(&options);
    let (queue, client) = (port.queue(0).unwrap(), client(&port));
    for to in [ANY_PORT, ANY_PORT, "[::1]:0"] {
        assert!(queue.send_to(to.parse().unwrap(), b"lost").unwrap());
    }
    assert!(queue.send_to(client.local_addr().unwrap(), b"kept!").unwrap());
    assert_eq!(client.recv(&mut [0; 9]).unwrap(), 5);
    let counts = counts_once(&port, |it| it.sent_bytes > 0);
    assert_eq!((counts.sent, counts.sent_bytes, counts.send_errors), (1, 5, 3));
    port.check().unwrap();
}

#[test]
fn a_second_port_cannot_take_a_part_of_the_traffic() {
    let mut options = udp(ANY_PORT);
    options.queues = 2;
    let first = open(&options);
    options.address = first.address();
    assert_holds(&refusal(&options), "Address already in use");
    drop(first);
    UdpSocket::bind(options.address.unwrap()).unwrap();
}

#[test]
fn bad_options_and_calls_are_refused_with_their_cause() {
    type Change = fn(&mut PortOptions);
    let cases: [(Change, &str); 10] = [
        (|it| it.address = None, "a port needs a UDP address"),
        (|it| it.queues = 0, "queues is 0"),
        (|it| it.slots = 1000, "slots is 1000, and must be a power of two"),
        (|it| it.send_slots = 3, "send_slots is 3"),
        (|it| it.max_bytes = 65_536, "max_bytes is 65536"),
        (|it| it.socket_bytes = 0, "socket_bytes is 0"),
        (|it| it.promiscuous = true, "for a port of frames"),
        (|it| it.interface = Some("nowhere0".to_owned()), "there is no interface \"nowhere0\""),
        (|it| (it.address, it.queues) = ("239.1.2.3:0".parse().ok(), 2), "has one queue"),
        (
            |it| {
                *it = PortOptions::frames("lo");
                it.filter = Some("udp port 5000".to_owned());
            },
            "tcpdump -ddd",
        ),
    ];
    for (change, cause) in cases {
        let mut options = udp(ANY_PORT);
        change(&mut options);
        assert_holds(&refusal(&options), cause);
    }

    let mut options = udp(ANY_PORT);
    let mute = open(&options);
    options.send_slots = 1;
    let port = open(&options);
    let (queue, to) = (port.queue(0).unwrap(), port.address().unwrap());
    for (error, cause) in [
        (port.queue(1).err(), "there is no queue 1"),
        (port.device_handle().err(), "there is no GPU"),
        (queue.send_to(to, &[0; 2049]).err(), "2049 bytes"),
        (queue.send_frame(&[0; 60]).err(), "send_to"),
        (mute.queue(0).unwrap().send_to(to, &[]).err(), "send_slots 0"),
    ] {
        assert_holds(&error.unwrap().to_string(), cause);
    }
}
