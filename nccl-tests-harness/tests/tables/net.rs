//! The contract of the net tables.

use genever_gin_abi::nccl::{MAX_REQUESTS, Status};
use genever_harness::tables::{
    End, Job, Kind, Net, NetTable, Rank, Request, linger, log, pattern, wait_for,
};

use crate::support::{AWKWARD_LENGTHS, pass_message};

/// Runs `scenario` on the latest table, with the ranks connected in a ring.
fn with_ring(job: Job, scenario: impl Fn(&Rank, &Net, (End, End))) {
    job.run(|rank| {
        let net = Net::new(rank, NetTable::V12);
        scenario(rank, &net, net.ring());
    });
}

#[test]
fn every_version_carries_messages() {
    for table in [NetTable::V10, NetTable::V11, NetTable::V12] {
        Job::new(3).run(|rank| {
            let net = Net::new(rank, table);
            let ring = net.ring();
            for length in [0, 5, 600_000] {
                pass_message(rank, &ring, Kind::Heap, length);
            }
        });
    }
}

#[test]
fn messages_of_any_length_arrive_whole() {
    for streams in ["1", "4", "7"] {
        with_ring(Job::new(2).env("GENEVER_TCP_STREAMS", streams), |rank, net, ring| {
            for &kind in net.kinds() {
                AWKWARD_LENGTHS.iter().for_each(|&length| pass_message(rank, &ring, kind, length));
            }
        });
    }
}

#[test]
fn one_thread_can_drive_both_ends_of_many_connections() {
    Job::new(1).run(|rank| {
        let net = Net::new(rank, NetTable::V12);
        let rings = [(); 8].map(|()| net.ring());
        for (index, ring) in rings.iter().enumerate() {
            pass_message(rank, ring, Kind::Heap, 1000 + index);
        }
    });
}

#[test]
fn outstanding_requests_match_in_order() {
    with_ring(Job::new(2), |rank, _, (sender, receiver)| {
        const ROOM: usize = 300_000;
        for round in 0..3 {
            let lengths = [0, 1, 4097, ROOM, 64].into_iter().cycle().skip(round).take(MAX_REQUESTS);
            let messages = |from| {
                lengths
                    .clone()
                    .enumerate()
                    .map(move |(index, it)| pattern(&[from, round, index], it))
            };
            let outgoing: Vec<_> =
                messages(rank.me).map(|it| sender.buffer(Kind::Heap, &it)).collect();
            let incoming = [(); MAX_REQUESTS].map(|()| receiver.buffer(Kind::Heap, &[0; ROOM]));
            let mut requests: Vec<_> = incoming.iter().map(|it| receiver.receive(it)).collect();
            requests.extend(outgoing.iter().map(|buffer| sender.send(buffer, 0)));
            let sizes = Request::wait_all(requests).concat();
            assert_eq!(sizes, lengths.clone().chain(lengths.clone()).collect::<Vec<_>>());
            incoming
                .iter()
                .zip(messages(rank.previous()))
                .for_each(|(it, sent)| it.expect(0, &sent));
            rank.barrier();
        }
    });
}

#[test]
fn a_full_connection_gives_a_null_request_and_recovers() {
    with_ring(Job::new(1), |_, net, (sender, receiver)| {
        let (outgoing, incoming) =
            (sender.buffer(Kind::Heap, b"message"), receiver.buffer(Kind::Heap, &[0; 7]));
        let post = || receiver.try_receive(&[(&incoming, 0)], false).unwrap();
        let receives: Vec<_> = std::iter::from_fn(post).take(10_000).collect();
        let most = MAX_REQUESTS * net.max_receives;
        assert!((MAX_REQUESTS..=most).contains(&receives.len()), "{} were posted", receives.len());
        for receive in receives {
            assert_eq!(Request::wait_all([receive, sender.send(&outgoing, 0)]), [[7]; 2]);
        }
        let receive = post().expect("all requests are free again");
        assert_eq!(Request::wait_all([receive, sender.send(&outgoing, 0)]), [[7]; 2]);
        incoming.expect(0, b"message");
    });
}

#[test]
fn a_receive_whose_completion_is_optional_gets_a_real_request() {
    with_ring(Job::new(2), |rank, _, (sender, receiver)| {
        for round in 0..2 * MAX_REQUESTS {
            let outgoing = sender.buffer(Kind::Heap, &pattern(&[rank.me, round], 64));
            let incoming = receiver.buffer(Kind::Heap, &[0; 64]);
            let receive =
                wait_for("irecv", || receiver.try_receive(&[(&incoming, 0)], true).unwrap());
            Request::wait_all([receive, sender.send(&outgoing, 0)]);
            // Without a completion, only the data itself says that it has arrived.
            let expected = pattern(&[rank.previous(), round], 64);
            wait_for("the data", || (incoming.read(0, 64) == expected).then_some(()));
        }
        rank.barrier();
    });
}

