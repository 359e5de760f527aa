//! Every survivor's first message names the rank at fault, though the others end as soon as they see an error.

use std::path::Path;

use genever_gin_abi::nccl::Status;
use genever_harness::tables::{
    Contexts, Group, Job, Kind, Listening, Memory, Rank, Table, log, wait_until,
};

use crate::sockets;
use crate::support::{TABLES, limit_descriptors, register, signal};

/// The status with which a survivor ends.
const BLAMED_RIGHTLY: i32 = 42;

/// A job in which all ranks but `culprit` end in [`blame_and_exit`].
fn survivors_exit(ranks: usize, culprit: usize) -> Job {
    let survivors = (0..ranks).filter(|&rank| rank != culprit);
    survivors.fold(Job::new(ranks), |job, rank| job.exits(rank, BLAMED_RIGHTLY))
}

/// Ends the process without closing anything, as a launcher's handler or `abort` does.
fn blame_and_exit(culprit: usize) -> ! {
    log::expect_blame(&log::take_warnings(), culprit);
    // SAFETY: this only ends the process.
    unsafe { libc::_exit(BLAMED_RIGHTLY) }
}

/// Keeps the rank's threads on the core of all other ranks, so that any may be put off for long.
fn share_one_core() {
    // SAFETY: the set is plain data of the size that is given.
    unsafe {
        let (mut set, size) = (std::mem::zeroed(), size_of::<libc::cpu_set_t>());
        assert_eq!(libc::sched_getaffinity(0, size, &mut set), 0);
        let first = (0..).find(|&core| libc::CPU_ISSET(core, &set)).unwrap();
        libc::CPU_ZERO(&mut set);
        libc::CPU_SET(first, &mut set);
        assert_eq!(libc::sched_setaffinity(0, size, &set), 0);
    }
}

/// The victims are leaves, inner ranks and the root of the bootstrap tree.
#[test]
fn a_killed_rank_is_blamed_by_all() {
    for victim in [15, 15, 15, 8, 3, 1, 0] {
        survivors_exit(16, victim).victim(victim).once().run(|rank| {
            share_one_core();
            let group = Group::connect(rank, Table::LATEST);
            let contexts = Contexts::small(&group);
            rank.barrier();
            if rank.me == victim {
                rank.die();
            }
            wait_until("queryLastError", || contexts.has_error());
            blame_and_exit(victim);
        });
    }
}

/// A queue may fail before the bootstrap has noticed anything, and its peer may be a survivor that has ended.
#[test]
fn a_rank_that_is_killed_amid_traffic_is_blamed_by_all() {
    for victim in [5, 1, 0] {
        survivors_exit(6, victim).victim(victim).run(|rank| {
            share_one_core();
            let group = Group::connect(rank, Table::LATEST);
            let contexts = Contexts::small(&group);
            let gin = contexts.gin(0);
            for round in 0.. {
                if round == 3 && rank.me == victim {
                    rank.die();
                }
                for peer in 0..rank.count {
                    let index = gin.queue(peer).post(&[gin.signal_add(peer, 0, 1)]).start;
                    wait_until("an add", || match gin.queue(peer).poll(index) {
                        _ if contexts.has_error() => blame_and_exit(victim),
                        outcome => outcome.is_some_and(|outcome| outcome.is_ok()),
                    });
                }
                if round == 2 {
                    rank.barrier();
                }
            }
        });
    }
}

/// Stops `frozen`, and has the others take `step`, which must fail. When they have ended, the frozen rank goes
/// on, and must learn that it was itself at fault.
fn freeze_before(rank: &Rank, frozen: usize, step: impl FnOnce() -> Option<Status>) {
    let processes = rank.processes();
    if rank.me == frozen {
        signal(processes[frozen], libc::SIGSTOP);
    }
    assert_eq!(step(), Some(Status::REMOTE_ERROR));
    if rank.previous() == frozen {
        for other in (0..rank.count).filter(|other| ![frozen, rank.me].contains(other)) {
            let folder = format!("/proc/{}", processes[other]);
            wait_until("the other ranks' ends", || !Path::new(&folder).exists());
        }
        signal(processes[frozen], libc::SIGCONT);
    }
    blame_and_exit(frozen);
}

fn frozen_job(ranks: usize, frozen: usize) -> Job {
    survivors_exit(ranks, frozen).exits(frozen, BLAMED_RIGHTLY).once().env("GENEVER_TIMEOUT", "4s")
}

#[test]
fn a_rank_that_is_frozen_before_it_connects_is_blamed_by_all() {
    for (table, frozen) in TABLES.into_iter().zip([0, 1]) {
        frozen_job(16, frozen).run(|rank| {
            let listening = Listening::new(rank, table);
            freeze_before(rank, frozen, || listening.connect().err());
        });
    }
}

#[test]
fn a_rank_that_is_frozen_before_it_registers_is_blamed_by_all() {
    for (table, frozen) in TABLES.into_iter().zip([0, 1]) {
        frozen_job(16, frozen).run(|rank| {
            let (memory, group) = (Memory::new(Kind::Heap, 64), Group::connect(rank, table));
            freeze_before(rank, frozen, || register(table, &group, &memory).err());
        });
    }
}

/// Rank 3 is below rank 1 in the tree, and starts to connect when all others have ended.
#[test]
fn a_rank_that_connects_after_its_parent_has_failed_learns_the_first_cause() {
    survivors_exit(4, 2).victim(2).once().run(|rank| {
        let listening = Listening::new(rank, Table::LATEST);
        match rank.me {
            2 => rank.die(),
            3 => [0, 1].into_iter().for_each(|other| rank.outlive(other)),
            _ => {}
        }
        assert_eq!(listening.connect().err(), Some(Status::REMOTE_ERROR));
        blame_and_exit(2);
    });
}

/// Rank 0 is stopped meanwhile, so that rank 1 is left to its own attempts to connect again.
#[test]
fn a_rank_without_descriptors_blames_itself() {
    Job::new(2).once().env("GENEVER_TIMEOUT", "3s").run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let (contexts, processes) = (Contexts::small(&group), rank.processes());
        if rank.me == 1 {
            signal(processes[0], libc::SIGSTOP);
            let status = format!("/proc/{}/status", processes[0]);
            wait_until("the stop", || {
                std::fs::read_to_string(&status).unwrap().contains("stopped")
            });
            let connections = sockets::connections();
            let restore = limit_descriptors(3);
            assert!(connections.iter().all(sockets::reset));
            wait_until("queryLastError", || contexts.has_error());
            restore();
            let warnings = log::take_warnings();
            log::expect_blame(&warnings, 1);
            assert!(
                warnings[0].contains("Too many open files") && warnings[0].contains("ulimit -n")
            );
            signal(processes[0], libc::SIGCONT);
        }
        rank.barrier();
        drop(contexts);
        drop(group);
        log::take_warnings();
    });
}
