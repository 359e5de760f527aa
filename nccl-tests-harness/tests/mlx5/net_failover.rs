//! The net table's RDMA connections leave a path that fails, and return when it works again.

use std::time::{Duration, Instant};

use genever_gin_abi::nccl::Status;
use genever_harness::tables::{
    Buffer, End, Job, Kind, Net, NetTable, Rank, Request, log, pattern, wait_for, wait_until,
};

use crate::ports::on_two_cards;
use crate::support::{Link, Sysfs, count, set_link};
use crate::{seeded, status};

/// The ends of a ring, and how many rounds they have carried.
struct Ring<'a> {
    rank: &'a Rank,
    sender: End<'a>,
    receiver: End<'a>,
    kind: Kind,
    rounds: usize,
}

impl Ring<'_> {
    /// The ring's device is merged of `members`, unless that is empty.
    fn run(job: Job, members: &[i32], scenario: impl Fn(&Rank, &mut Ring)) {
        job.run(|rank| {
            let _sysfs = Sysfs::new();
            let net = Net::new(rank, NetTable::V12);
            net.expect_faults();
            if !members.is_empty() {
                net.use_device(net.merge(members).unwrap());
            }
            let ((sender, receiver), kind) = (net.ring(), *net.kinds().last().unwrap());
            scenario(rank, &mut Ring { rank, sender, receiver, kind, rounds: 0 });
            rank.barrier();
            log::take_warnings();
        });
    }

    /// Passes two groups of messages around the ring. The first is sent in another order than it was posted.
    fn round(&mut self, length: usize) {
        const TAGS: [i32; 4] = [1, 2, 1, 0];
        self.rounds += 1;
        let lengths = [length, length / 3 + 1, 8, length / 2 + 1];
        let bytes = |rank, index: usize| pattern(&[rank, self.rounds, index], lengths[index]);
        let sources =
            [0, 1, 2, 3].map(|index| self.sender.buffer(self.kind, &bytes(self.rank.me, index)));
        let targets = lengths.map(|length| self.receiver.buffer(self.kind, &vec![0; length + 1]));
        let tagged: Vec<(&Buffer, i32)> = targets.iter().zip(TAGS).collect();
        let (mut groups, mut order) = (vec![&tagged[3..], &tagged[..3]], vec![3, 2, 0, 1]);
        let (mut receives, mut sends) = (Vec::new(), Vec::new());
        wait_until("irecv and isend", || {
            let receive =
                groups.last().and_then(|group| self.receiver.try_receive(group, false).unwrap());
            receives.extend(receive.inspect(|_| _ = groups.pop()));
            let send =
                order.last().and_then(|&it| self.sender.try_send(&sources[it], TAGS[it]).unwrap());
            sends.extend(send.inspect(|_| _ = order.pop()));
            groups.is_empty() && order.is_empty()
        });
        let sizes = Request::wait_all(receives.into_iter().chain(sends)).concat();
        assert_eq!(sizes, [0, 1, 2, 3, 1, 0, 2, 3].map(|index| lengths[index]));
        self.receiver.flush(&targets[0], length);
        for (index, target) in targets.iter().enumerate() {
            target.expect(0, &[bytes(self.rank.previous(), index), vec![0]].concat());
        }
    }

    /// Keeps up the traffic until just these of each rank's first two devices carry it.
    fn until_carried_by(&mut self, expected: [bool; 2]) {
        wait_until(&format!("the devices {expected:?}"), || {
            let sent = || [0, 1].map(|device| count(&format!("sent_bytes_{device}")));
            let before = sent();
            self.round(400_000);
            let carriers = [0, 1].map(|device| sent()[device] - before[device] > 50_000);
            self.rank.all_gather(&[(carriers == expected).into()]).iter().all(|it| it == &[1])
        });
    }

    fn change(&self, rank: usize, device: i32, link: Link) {
        self.rank.barrier();
        if self.rank.me == rank {
            set_link(device, link);
        }
        self.rank.barrier();
    }
}

/// With this, the NIC would retry for hours.
fn patient(job: Job) -> Job {
    job.env("NCCL_IB_TIMEOUT", "31")
}

