//! What the counters say of known traffic.

use genever_collectives::{Call, Collective, Communicator, Datatype, RawStream};
use genever_harness::tables::{
    Contexts, Group, Job, Kind, Net, NetTable, Request, Shape, Table, Wqe, log,
};
use genever_transport::{Settings, Space};
use serde_json::json;

use crate::support::{find, numbers, own_counters};

const COUNTS: [&str; 6] = ["operations", "bytes", "in_flight", "errors", "reconnects", "stalls"];

#[test]
fn work_is_counted_by_peer_and_queue_and_outlasts_its_queues() {
    Job::new(2).run(|rank| {
        let (group, peer) = (Group::connect(rank, Table::LATEST), rank.next());
        let window = group.window(20_000);
        let contexts = Contexts::create(&group, Shape { contexts: 2, ..Shape::SMALL }).unwrap();
        let (first, second) = (contexts.gin(0), contexts.gin(1));
        let (near, far) = (window.local(0), window.remote(peer, 10_000));
        let put = || Wqe::write(near, far, 1000);
        let posted = first.queue(peer).post(&[put(), put(), put(), first.signal_add(peer, 0, 1)]);
        first.count(peer, posted.end - 1, 0);
        second.queue(peer).post(&[Wqe::read(near, far, 77)]);
        second.queue(rank.me).post(&[Wqe::inline(&[1; 4], window.remote(rank.me, 5000))]);
        first.wait_counter(0, 1);
        [first, second].iter().for_each(|gin| gin.flush());

        let shown = own_counters()["groups"][0].clone();
        assert_eq!(numbers(&shown, ["rank", "ranks"]), [rank.me as u64, 2]);
        let to = |peer| find(&own_counters()["groups"][0]["peers"], "peer", peer);
        assert_eq!(to(peer)["link"], rank.link());
        assert_eq!(numbers(&to(peer), COUNTS), [5, 3077, 0, 0, 0, 0]);
        assert_eq!(numbers(&to(rank.me), COUNTS), [1, 4, 0, 0, 0, 0]);
        let queue = |number: u32| {
            let queue = find(&shown["queues"], "number", number);
            (
                numbers(&queue, ["peer", "context", "operations", "bytes"]),
                queue["companion"] == true,
            )
        };
        assert_eq!(queue(first.queue(peer).number()), ([peer as u64, 0, 4, 3000], false));
        assert_eq!(queue(second.queue(peer).number()), ([peer as u64, 1, 1, 77], false));
        assert_eq!(queue(first.companion(peer).number()), ([peer as u64, 0, 2, 0], true));

        drop(contexts);
        assert_eq!(numbers(&to(peer), COUNTS), [5, 3077, 0, 0, 0, 0]);
        assert_eq!(own_counters()["groups"][0]["queues"], json!([]));
    });
}

#[test]
fn a_failed_queue_is_one_error_and_has_nothing_in_flight() {
    Job::new(1).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let (contexts, window) = (Contexts::small(&group), group.window(1000));
        group.expect_faults();
        let put = |length| Wqe::write(window.local(0), window.remote(0, 500), length);
        let queue = contexts.gin(0).queue(0);
        let posted = queue.post(&[put(10), put(501), put(10)]);
        assert!(queue.completion(posted.end - 1).is_err());
        log::expect_warning(&["overruns"]);
        assert_eq!(numbers(&own_counters()["groups"][0]["peers"][0], COUNTS), [1, 10, 0, 1, 0, 0]);
    });
}

#[test]
fn net_messages_are_counted_at_both_ends() {
    Job::new(2).once().run(|rank| {
        let net = Net::new(rank, NetTable::V12);
        let (sender, receiver) = net.ring();
        let room = receiver.buffer(Kind::Heap, &vec![0; 1 << 20]);
        for length in [0, 100, 700_000 + rank.me] {
            let message = sender.buffer(Kind::Heap, &vec![1; length]);
            Request::wait_all([receiver.receive(&room), sender.send(&message, 0)]);
        }
        let _waiting = receiver.receive(&room);

        let shown = own_counters();
        for list in ["net", "connections"] {
            let [sent, received] =
                ["send", "receive"].map(|it| find(&shown[list], "direction", it));
            assert_eq!((&sent["peer"], &sent["link"]), (&json!("127.0.0.1"), &json!("tcp")));
            assert_eq!(numbers(&sent, COUNTS), [3, 700_100 + rank.me as u64, 0, 0, 0, 0]);
            assert_eq!(numbers(&received, COUNTS), [3, 700_100 + rank.next() as u64, 1, 0, 0, 0]);
        }
        rank.barrier();
    });
}

#[test]
fn collectives_are_counted_with_the_size_of_their_longer_buffer() {
    Job::new(2).once().run(|rank| {
        let (settings, space) = (Settings::from_environment().unwrap(), Space::host());
        let gather = |mine: &[u8]| Ok(rank.all_gather(mine).concat());
        let group = genever_transport::Group::join(rank.me, &space, &settings, gather, &|| false);
        let mut communicator = Communicator::new(&group.unwrap(), settings.timeout).unwrap();
        let [input, output] = [0; 2].map(|_| space.allocate(800).unwrap());
        for collective in [Collective::AllReduce, Collective::AllGather, Collective::AllReduce] {
            let call = Call::new(collective, input.address(), output.address(), 100, Datatype::F32);
            // SAFETY: each buffer has room for 100 elements of each rank.
            unsafe { communicator.enqueue(&call, RawStream::default()) }.unwrap();
        }
        let shown = own_counters()["collectives"].clone();
        let keys = ["served", "served_bytes", "passed_on"];
        assert_eq!(numbers(&find(&shown, "name", "all-reduce"), keys), [2, 800, 0]);
        assert_eq!(numbers(&find(&shown, "name", "all-gather"), keys), [1, 800, 0]);
        rank.barrier();
    });
}