#[test]
fn sends_find_their_buffers_in_a_group_by_tag() {
    with_ring(Job::new(2), |rank, net, (sender, receiver)| {
        for count in 1..=net.max_receives {
            let message = |from, place: usize| pattern(&[from, count, place], 700 * place + 1);
            let tag = |place| 10 + place as i32;
            let incoming: Vec<_> =
                (0..count).map(|_| receiver.buffer(Kind::Heap, &[0; 8000])).collect();
            let outgoing: Vec<_> = (0..count)
                .map(|place| sender.buffer(Kind::Heap, &message(rank.me, place)))
                .collect();
            let group: Vec<_> = incoming.iter().zip((0..count).map(tag)).collect();
            let mut requests =
                vec![wait_for("irecv", || receiver.try_receive(&group, false).unwrap())];
            requests
                .extend((0..count).rev().map(|place| sender.send(&outgoing[place], tag(place))));
            let sizes = Request::wait_all(requests).swap_remove(0);
            for (place, buffer) in incoming.iter().enumerate() {
                let expected = message(rank.previous(), place);
                assert_eq!(sizes[place], expected.len());
                buffer.expect(0, &expected);
            }
        }
        let buffer = receiver.buffer(Kind::Heap, &[0; 8]);
        let too_many = vec![(&buffer, 0); net.max_receives + 1];
        assert!(receiver.try_receive(&too_many, false).is_err());
        log::expect_warning(&[&too_many.len().to_string()]);
        rank.barrier();
    });
}

#[test]
fn a_send_that_exceeds_its_buffer_is_an_error() {
    with_ring(Job::new(1), |_, net, (sender, receiver)| {
        net.expect_faults();
        let outgoing = sender.buffer(Kind::Heap, &pattern(&[], 5001));
        let incoming = receiver.buffer(Kind::Heap, &[0; 5000]);
        let (receive, mut send) = (receiver.receive(&incoming), None);
        // Either end may be the one that notices.
        let mut step = || {
            if send.is_none() {
                send = sender.try_send(&outgoing, 0)?.map(Some);
            }
            if let Some(Some(request)) = &send
                && request.test()?.is_some()
            {
                send = Some(None);
            }
            receive.test().map(|sizes| assert_eq!(sizes, None))
        };
        assert_eq!(wait_for("an error", || step().err()), Status::INVALID_USAGE);
        log::expect_warning(&["5001", "5000"]);
        incoming.expect(0, &[0; 5000]);
    });
}

/// Rank 0 waits for a message that rank 1 will never send.
fn a_receive_fails_once_the_sender_has(job: Job, left: impl Fn(&Rank)) {
    with_ring(job, |rank, _, ring| {
        pass_message(rank, &ring, Kind::Heap, 100);
        if rank.me == 1 {
            rank.barrier();
            return left(rank);
        }
        let incoming = ring.1.buffer(Kind::Heap, &[0; 100]);
        let receive = ring.1.receive(&incoming);
        linger();
        assert_eq!(receive.test(), Ok(None));
        rank.outlive(1);
        assert_eq!(receive.wait(), Err(Status::REMOTE_ERROR));
        log::expect_warning(&["test"]);
    });
}

#[test]
fn a_receive_fails_when_its_sender_closes() {
    a_receive_fails_once_the_sender_has(Job::new(2), |_| ());
}

#[test]
fn a_receive_fails_when_its_sender_closes_and_keeps_another_connection() {
    with_ring(Job::new(1), |rank, net, other| {
        let (sender, receiver) = net.ring();
        let incoming = receiver.buffer(Kind::Heap, &[0; 100]);
        let receive = receiver.receive(&incoming);
        drop(sender);
        assert_eq!(receive.wait(), Err(Status::REMOTE_ERROR));
        log::expect_warning(&["test"]);
        pass_message(rank, &other, Kind::Heap, 100);
    });
}

#[test]
fn a_receive_fails_when_its_sender_is_killed() {
    a_receive_fails_once_the_sender_has(Job::new(2).victim(1), |rank| rank.die());
}

#[test]
fn sends_fail_when_their_receiver_has_closed() {
    with_ring(Job::new(2), |rank, net, ring| {
        net.expect_faults();
        pass_message(rank, &ring, Kind::Heap, 100);
        if rank.me == 0 {
            rank.outlive(1);
            let outgoing = ring.0.buffer(Kind::Heap, &[0; 1000]);
            // The first few may fit into a socket's buffer.
            let send = || ring.0.try_send(&outgoing, 0)?.map(Request::wait).transpose();
            assert_eq!(wait_for("an error", || send().err()), Status::REMOTE_ERROR);
            assert!(!log::take_warnings().is_empty());
        }
    });
}
