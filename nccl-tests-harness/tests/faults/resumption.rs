//! Edge cases of reconnecting after a reset, which the seeded test would seldom reach.

use std::io::{Read, Write};
use std::time::Duration;

use genever_gin_abi::nccl::Status;
use genever_harness::tables::{
    Contexts, End, Group, Job, Kind, Net, NetTable, Rank, Request, Table, Wqe, linger, log,
    pattern, wait_until,
};
use socket2::{SockFilter, Socket};

use crate::sockets;

/// Rank 0 sends to rank 1, and the other way.
fn with_net(job: Job, scenario: impl Fn(&Rank, (End, End))) {
    job.once().run(|rank| {
        let net = Net::new(rank, NetTable::V12);
        net.expect_faults();
        scenario(rank, net.ring());
    });
}

fn send(sender: &End, seed: usize, length: usize) {
    let buffer = sender.buffer(Kind::Heap, &pattern(&[seed], length));
    assert_eq!(sender.send(&buffer, 0).wait(), Ok(vec![length]));
    buffer.write(0, &vec![0; length]);
}

fn expect(receiver: &End, seed: usize, length: usize) {
    let buffer = receiver.buffer(Kind::Heap, &vec![0; length]);
    assert_eq!(receiver.receive(&buffer).wait(), Ok(vec![length]));
    buffer.expect(0, &pattern(&[seed], length));
}

fn reset_all() {
    assert!(sockets::connections().iter().filter(|socket| sockets::reset(socket)).count() > 0);
}

/// The sum of the reconnects that `genever top` would show for this process.
fn counted_reconnects() -> usize {
    let json = crate::status::read();
    let number = |text: &str| text.split(',').next().unwrap().parse::<usize>().unwrap();
    json.split("\"reconnects\":").skip(1).map(number).sum()
}

/// The reset empties the receiver's socket, and the sender makes no call from then on.
#[test]
fn a_short_send_is_done_at_once_and_survives_without_its_caller() {
    with_net(Job::new(2), |rank, (sender, receiver)| {
        // The long message opens all streams.
        if rank.me == 0 {
            send(&sender, 0, 600_000);
            (0..100).for_each(|seed| send(&sender, seed, seed));
        } else {
            expect(&receiver, 0, 600_000);
        }
        rank.barrier();
        if rank.me == 1 {
            reset_all();
            (0..100).for_each(|seed| expect(&receiver, seed, seed));
        }
        rank.barrier();
        if rank.me == 0 {
            let is_ours =
                |line: &String| line.contains("stream 0 of") && line.contains("has resumed");
            assert_eq!(log::take_warnings().iter().filter(|line| is_ours(line)).count(), 1);
            wait_until("each of the 4 streams", || counted_reconnects() == 4);
        }
        rank.barrier();
        drop((sender, receiver));
        log::take_warnings();
    });
}

/// The receiver gets the message's size on stream 0, and the other streams never connect.
#[test]
fn a_sender_that_dies_before_its_other_streams_connect_is_noticed() {
    with_net(Job::new(2).victim(0), |rank, (sender, receiver)| {
        if rank.me == 1 {
            let listeners = sockets::all().into_iter().filter(|it| it.is_listener().unwrap());
            let drop_all = [SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0)];
            listeners.for_each(|listener| listener.attach_filter(&drop_all).unwrap());
        }
        rank.barrier();
        // Stream 0's quarter of this fits into its socket at once.
        let end = if rank.me == 0 { &sender } else { &receiver };
        let buffer = end.buffer(Kind::Heap, &[0; 64 << 10]);
        let request = if rank.me == 0 { end.send(&buffer, 0) } else { end.receive(&buffer) };
        rank.barrier();
        assert_eq!(request.test(), Ok(None));
        rank.barrier();
        if rank.me == 0 {
            rank.die();
        }
        assert_eq!(request.wait(), Err(Status::REMOTE_ERROR));
        log::expect_warning(&["the connection from"]);
    });
}

/// The messages ask for an acknowledgement, which meets a closed socket.
#[test]
fn short_sends_arrive_after_their_sender_has_ended() {
    with_net(Job::new(2), |rank, (sender, receiver)| {
        if rank.me == 0 {
            return (0..12).for_each(|seed| send(&sender, seed, 4000));
        }
        rank.outlive(0);
        (0..12).for_each(|seed| expect(&receiver, seed, 4000));
    });
}

/// The sender's buffers fill, and its kernel times the connections out.
#[test]
fn a_receiver_may_be_later_than_the_timeout() {
    with_net(Job::new(2).env("GENEVER_TIMEOUT", "3s"), |rank, (sender, receiver)| {
        const LONG: usize = 48 << 20;
        if rank.me == 0 {
            let long = sender.buffer(Kind::Heap, &pattern(&[0], LONG));
            let first = sender.send(&long, 0);
            let short = sender.buffer(Kind::Heap, &pattern(&[1], 8));
            Request::wait_all([first, sender.send(&short, 0)]);
        } else {
            std::thread::sleep(Duration::from_secs(5));
            expect(&receiver, 0, LONG);
            expect(&receiver, 1, 8);
        }
        rank.barrier();
        // On a busy machine the wait can grow long enough to be reported.
        log::take_warnings();
    });
}

