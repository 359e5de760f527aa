//! Queues to only the ranks that are not mapped, which may be none.

use genever_transport::{
    Endpoint, EndpointOptions, Peers, Poster, QueueOptions, Queues, RingMemory,
};

use crate::support::{barrier, connect, job, on_host, warnings, word};

/// Each rank's peers: none at all, and then none on rank 0 only.
const LISTS: [[&[usize]; 3]; 2] = [[&[], &[], &[]], [&[], &[2], &[1]]];

#[test]
fn a_poster_may_have_no_peers() {
    job(3).run(|rank| {
        let group = connect(rank, &on_host(rank, "aab"));
        for lists in LISTS {
            let (list, owned) = (lists[rank.me], group.allocate_window(16).unwrap());
            let (window, memory) = (owned.window(), owned.memory());
            memory.write(0, &(rank.me as u64 + 7).to_ne_bytes()).unwrap();
            group.map_window(window).unwrap();
            let options = QueueOptions { signals: 1, ..QueueOptions::default() };
            let poster = Poster::with_peers(&group, &options, &Peers::List(list.to_vec())).unwrap();
            for peer in (0..3).filter(|&peer| peer != rank.me) {
                let signal = Some((poster.signal(0, 0).unwrap(), 1));
                let put = poster.put(0, peer, (window.at(0), window.at(8), 8), signal);
                assert_eq!(put.is_ok(), list.contains(&peer), "{put:?}");
            }
            poster.wait_signal(0, 0, list.len() as u64).unwrap();
            assert_eq!(word(memory, 1), list.first().map_or(0, |&peer| peer as u64 + 7));
            poster.queues().check().unwrap();
            barrier(&group);
        }
        assert_eq!(warnings(), [""; 0]);
    });
}

#[test]
fn kernels_may_have_no_peers() {
    job(3).on_a_gpu().run(|rank| {
        let group = connect(rank, &on_host(rank, "aab"));
        for lists in LISTS {
            let peers = Peers::List(lists[rank.me].to_vec());
            let options = EndpointOptions { contexts: 2, ..EndpointOptions::default() };
            let endpoint =
                Endpoint::with_sole_senders_to(&group, &options, &peers, RingMemory::Gpu).unwrap();
            endpoint.prepare();
            let queues = Queues::with_peers(&group, &QueueOptions::default(), &peers).unwrap();
            let mut expected = [lists[rank.me], &[rank.me]].concat();
            expected.sort_unstable();
            assert_eq!(queues.peers(), expected);
            assert_eq!((endpoint.check(), queues.check()), (Ok(()), Ok(())));
            barrier(&group);
        }
        assert_eq!(warnings(), [""; 0]);
    });
}
