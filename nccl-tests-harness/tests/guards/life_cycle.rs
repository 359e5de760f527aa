//! Threads, descriptors and memory return to where they began.

use std::mem::forget;
use std::ptr::null_mut;

use genever_gin_abi::nccl::Status;
use genever_harness::tables::{
    Contexts, Group, Job, Kind, Listening, Net, NetTable, Rank, Table, linger, log, ok, unload,
};

use crate::scenarios::{all_to_all, pass_message};
use crate::support::{TABLES, net_round, one_sided_round, use_all_tables};
use crate::usage::{EXACT_MEMORY, Usage, idle_share};

fn leaves_nothing(job: Job, rounds: usize, round: impl Fn(&Rank, usize)) {
    job.env("GLIBC_TUNABLES", EXACT_MEMORY).run(|rank| {
        use_all_tables(rank);
        log::take_notes();
        linger();
        let start = Usage::now();
        for index in 0..rounds {
            round(rank, index);
            log::take_notes();
        }
        start.expect_again();
        // The virtual ConnectX closes descriptors when a peer's process ends.
        rank.barrier();
    });
}

#[test]
fn a_thousand_rounds_leave_nothing() {
    leaves_nothing(Job::new(2), 1000, |rank, index| match TABLES.get(index % 3) {
        Some(&table) => one_sided_round(rank, table),
        None => net_round(rank),
    });
}

/// On a GPU, rank 0 has already sent its memory's descriptor when rank 1's registration fails.
#[test]
fn a_registration_that_fails_on_one_rank_leaves_no_descriptor() {
    Job::new(2).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let (memory, table) = (group.window(64), Table::LATEST.windows());
        let before = Usage::now().descriptors;
        for _ in 0..20 {
            let (data, kind) = (memory.span(0, 64), memory.pointer_type());
            let (on, length) = (group.pointer(), if rank.me == 0 { 64 } else { 0 });
            // SAFETY: the group is open and the outputs are valid.
            let status = unsafe {
                (table.reg_mr_sym)(on, data, length, kind, 0, &mut null_mut(), &mut null_mut())
            };
            assert_ne!(status, Status::SUCCESS);
        }
        log::expect_warning(&["cannot be a window"]);
        log::take_warnings();
        // The last descriptor may still be on its way.
        assert!(Usage::now().descriptors <= before + 2, "{before} before, and {:?}", Usage::now());
    });
}

/// This happens when a communicator is aborted while it connects.
#[test]
fn a_connection_that_is_given_up_half_made_leaves_nothing() {
    leaves_nothing(Job::new(1).on_a_network(), 5, |rank, _| {
        let net = Net::new(rank, NetTable::V12);
        let (mut handle, listener) = net.listen(0).unwrap();
        crate::sockets::drop_all_packets();
        assert!(net.connect(&mut handle).unwrap().is_none(), "the listener hears nothing");
        // SAFETY: the listener is open.
        ok(unsafe { (net.slots.close_listen)(listener) });
    });
}

#[test]
fn a_hundred_reloads_leave_nothing() {
    leaves_nothing(Job::new(1).on_a_network(), 100, |rank, _| {
        // SAFETY: each round looks its tables up afresh.
        unsafe { unload() };
        use_all_tables(rank);
    });
}

/// The engine's threads keep running after `dlclose`, and the exit handler runs at the end.
#[test]
fn unloading_with_a_communicator_open_does_no_harm() {
    Job::new(2).once().run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let (contexts, window) = (Contexts::small(&group), group.window(4000));
        // SAFETY: the harness looks a table up for each call.
        unsafe { unload() };
        linger();
        all_to_all(rank, contexts.gin(0), &window, 0);
    });
}

/// Returns permutation number `index` of the 24 that four things have.
fn order<T>(things: [T; 4], mut index: usize) -> Vec<T> {
    let mut things = Vec::from(things);
    let mut take = |count| {
        let thing = things.remove(index % count);
        index /= count;
        thing
    };
    (1..=4).rev().map(&mut take).collect()
}

/// The two ranks take different orders, and do not wait for each other.
#[test]
fn a_group_can_be_closed_in_any_order() {
    leaves_nothing(Job::new(2).on_a_network(), 48, |rank, index| {
        let table = TABLES[index / 24];
        let (spare, group) = (Listening::new(rank, table), Group::connect(rank, table));
        let (contexts, window) = (Contexts::small(&group), group.window_in(Kind::Heap, 4000));
        if table != Table::Rma {
            all_to_all(rank, contexts.gin(0), &window, index);
        }
        let (slots, on) = (table.slots(), group.pointer());
        // SAFETY: a closed parent's children may still be closed, and nothing else uses them.
        let calls: [&dyn Fn() -> _; 4] = unsafe {
            [
                &|| (slots.dereg_mr_sym)(on, window.pointer()),
                &|| (slots.destroy_context)(contexts.pointer()),
                &|| (slots.close_coll)(on),
                &|| (slots.close_listen)(spare.pointer()),
            ]
        };
        order(calls, index + 7 * rank.me).iter().for_each(|call| ok(call()));
        forget(contexts);
    });
}

#[test]
fn net_connections_can_be_closed_in_any_order() {
    leaves_nothing(Job::new(2).on_a_network(), 24, |rank, index| {
        let net = Net::new(rank, NetTable::V12);
        let (ring, (_, spare)) = (net.ring(), net.listen(0).unwrap());
        // TCP stripes a long message. The virtual ConnectX would keep buffers for one, like a leak.
        pass_message(rank, &ring, Kind::Heap, if rank.link() == "tcp" { 600_000 } else { 4000 });
        let (slots, buffer) = (&net.slots, ring.0.buffer(Kind::Heap, &[0; 64]).into());
        let buffer: std::cell::Cell<Option<_>> = std::cell::Cell::new(buffer);
        // SAFETY: as above.
        let calls: [&dyn Fn(); 4] = unsafe {
            [
                &|| drop(buffer.take()),
                &|| ok((slots.close_send)(ring.0.pointer())),
                &|| ok((slots.close_recv)(ring.1.pointer())),
                &|| ok((slots.close_listen)(spare)),
            ]
        };
        order(calls, index + 7 * rank.me).iter().for_each(|call| call());
    });
}

#[test]
fn idle_communicators_take_under_two_percent_of_a_core() {
    Job::new(2).on_a_network().run(|rank| {
        let groups = TABLES.map(|table| Group::connect(rank, table));
        let contexts = groups.each_ref().map(Contexts::small);
        let (net, window) = (Net::new(rank, NetTable::V12), groups[0].window(2_400_000));
        let ring = net.ring();
        all_to_all(rank, contexts[0].gin(0), &window, 0);
        pass_message(rank, &ring, Kind::Heap, 600_000);
        // Whatever else the machine does can only add to a measurement.
        let mut shares = Vec::new();
        let is_low = |_| {
            shares.push(idle_share());
            shares.iter().any(|&share| share < 0.02)
        };
        assert!((0..3).any(is_low), "{shares:?}");
        rank.barrier();
    });
}