/// Greets this process's TCP listeners as a resuming peer would, but without the secret.
fn pose_as_a_resuming_peer(purpose: u8, from: u32) -> Vec<Socket> {
    let listeners = sockets::all().into_iter().filter(|it| it.is_listener().unwrap());
    let addresses = listeners.map(|it| it.local_addr().unwrap()).filter(|it| it.is_ipv4());
    let number = 1000u32 << 8;
    let greeting =
        [&[7; 16][..], &[purpose], &from.to_le_bytes(), &number.to_le_bytes(), &[0; 128]];
    let pose = |address: socket2::SockAddr| {
        let mut socket = Socket::new(address.domain(), socket2::Type::STREAM, None).unwrap();
        socket.connect(&address).unwrap();
        socket.write_all(&greeting.concat()).unwrap();
        socket
    };
    let strangers: Vec<_> = addresses.map(pose).collect();
    assert!(!strangers.is_empty(), "the library listens nowhere");
    strangers
}

/// A peer would get an answer, and would take the real connection's place.
fn expect_to_be_turned_away(strangers: Vec<Socket>) {
    for mut stranger in strangers {
        stranger.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let answer = stranger.read(&mut [0; 128]).map_err(|it| it.kind());
        assert!(matches!(answer, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{answer:?}");
    }
}

#[test]
fn a_net_connection_resumes_only_with_the_secret() {
    with_net(Job::new(1), |_, (sender, receiver)| {
        send(&sender, 0, 100);
        expect_to_be_turned_away(pose_as_a_resuming_peer(4, 4));
        expect(&receiver, 0, 100);
        send(&sender, 1, 100);
        expect(&receiver, 1, 100);
    });
}

/// Each rank adds 1 to the other's signal `count` times, with `between` before each.
fn exchange_signals(count: u64, between: impl Fn(&Rank), check_log: impl Fn()) {
    Job::new(2).once().env("GENEVER_LINK", "tcp").run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let (contexts, window) = (Contexts::small(&group), group.window(8));
        let (gin, peer) = (contexts.gin(0), rank.next());
        for round in 1..=count {
            let value = Wqe::inline(&round.to_ne_bytes(), window.remote(peer, 0));
            gin.queue(peer).post(&[value, gin.signal_add(peer, 0, 1)]);
            gin.flush();
            wait_until("the signal", || {
                gin.signal(0).load(std::sync::atomic::Ordering::Acquire) == round
            });
            assert_eq!(window.word(0), round);
            rank.barrier();
            if round < count {
                between(rank);
                linger();
                rank.barrier();
            }
        }
        assert!(!contexts.has_error());
        check_log();
    });
}

#[test]
fn a_stream_resumes_only_with_the_secret() {
    let pose =
        |rank: &Rank| expect_to_be_turned_away(pose_as_a_resuming_peer(3, rank.next() as u32));
    exchange_signals(2, pose, || ());
}

#[test]
fn an_idle_stream_resumes_at_its_next_use_and_says_so_once() {
    let reset = |rank: &Rank| (rank.me == 0).then(reset_all).unwrap_or_default();
    exchange_signals(4, reset, || {
        let warnings = log::take_warnings();
        let is_ours =
            |line: &&String| line.contains("connection 0 to rank") && line.contains("has resumed");
        assert_eq!(warnings.iter().filter(is_ours).count(), 3, "{warnings:#?}");
        assert!(counted_reconnects() >= 3);
    });
}

/// Rank 2 still reaches rank 0, so the control connections see nothing wrong.
#[test]
fn a_peer_that_only_one_stream_cannot_reach_is_named_to_all() {
    Job::new(3).once().env("GENEVER_LINK", "tcp").env("GENEVER_TIMEOUT", "9s").run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let contexts = Contexts::small(&group);
        let gin = contexts.gin(0);
        let signal =
            || gin.queue(2).completion(gin.queue(2).post(&[gin.signal_add(2, 0, 1)]).start);
        assert!(rank.me != 1 || signal().is_ok());
        rank.barrier();
        if rank.me == 2 {
            let (listeners, connections): (Vec<_>, _) =
                sockets::all().into_iter().partition(|it| it.is_listener().unwrap());
            let address = |socket: &Socket| socket.local_addr().unwrap().as_socket();
            let door = listeners.iter().find_map(address);
            let drop_all = [SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0)];
            for socket in listeners.iter().chain(&connections).filter(|it| address(it) == door) {
                socket.attach_filter(&drop_all).unwrap();
            }
        }
        rank.barrier();
        assert!(rank.me != 1 || signal().is_err());
        wait_until("queryLastError", || contexts.has_error());
        log::expect_warning(&[
            "the connection to rank 2 at 127.0.0.1",
            "timed out",
            "GENEVER_TIMEOUT",
        ]);
        assert_eq!(
            gin.signal(0).load(std::sync::atomic::Ordering::Acquire),
            u64::from(rank.me == 2)
        );
        rank.barrier();
        drop(contexts);
        drop(group);
        log::take_warnings();
    });
}
