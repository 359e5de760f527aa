//! A rank that is killed, exits or is partitioned must be told apart from one that is slow or has had a reset.

use std::process::exit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use genever_gin_abi::nccl::Status;
use genever_harness::tables::{
    Contexts, Group, Job, Kind, Listening, Memory, Net, NetTable, Shape, Table, Wqe, linger, log,
    ok, pattern,
};

use crate::sockets;
use crate::support::{TABLES, expect_error, register, signal};

/// The victims are the root of the bootstrap tree, an inner rank and a leaf.
#[test]
fn a_killed_rank_is_named_within_five_seconds_even_after_resets() {
    for (table, victim) in [(Table::LATEST, 0), (Table::Rma, 1), (Table::V11, 4)] {
        Job::new(5).once().victim(victim).run(|rank| {
            let group = Group::connect(rank, table);
            group.expect_faults();
            let contexts = Contexts::small(&group);
            rank.barrier();
            sockets::connections().iter().for_each(|socket| _ = sockets::reset(socket));
            rank.barrier();
            if rank.me == victim {
                rank.die();
            }
            expect_error(&contexts, 5, &[&format!("rank {victim} is gone")]);
        });
    }
}

/// Nothing is posted, so the only connections are the tree's.
#[test]
fn set_up_goes_on_through_resets() {
    Job::new(4).once().run(|rank| {
        let (listening, done) = (Listening::new(rank, Table::LATEST), AtomicBool::new(false));
        std::thread::scope(|scope| {
            let resetter = scope.spawn(|| {
                let (mut random, mut resets) = (fastrand::Rng::with_seed(rank.me as u64), 0);
                while !done.load(Relaxed) {
                    resets +=
                        random.choice(sockets::connections()).filter(sockets::reset).iter().count();
                    sleep(Duration::from_micros(random.u64(..20_000)));
                }
                resets
            });
            let group = listening.connect().unwrap();
            let contexts = Contexts::small(&group);
            for _ in 0..40 {
                drop(group.window_in(Kind::Heap, 64));
                sleep(Duration::from_millis(5));
            }
            done.store(true, Relaxed);
            assert!(resetter.join().unwrap() > 0 && !contexts.has_error());
        });
    });
}

#[test]
fn a_rank_that_is_killed_before_it_connects_is_named_long_before_the_timeout() {
    for victim in [0, 1] {
        Job::new(2).once().env("GENEVER_TIMEOUT", "1h").victim(victim).run(|rank| {
            let listening = Listening::new(rank, Table::LATEST);
            if rank.me == victim {
                rank.die();
            }
            assert_eq!(listening.connect().err(), Some(Status::REMOTE_ERROR));
            log::expect_warning(&[&format!("rank {victim} is gone")]);
        });
    }
}

/// An idle connection fails when its keep-alive probes go unanswered. After a reset, the reconnect times out.
#[test]
fn a_host_beyond_a_partition_is_named_within_the_timeout() {
    for (table, after_reset) in [(Table::LATEST, false), (Table::Rma, true)] {
        Job::new(3).once().env("GENEVER_TIMEOUT", "3s").run(|rank| {
            let group = Group::connect(rank, table);
            group.expect_faults();
            let contexts = Contexts::small(&group);
            rank.barrier();
            sockets::drop_all_packets();
            rank.barrier();
            if rank.me != 0 {
                if after_reset {
                    assert!(sockets::connections().iter().all(sockets::reset));
                }
                expect_error(&contexts, 3 + 2, &["rank 0 is gone", "does not answer"]);
            }
            drop(contexts);
            drop(group);
            log::take_warnings();
        });
    }
}

/// The partition is a filter on TCP sockets, which RDMA traffic does not pass through.
#[test]
fn a_receive_from_beyond_a_partition_fails_within_the_timeout() {
    Job::new(2).on("tcp").env("GENEVER_TIMEOUT", "4s").run(|rank| {
        let net = Net::new(rank, NetTable::V12);
        let (_sender, receiver) = net.ring();
        let buffer = receiver.buffer(Kind::Heap, &[0; 64]);
        let request = receiver.receive(&buffer);
        rank.barrier();
        sockets::drop_all_packets();
        let start = Instant::now();
        assert_eq!(request.wait(), Err(Status::REMOTE_ERROR));
        assert!(start.elapsed().as_secs() < 4 + 2, "it took {:?}", start.elapsed());
        log::expect_warning(&["the connection from 127.0.0.1:"]);
        rank.barrier();
        log::take_warnings();
    });
}