fn eager(job: Job) -> Job {
    patient(job).env("NCCL_IB_RESILIENCY_PORT_FAILOVER", "1")
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_merged_device_goes_on_over_either_port_and_returns_to_both() {
    Ring::run(
        patient(on_two_cards(2)).env("VIRTUAL_CONNECTX_RAILS", "apart"),
        &[0, 1],
        |_, ring| {
            ring.until_carried_by([true, true]);
            for (rank, device, link) in [(0, 0, Link::Down), (1, 1, Link::Silent)] {
                ring.change(rank, device, link);
                ring.until_carried_by([device != 0, device != 1]);
                let other = format!("mlx5_virtual{}", 1 - device);
                log::expect_warning(&[&format!(
                    "traffic moves to the path from {other} to {other} of 127.0.0.1"
                )]);
                assert_eq!(status::path_to(&format!("{other}@127.0.0.1"))["state"], "active");
                ring.change(rank, device, Link::Up);
                ring.until_carried_by([true, true]);
            }
        },
    );
}

fn take_another_port_and_return(job: Job) {
    Ring::run(job, &[], |_, ring| {
        ring.until_carried_by([true, false]);
        ring.change(1, 0, Link::Down);
        ring.until_carried_by([false, true]);
        ring.change(1, 0, Link::Up);
        ring.until_carried_by([true, false]);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn another_device_s_port_is_taken_when_the_retries_run_out_or_at_once_if_asked() {
    take_another_port_and_return(on_two_cards(2).env("NCCL_IB_TIMEOUT", "14"));
    take_another_port_and_return(eager(on_two_cards(2)).env("VIRTUAL_CONNECTX_LINK", "roce"));
}

#[test]
#[ignore = "needs the virtual ConnectX and the emulated GPU: run ci/test-mlx5"]
fn on_a_gpu_buffers_are_registered_with_the_port_that_takes_over() {
    take_another_port_and_return(
        eager(on_two_cards(2)).on_a_gpu().env("VIRTUAL_CONNECTX_WITHOUT", "peermem"),
    );
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_flap_that_the_nic_rides_out_takes_no_other_device_s_port() {
    Ring::run(patient(on_two_cards(2)), &[], |rank, ring| {
        let start = Instant::now();
        ring.change(0, 0, Link::Down);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(2500));
                set_link(0, Link::Up);
            });
            ring.round(400_000);
            assert!(
                start.elapsed() > Duration::from_secs(2),
                "rank {} did not need the port",
                rank.me
            );
        });
        assert_eq!(count("sent_bytes_1"), 0);
    });
}

/// NCCL reuses a buffer as soon as its receive is done, and may not call the receiver again.
#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_message_whose_acknowledgement_is_lost_is_not_sent_again() {
    Ring::run(eager(on_two_cards(2)), &[], |rank, ring| {
        ring.change(0, 0, Link::Deaf);
        let target = ring.receiver.buffer(Kind::Heap, &[0; 8]);
        if rank.me == 0 {
            let source = ring.sender.buffer(Kind::Heap, b"one time");
            assert_eq!(ring.sender.send(&source, 0).wait(), Ok(vec![8]));
            log::expect_warning(&["(nothing answers): traffic moves"]);
        } else {
            assert_eq!(ring.receiver.receive(&target).wait(), Ok(vec![8]));
            target.expect(0, b"one time");
            target.write(0, &[0; 8]);
        }
        rank.barrier();
        target.expect(0, &[0; 8]);
        drop(target);
        ring.change(0, 0, Link::Up);
        ring.round(5000);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn with_no_port_left_both_ends_fail_and_name_the_outage() {
    let job = on_two_cards(2).env("NCCL_IB_TIMEOUT", "14").env("GENEVER_TIMEOUT", "6s");
    Ring::run(job, &[], |rank, ring| {
        (0..4).for_each(|device| ring.change(1, device, Link::Down));
        let status = if rank.me == 0 {
            let source = ring.sender.buffer(Kind::Heap, &[1; 8]);
            wait_for("isend to fail", || ring.sender.try_send(&source, 0).err())
        } else {
            let target = ring.receiver.buffer(Kind::Heap, &[0; 8]);
            ring.receiver.receive(&target).wait().unwrap_err()
        };
        assert_eq!(status, Status::REMOTE_ERROR);
        let cause = ["none has worked for 2s", "the port went down, and is still down"][rank.me];
        log::expect_warning(&[cause, "cannot move to another path"]);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn every_message_arrives_once_whatever_the_links_do() {
    for seed in seeded::seeds(2) {
        let members = if seed / 2 % 2 == seed % 2 { &[0, 1][..] } else { &[] };
        Ring::run(seeded::job(eager(on_two_cards(2)), seed), members, |rank, ring| {
            seeded::amid_faults(rank, seed, |length| ring.round(length));
        });
    }
}
