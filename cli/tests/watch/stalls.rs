//! The stall report.

use std::time::{Duration, Instant};

use genever_harness::tables::{
    Contexts, Group, Job, Kind, Net, NetTable, Request, Shape, Table, Wqe, log, wait_for,
};

use crate::support::{
    Stopped, assert_holds, await_warnings, find, genever, numbers, output_of, own_counters, pids,
};

const PATIENCE: Duration = Duration::from_secs(10);
const STATE: [&str; 3] = ["in_flight", "stalls", "stalled"];

/// Host memory is never mapped, so on either link the peer's process has to act.
fn a_stopped_peer_is_reported_once(link: &str) {
    Job::new(2).once().env("GENEVER_LINK", link).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let contexts = Contexts::create(&group, Shape { contexts: 2, ..Shape::SMALL }).unwrap();
        let (window, pids) = (group.window_in(Kind::Heap, 9000), pids(rank));
        group.expect_faults();
        if rank.me == 0 {
            let (gin, near, far) = (contexts.gin(1), window.local(16), window.remote(1, 4096));
            let (queue, put) = (gin.queue(1), || Wqe::write(near, far, 1234));
            queue.post(&[put(), put()]);
            queue.flush();
            let (stopped, start) = (Stopped::new(pids[1]), Instant::now());
            queue.post(&[put(), put(), gin.signal_add(1, 0, 1)]);

            let expected = format!(
                "5 posted, 2 completed; the oldest is WQE 2: put of 1234 bytes \
                 from offset 16 of local key {:#x} to offset 4096 of remote key {:#x}",
                near.key, far.key
            );
            let place = format!("rank 0, peer 1 ({link}), context 1, queue {:#x}", queue.number());
            let [report] = await_warnings();
            assert!(start.elapsed() >= PATIENCE, "it came after {:?}", start.elapsed());
            assert_holds(&report, &[&place, "stalled for 1", &expected]);
            let state = || numbers(&find(&own_counters()["groups"][0]["peers"], "peer", 1), STATE);
            assert_eq!(state(), [3, 1, 1]);
            let table = output_of(&mut genever(&format!("top --once -d 2.1 --pid {}", pids[0])));
            assert_holds(&table, &["1 now"]);
            assert_eq!(log::take_warnings(), [""; 0]);

            drop(stopped);
            queue.flush();
            wait_for("the stall to end", || (state() == [0, 1, 0]).then_some(()));
        }
        rank.barrier();
    });
}

#[test]
fn a_stopped_peer_is_reported_once_on_local() {
    a_stopped_peer_is_reported_once("local");
}

#[test]
fn a_stopped_peer_is_reported_once_on_tcp() {
    a_stopped_peer_is_reported_once("tcp");
}

#[test]
fn closing_reports_work_that_is_incomplete() {
    Job::new(1).once().run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let contexts = Contexts::small(&group);
        group.expect_faults();
        let (gin, number) = (contexts.gin(0), contexts.gin(0).queue(0).number());
        gin.count(0, 41, 0);
        let place =
            format!("peer 0 (local), context 0, companion queue {:#x}", gin.companion(0).number());
        drop(contexts);
        log::expect_warning(&[
            &place,
            "closed with work incomplete: 2 posted, 0 completed",
            &format!("the oldest is WQE 0: WAIT for WQE 41 of queue {number:#x}"),
        ]);
    });
}

/// Rank 0 sends more than the sockets hold, and then does not call `test`, so part never leaves.
#[test]
fn a_net_transfer_that_has_begun_stalls_and_a_posted_receive_does_not() {
    const LENGTH: usize = 128 << 20;
    Job::new(2).once().run(|rank| {
        let net = Net::new(rank, NetTable::V12);
        let (sender, receiver) = net.ring();
        let lengths = if rank.me == 0 { [LENGTH, 8] } else { [8, LENGTH] };
        let message = sender.buffer(Kind::Heap, &vec![1; lengths[0]]);
        let room = receiver.buffer(Kind::Heap, &vec![0; lengths[1]]);
        let (start, receive) = (Instant::now(), receiver.receive(&room));
        let send = (rank.me == 0).then(|| sender.send(&message, 0));
        send.iter().for_each(|send| assert_eq!(send.test(), Ok(None)));
        rank.barrier();

        let report = wait_for("a report", || {
            assert_eq!(receive.test(), Ok(None));
            log::take_warnings().pop()
        });
        assert!(start.elapsed() >= PATIENCE, "it came after {:?}", start.elapsed());
        let (way, transfer) = if rank.me == 0 { ("to", "send") } else { ("from", "receive") };
        let oldest = format!("1 posted, 0 completed; the oldest is a {transfer} of {LENGTH} bytes");
        assert_holds(&report, &[&format!("{way} 127.0.0.1 (tcp): stalled for 1"), &oldest]);
        let state =
            |direction| numbers(&find(&own_counters()["net"], "direction", direction), STATE);
        assert_eq!(state(transfer), [1, 1, 1]);
        if rank.me == 0 {
            assert_eq!(state("receive"), [1, 0, 0]);
        }
        rank.barrier();
        Request::wait_all([receive, send.unwrap_or_else(|| sender.send(&message, 0))]);
        rank.barrier();
    });
}