/// Rank 1 is stopped for longer than the timeout. Its connections are reset, and more data is on the way
/// to it than sockets and rings hold.
#[test]
fn a_stopped_rank_is_waited_for_and_loses_nothing() {
    const LENGTH: usize = 24 << 20;
    Job::new(2).env("GENEVER_TIMEOUT", "3s").run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let (contexts, window) = (Contexts::small(&group), group.window_in(Kind::Heap, LENGTH));
        let (gin, stopped) = (contexts.gin(0), rank.processes()[1]);
        if rank.me == 1 {
            gin.wait_signal(0, 1);
            return window.expect(0, &pattern(&[], LENGTH));
        }
        signal(stopped, libc::SIGSTOP);
        assert!(sockets::connections().iter().all(sockets::reset));
        window.write(0, &pattern(&[], LENGTH));
        let put = Wqe::write(window.local(0), window.remote(1, 0), LENGTH);
        let posted = gin.queue(1).post(&[put, gin.signal_add(1, 0, 1)]);
        sleep(Duration::from_millis(4500));
        assert!(gin.queue(1).poll(posted.end - 1).is_none() && !contexts.has_error());
        signal(stopped, libc::SIGCONT);
        gin.flush();
    });
}

/// A connection carries 2,048 operations unacknowledged, or 256 that are striped.
#[test]
fn more_operations_than_a_connection_holds_wait_for_a_stopped_rank() {
    const EACH: usize = 100;
    for (count, length, gets) in [(24, 8, false), (24, 8, true), (3, 512 << 10, false)] {
        Job::new(2).run(|rank| {
            let group = Group::connect(rank, Table::LATEST);
            let shape = Shape { contexts: count as _, signals: 0, counters: 0, depth: 128 };
            let (contexts, stopped) =
                (Contexts::create(&group, shape).unwrap(), rank.processes()[1]);
            // Long operations overlap, to keep the window small.
            let total = 8 * (count * EACH - 1) + length;
            let (window, source) = (group.window_in(Kind::Heap, total), usize::from(gets));
            if rank.me == source {
                window.write(0, &pattern(&[], total));
            }
            rank.barrier();
            if rank.me == 0 {
                signal(stopped, libc::SIGSTOP);
                for index in 0..count * EACH {
                    let transfer = if gets { Wqe::read } else { Wqe::write };
                    let (here, there) = (window.local(8 * index), window.remote(1, 8 * index));
                    contexts.gin(index / EACH).queue(1).post(&[transfer(here, there, length)]);
                }
                sleep(Duration::from_millis(200));
                signal(stopped, libc::SIGCONT);
                (0..count).for_each(|context| contexts.gin(context).flush());
            }
            rank.barrier();
            window.expect(0, &pattern(&[], total));
        });
    }
}

/// Four throttled TCP streams need about three seconds for the put, in which no work request completes.
#[test]
fn closing_waits_for_a_long_put_on_a_slow_network() {
    const LENGTH: usize = 12 << 20;
    Job::new(2).on("tcp").run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let (contexts, window) = (Contexts::small(&group), group.window_in(Kind::Heap, LENGTH));
        let gin = contexts.gin(0);
        if rank.me == 1 {
            gin.wait_signal(0, 1);
            return window.expect(0, &pattern(&[], LENGTH));
        }
        let put = Wqe::write(window.local(0), window.remote(1, 0), LENGTH);
        gin.queue(1).post(&[put]);
        gin.flush();
        sockets::throttle(1 << 20);
        window.write(0, &pattern(&[], LENGTH));
        gin.queue(1).post(&[put, gin.signal_add(1, 0, 1)]);
    });
}

/// `ncclCommAbort` closes a group in this way.
#[test]
fn closing_takes_under_five_seconds_though_a_stopped_rank_holds_work_up() {
    Job::new(2).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let (contexts, staged) = (Contexts::small(&group), group.window_in(Kind::Heap, 64));
        let (others, stopped) = ([(); 8].map(|()| group.window(64)), rank.processes()[1]);
        if rank.me == 0 {
            signal(stopped, libc::SIGSTOP);
            (0..10).for_each(|_| linger());
            contexts.gin(0).queue(1).post(&[Wqe::inline(b"stuck", staged.remote(1, 0))]);
            let start = Instant::now();
            // SAFETY: the group is open, and closing it again does nothing.
            ok(unsafe { (Table::LATEST.slots().close_coll)(group.pointer()) });
            assert!(start.elapsed().as_secs() < 5, "it took {:?}", start.elapsed());
            log::expect_warning(&["1 work requests incomplete"]);
            signal(stopped, libc::SIGCONT);
        }
        drop((others, staged));
        std::mem::forget(contexts);
        drop(group);
        log::take_warnings();
    });
}

