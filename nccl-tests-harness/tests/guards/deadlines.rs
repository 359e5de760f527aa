//! A rank that does not arrive is named, at each step of each table.

use std::time::{Duration, Instant};

use genever_gin_abi::nccl::Status;
use genever_harness::tables::{
    Contexts, Group, Job, Kind, Listening, Memory, Net, NetTable, Shape, Table, linger, log,
    wait_for, wait_until,
};

use crate::scenarios::pass_message;
use crate::support::register;

const TIMEOUT: Duration = Duration::from_secs(3);

/// Rank 2 stops before `step`, and the others must time out and name it.
fn is_named_at(step: &str, table: Table) {
    Job::new(3).once().env("GENEVER_TIMEOUT", "3s").run(|rank| {
        let expect_failure = |call: &mut dyn FnMut() -> Option<Status>| {
            if rank.me != 2 {
                let start = Instant::now();
                assert_eq!(call(), Some(Status::REMOTE_ERROR));
                assert!((TIMEOUT / 3..2 * TIMEOUT).contains(&start.elapsed()));
                log::expect_warning(&["rank 2 did not arrive at", step, "GENEVER_TIMEOUT"]);
            }
            rank.barrier();
        };
        let memory = Memory::new(Kind::Heap, 64);
        if step == "connect" {
            let mut listening = Some(Listening::new(rank, table));
            expect_failure(&mut || listening.take()?.connect().err());
        } else {
            let group = Group::connect(rank, table);
            expect_failure(&mut || match step {
                "creating" => Contexts::create(&group, Shape::SMALL).err(),
                _ => register(table, &group, &memory).err(),
            });
        }
        log::take_warnings();
    });
}

#[test]
fn a_rank_that_never_registers_is_named() {
    is_named_at("registering", Table::LATEST);
}

#[test]
fn a_rank_that_never_connects_is_named_on_the_rma_table() {
    is_named_at("connect", Table::Rma);
}

#[test]
fn a_rank_that_never_creates_its_contexts_is_named_on_the_rma_table() {
    is_named_at("creating", Table::Rma);
}

#[test]
fn a_rank_that_never_registers_is_named_on_the_rma_table() {
    is_named_at("registering", Table::Rma);
}

#[test]
fn a_late_sender_is_reported_once_and_still_accepted() {
    Job::new(1).on_a_network().env("GENEVER_TIMEOUT", "3s").run(|rank| {
        let net = Net::new(rank, NetTable::V12);
        let ((mut handle, listener), start) = (net.listen(0).unwrap(), Instant::now());
        // SAFETY: the listener is open until there is a receiver.
        let accept = || unsafe { net.accept(listener) };
        let warnings = wait_for("a warning", || {
            assert!(accept().is_none());
            Some(log::take_warnings()).filter(|warnings| !warnings.is_empty())
        });
        assert!(warnings[0].starts_with("no sender has connected to 127.0.0.1:"), "{warnings:?}");
        assert!(start.elapsed() >= TIMEOUT);
        linger();
        // Over RDMA, neither end finishes unless the other is polled too.
        let (mut sender, mut receiver) = (None, None);
        wait_until("connect and accept", || {
            sender = sender.take().or_else(|| net.connect(&mut handle).unwrap());
            receiver = receiver.take().or_else(accept);
            sender.is_some() && receiver.is_some()
        });
        pass_message(rank, &sender.zip(receiver).unwrap(), Kind::Heap, 100);
    });
}
