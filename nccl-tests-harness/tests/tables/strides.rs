//! Contexts that NCCL creates for some ranks only: those of a stride, or of a list.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Acquire;

use genever_gin_abi::nccl::Status;
use genever_harness::tables::{
    Addressed, Contexts, Group, Job, Rank, Shape, Table, Wqe, log, pattern, wait_until,
};

const SHAPE: Shape = Shape { contexts: 3, ..Shape::SMALL };
const BLOCK: usize = 3000;

fn listed(list: &[i32]) -> Addressed<'_> {
    Addressed { list, ..Addressed::ALL }
}

/// In each context, puts a block with a signal and a counter to `targets`, and expects those of `senders`.
fn exchange(rank: &Rank, group: &Group, contexts: &Contexts, targets: &[usize], senders: &[usize]) {
    let window = group.window((1 + rank.count) * BLOCK);
    for context in 0..contexts.count() {
        let gin = contexts.gin(context);
        window.write(0, &pattern(&[context, rank.me], BLOCK));
        for &peer in targets {
            let put =
                Wqe::write(window.local(0), window.remote(peer, (1 + rank.me) * BLOCK), BLOCK);
            let posted = gin.queue(peer).post(&[put, gin.signal_add(peer, rank.me, 1)]);
            gin.count(peer, posted.end - 1, 0);
        }
        for &sender in senders {
            gin.wait_signal(sender, 1);
            window.expect((1 + sender) * BLOCK, &pattern(&[context, sender], BLOCK));
        }
        gin.wait_counter(0, targets.len() as u64);
        // As in NCCL, a flush looks at the entries of all ranks.
        gin.flush();
        rank.barrier();
        for other in (0..rank.count).filter(|other| !senders.contains(other)) {
            assert_eq!(gin.signal(other).load(Acquire), 0);
        }
    }
}

/// How many different send rings kernels can reach.
fn rings(rank: &Rank, contexts: &Contexts) -> usize {
    let mut addresses = HashSet::new();
    for gin in (0..contexts.count()).map(|context| contexts.gin(context)) {
        let queues = (0..rank.count).flat_map(|peer| [gin.queue(peer), gin.companion(peer)]);
        addresses.extend(queues.map(|queue| queue.ring_address()));
    }
    addresses.len()
}

#[test]
fn a_stride_has_rings_for_its_rail_only() {
    Job::new(4).run(|rank| {
        let group = Group::connect(rank, Table::V14(2));
        let contexts =
            Contexts::create_for(&group, SHAPE, Addressed { stride: 2, list: &[] }).unwrap();
        // Two rings for each of two peers in three contexts, and one that all other entries share.
        assert_eq!(rings(rank, &contexts), 2 * 2 * 3 + 1);
        let rail = [[0, 2], [1, 3]][rank.me % 2];
        exchange(rank, &group, &contexts, &rail, &rail);
    });
}

#[test]
fn a_stride_that_names_no_team_stands_for_all_ranks() {
    Job::new(3).once().run(|rank| {
        let group = Group::connect(rank, Table::V14(1));
        for stride in [0, 2] {
            let contexts =
                Contexts::create_for(&group, SHAPE, Addressed { stride, list: &[] }).unwrap();
            exchange(rank, &group, &contexts, &[0, 1, 2], &[0, 1, 2]);
        }
    });
}

#[test]
fn lists_may_differ_in_length_and_need_not_name_their_own_rank() {
    Job::new(4).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let list = [&[3, 1, 2][..], &[0], &[0, 2, 0], &[0]][rank.me];
        let contexts = Contexts::create_for(&group, SHAPE, listed(list)).unwrap();
        assert_eq!(rings(rank, &contexts), if rank.me == 0 { 2 * 4 * 3 } else { 2 * 2 * 3 + 1 });
        let peers = if rank.me == 0 { vec![0, 1, 2, 3] } else { vec![0, rank.me] };
        exchange(rank, &group, &contexts, &peers, &peers);
    });
}

#[test]
fn a_rank_reaches_peers_that_do_not_list_it() {
    Job::new(3).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let list = [&[][..], &[2], &[2]][rank.me];
        let contexts = Contexts::create_for(&group, SHAPE, listed(list)).unwrap();
        let targets = [&[0, 1, 2][..], &[2], &[]][rank.me];
        let senders = [&[0][..], &[0], &[0, 1]][rank.me];
        exchange(rank, &group, &contexts, targets, senders);
    });
}

#[test]
fn a_put_to_another_rank_fails_and_is_reported() {
    Job::new(4).run(|rank| {
        let group = Group::connect(rank, Table::V14(2));
        group.expect_faults();
        let contexts =
            Contexts::create_for(&group, SHAPE, Addressed { stride: 2, list: &[] }).unwrap();
        let (gin, window) = (contexts.gin(1), group.window(8));
        if rank.me == 0 {
            let (put, queue) = (Wqe::inline(b"stranger", window.remote(3, 0)), gin.queue(3));
            queue.post(&[put, gin.signal_add(3, 0, 1)]);
            let counting = gin.count(3, 1, 0);
            assert!(queue.completion(0).is_err() && queue.completion(1).is_err());
            assert!(gin.companion(3).completion(counting.end - 1).is_err());
            wait_until("the error", || contexts.has_error());
            log::expect_warning(&["rank 0", "posted to rank 3", "2 of the 4 ranks"]);
        }
        rank.barrier();
        window.expect(0, &[0; 8]);
        assert_eq!([gin.signal(0), gin.counter(0)].map(|value| value.load(Acquire)), [0; 2]);
        assert_eq!(contexts.has_error(), rank.me == 0);
    });
}

#[test]
fn bad_strides_and_lists_are_refused() {
    Job::new(2).once().run(|rank| {
        for (table, addressed, cause) in [
            (Table::V14(2), Addressed { stride: -8, list: &[] }, "rank stride is -8"),
            (Table::Rma, Addressed { stride: -1, list: &[] }, "rank stride is -1"),
            (Table::LATEST, listed(&[0, -3]), "peer is -3"),
            (Table::LATEST, listed(&[0, 2]), "names rank 2, but the group has 2 ranks"),
        ] {
            let group = Group::connect(rank, table);
            let refusal = Contexts::create_for(&group, SHAPE, addressed).err();
            assert_eq!(refusal, Some(Status::INVALID_USAGE));
            log::expect_warning(&[cause]);
            rank.barrier();
        }
    });
}
