//! Ranks that die, leave, come late or never come, and connections from processes that are no peers.

use std::collections::BTreeSet;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};

use genever_gin_abi::nccl::Status;
use genever_harness::tables::{
    Contexts, Group, Job, Kind, Listening, Net, NetTable, Shape, Table, Wqe, linger, log, pattern,
    wait_until,
};
use socket2::{SockRef, Socket};

use crate::support::{all_to_all, exercise, pass_message};

#[test]
fn a_killed_peer_is_reported_to_all_though_nothing_is_in_flight() {
    for (table, victim) in [(Table::LATEST, 0), (Table::V11, 2), (Table::Rma, 1)] {
        Job::new(3).victim(victim).run(|rank| {
            let group = Group::connect(rank, table);
            group.expect_faults();
            let contexts = Contexts::small(&group);
            assert!(!contexts.has_error());
            rank.barrier();
            if rank.me == victim {
                rank.die();
            }
            wait_until("queryLastError", || contexts.has_error());
            log::expect_warning(&[&format!("rank {victim}")]);
            rank.barrier();
            log::take_warnings();
        });
    }
}

/// Heap memory, because a put to mapped memory needs nothing of its owner.
#[test]
fn a_put_to_a_killed_peer_ends_in_an_error() {
    Job::new(2).victim(1).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let (contexts, window) = (Contexts::small(&group), group.window_in(Kind::Heap, 4000));
        let gin = contexts.gin(0);
        all_to_all(rank, gin, &window, 0);
        if rank.me == 1 {
            rank.die();
        }
        rank.outlive(1);
        wait_until("queryLastError", || contexts.has_error());
        let posted = gin.queue(1).post(&[Wqe::write(window.local(0), window.remote(1, 0), 4000)]);
        let counting = gin.count(1, posted.start, 0);
        assert!(gin.queue(1).completion(posted.start).is_err());
        assert!(gin.companion(1).completion(counting.end - 1).is_err());
        assert_eq!(gin.counter(0).load(Ordering::Acquire), 0);
        log::expect_warning(&["peer 1"]);
    });
}

#[test]
fn an_orderly_close_is_no_fault() {
    for leaver in [0, 2] {
        Job::new(3).run(|rank| {
            let group = Group::connect(rank, Table::LATEST);
            let (contexts, window) = (Contexts::small(&group), group.window(6000));
            all_to_all(rank, contexts.gin(0), &window, 0);
            if rank.me != leaver {
                rank.outlive(leaver);
                linger();
                assert!(!contexts.has_error());
                let (gin, other) = (contexts.gin(0), 3 - leaver - rank.me);
                gin.queue(other).post(&[gin.signal_add(other, 0, 1)]);
                gin.wait_signal(0, 1);
                gin.queue(other).flush();
            }
        });
    }
}

/// A kernel may end, and its communicator close, before its last put has left.
#[test]
fn what_was_posted_before_closing_arrives() {
    Job::new(2).run(|rank| {
        const LENGTH: usize = 3 << 20;
        let group = Group::connect(rank, Table::LATEST);
        let (contexts, window) = (Contexts::small(&group), group.window(LENGTH));
        let gin = contexts.gin(0);
        if rank.me == 1 {
            window.write(0, &pattern(&[], LENGTH));
            let put = Wqe::write(window.local(0), window.remote(0, 0), LENGTH);
            gin.queue(0).post(&[put, gin.signal_add(0, 0, 1)]);
        } else {
            rank.outlive(1);
            gin.wait_signal(0, 1);
            window.expect(0, &pattern(&[], LENGTH));
        }
    });
}

/// Three ranks that do not wait long for each other.
fn with_short_timeout() -> Job {
    Job::new(3).env("GENEVER_TIMEOUT", "2s")
}

#[test]
fn a_rank_that_never_connects_is_named() {
    for absent in [0, 2] {
        with_short_timeout().run(|rank| {
            let listening = Listening::new(rank, Table::V14(2));
            if rank.me != absent {
                assert_eq!(listening.connect().err(), Some(Status::REMOTE_ERROR));
                log::expect_warning(&[&format!("rank {absent}"), "GENEVER_TIMEOUT"]);
            }
            rank.barrier();
            log::take_warnings();
        });
    }
}