/// Rank 0 is the root of the bootstrap tree, and rank 1 relays between it and rank 3.
#[test]
fn a_rank_that_closes_while_the_others_wait_for_it_is_named_long_before_the_timeout() {
    for leaver in [0, 1] {
        Job::new(4).once().env("GENEVER_TIMEOUT", "1h").run(|rank| {
            let (memory, group) =
                (Memory::new(Kind::Heap, 64), Group::connect(rank, Table::LATEST));
            group.expect_faults();
            rank.barrier();
            if rank.me == leaver {
                return sleep(Duration::from_millis(300));
            }
            assert_eq!(register(Table::LATEST, &group, &memory), Err(Status::REMOTE_ERROR));
            log::expect_warning(&[&format!("rank {leaver} has closed the group")]);
        });
    }
}

#[test]
fn an_exit_without_closing_is_no_fault_until_a_step_needs_the_rank() {
    for (table, leaver) in TABLES.into_iter().zip([0, 3]) {
        Job::new(4).once().env("GENEVER_TIMEOUT", "1h").exits(leaver, 0).run(|rank| {
            let (memory, group) = (Memory::new(Kind::Heap, 64), Group::connect(rank, table));
            group.expect_faults();
            let contexts = Contexts::small(&group);
            if rank.me == leaver {
                exit(0);
            }
            rank.outlive(leaver);
            (0..10).for_each(|_| linger());
            assert!(!contexts.has_error() && log::take_warnings().is_empty());
            rank.barrier();
            assert_eq!(register(table, &group, &memory), Err(Status::REMOTE_ERROR));
            log::expect_warning(&[&format!("rank {leaver} has exited")]);
        });
    }
}

/// One rank exits straight after posting, and another as soon as it has what it waited for.
#[test]
fn an_exit_without_closing_loses_nothing_and_fails_only_later_puts() {
    const LENGTH: usize = 12 << 20;
    Job::new(3).env("GENEVER_TIMEOUT", "1h").exits(0, 0).exits(2, 0).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let (contexts, window) = (Contexts::small(&group), group.window_in(Kind::Heap, LENGTH));
        let (gin, next) = (contexts.gin(0), rank.next());
        let put = Wqe::write(window.local(0), window.remote(next, 0), LENGTH);
        if rank.me == 0 {
            window.write(0, &pattern(&[], LENGTH));
        } else {
            gin.wait_signal(0, 1);
        }
        if rank.me != 2 {
            gin.queue(next).post(&[put, gin.signal_add(next, 0, 1)]);
        }
        if rank.me != 1 {
            exit(0);
        }
        gin.flush();
        window.expect(0, &pattern(&[], LENGTH));
        [0, 2].into_iter().for_each(|peer| rank.outlive(peer));
        assert!(!contexts.has_error() && log::take_warnings().is_empty());
        gin.queue(2).post(&[gin.signal_add(2, 0, 1), Wqe::inline(b"late", window.remote(2, 0))]);
        expect_error(&contexts, 5, &["peer 2"]);
        drop((window, contexts));
        drop(group);
        log::take_warnings();
    });
}

#[test]
fn a_message_arrives_though_its_sender_exits_at_once() {
    const LENGTH: usize = 3 << 20;
    Job::new(2).on_a_network().exits(0, 0).run(|rank| {
        let net = Net::new(rank, NetTable::V12);
        let (sender, receiver) = net.ring();
        if rank.me == 0 {
            let buffer = sender.buffer(Kind::Heap, &pattern(&[], LENGTH));
            sender.send(&buffer, 0).wait().unwrap();
            exit(0);
        }
        let buffer = receiver.buffer(Kind::Heap, &vec![0; LENGTH]);
        (0..10).for_each(|_| linger());
        assert_eq!(receiver.receive(&buffer).wait(), Ok(vec![LENGTH]));
        buffer.expect(0, &pattern(&[], LENGTH));
        rank.outlive(0);
    });
}

/// The exit must become an error, since a kernel may be waiting for the rank's signal.
#[test]
fn an_exit_without_closing_is_an_error_for_who_asks_after_the_timeout() {
    Job::new(3).once().env("GENEVER_TIMEOUT", "3s").exits(2, 0).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let contexts = Contexts::small(&group);
        if rank.me == 2 {
            exit(0);
        }
        rank.outlive(2);
        sleep(Duration::from_millis(3500));
        assert!(log::take_warnings().is_empty());
        expect_error(&contexts, 5, &["rank 2 exited without closing"]);
    });
}

#[test]
fn an_exit_with_an_error_is_a_fault_at_once() {
    Job::new(3).once().exits(1, 3).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let contexts = Contexts::small(&group);
        rank.barrier();
        if rank.me == 1 {
            exit(3);
        }
        expect_error(&contexts, 5, &["rank 1 has exited with status 3"]);
    });
}