#[test]
fn a_rank_that_never_creates_its_contexts_is_named() {
    with_short_timeout().run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        if rank.me != 1 {
            assert_eq!(Contexts::create(&group, Shape::SMALL).err(), Some(Status::REMOTE_ERROR));
            log::expect_warning(&["rank 1", "GENEVER_TIMEOUT"]);
        }
        rank.barrier();
        drop(group);
        log::take_warnings();
    });
}

#[test]
fn ranks_that_ask_for_different_contexts_are_all_told() {
    Job::new(2).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let shape = Shape { signals: [11, 22][rank.me], ..Shape::SMALL };
        assert!(Contexts::create(&group, shape).is_err());
        log::expect_warning(&["11 signals", "22 signals"]);
        rank.barrier();
        drop(group);
        log::take_warnings();
    });
}

/// `GENEVER_TIMEOUT` is longer than the job may take, so only the flag can end the wait.
#[test]
fn the_abort_flag_ends_a_connect() {
    static ABORTED: AtomicU32 = AtomicU32::new(0);
    Job::new(2).env("GENEVER_TIMEOUT", "1h").run(|rank| {
        let listening = Listening::new(rank, Table::LATEST);
        if rank.me == 0 {
            std::thread::spawn(|| {
                linger();
                ABORTED.store(1, Ordering::Relaxed);
            });
            assert!(listening.connect_unless(&ABORTED).is_err());
            log::expect_warning(&["abort"]);
        }
        rank.barrier();
        exercise(rank, &Group::connect(rank, Table::LATEST), 0);
    });
}

/// Calls `action` on each of this process's sockets that listens.
fn own_listeners<T: Ord>(action: impl Fn(RawFd, SockRef) -> T) -> BTreeSet<T> {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap();
    let numbers =
        entries.map(|entry| entry.unwrap().file_name().to_str().unwrap().parse().unwrap());
    let visit = |number| {
        // SAFETY: this only asks about the descriptor, which fails if it has been closed.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        let socket = SockRef::from(&descriptor);
        socket.is_listener().is_ok_and(|listens| listens).then(|| action(number, socket))
    };
    numbers.filter_map(visit).collect()
}

fn listening_descriptors() -> BTreeSet<RawFd> {
    own_listeners(|number, _| number)
}

/// Sends junk to the listeners that the library has opened in this process since `earlier`, and
/// returns the connections, of which some stay silent.
fn send_junk(earlier: &BTreeSet<RawFd>) -> Vec<Socket> {
    let junk =
        [vec![], vec![0], vec![0xff; 4096], b"GET / HTTP/1.1\r\n\r\n".into(), pattern(&[], 999)];
    let strangers = std::cell::RefCell::new(Vec::new());
    own_listeners(|number, listener| {
        for bytes in junk.iter().filter(|_| !earlier.contains(&number)) {
            let address = listener.local_addr().unwrap();
            let socket = Socket::new(address.domain(), listener.r#type().unwrap(), None).unwrap();
            socket.connect(&address).unwrap();
            // The listener may hang up at once, and ranks do not ignore SIGPIPE.
            let _ = socket.send_with_flags(bytes, libc::MSG_NOSIGNAL);
            strangers.borrow_mut().push(socket);
        }
    });
    assert!(!strangers.borrow().is_empty(), "the library listens nowhere");
    strangers.into_inner()
}

#[test]
fn junk_on_a_groups_listener_harms_nobody() {
    Job::new(2).run(|rank| {
        let earlier = listening_descriptors();
        let listening = Listening::new(rank, Table::LATEST);
        let _before_connecting = send_junk(&earlier);
        let group = listening.connect().unwrap();
        let _while_connected = send_junk(&earlier);
        exercise(rank, &group, 0);
    });
}

#[test]
fn junk_on_a_net_listener_harms_nobody() {
    Job::new(2).run(|rank| {
        let (earlier, mut strangers) = (listening_descriptors(), Vec::new());
        let net = Net::new(rank, NetTable::V12);
        let ring = net.ring_after(|| strangers = send_junk(&earlier));
        pass_message(rank, &ring, Kind::Heap, 600_000);
    });
}
