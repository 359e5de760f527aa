//! On `verbs`, queues leave a path that fails, and return when it works again.

use std::sync::atomic::Ordering::Acquire;

use genever_harness::tables::{
    Contexts, Gin, Group, Job, Rank, Table, Window, Wqe, log, pattern, wait_until,
};

use crate::support::{Link, count, set, set_link};
use crate::{seeded, status};

/// Longer than the packets that the virtual ConnectX has in flight, so that a failure cuts it.
const LONG: usize = 3 << 20;
const TO_TCP: &str = "traffic moves to TCP";

fn job(ranks: usize, devices: usize) -> Job {
    let job = Job::new(ranks).once().env("GENEVER_LINK", "verbs");
    job.env("VIRTUAL_CONNECTX_DEVICES", devices.to_string())
}

fn path(device: i32, peer: usize) -> String {
    format!("the path from mlx5_virtual{device} to mlx5_virtual{device} of rank {peer}")
}

/// Traffic among all ranks. A window has its rank's source, an inbox for each peer, and room for a get.
struct Traffic<'a> {
    rank: &'a Rank,
    window: Window<'a>,
    gin: Gin<'a>,
    sources: Vec<Vec<u8>>,
    rounds: u64,
}

impl Traffic<'_> {
    fn run(job: Job, scenario: impl Fn(&Rank, &mut Traffic)) {
        job.run(|rank| {
            let group = Group::connect(rank, Table::LATEST);
            group.expect_faults();
            let (contexts, window) =
                (Contexts::small(&group), group.window((rank.count + 2) * LONG));
            let sources: Vec<_> = (0..rank.count).map(|rank| pattern(&[rank], LONG)).collect();
            window.write(0, &sources[rank.me]);
            rank.barrier();
            scenario(rank, &mut Traffic { rank, window, gin: contexts.gin(0), sources, rounds: 0 });
            assert!(!contexts.has_error());
            rank.barrier();
            log::take_warnings();
        });
    }

    fn inbox(sender: usize) -> usize {
        (2 + sender) * LONG
    }

    fn put_with_signal(&self, peer: usize, length: usize) {
        let (from, to) =
            (self.window.local(0), self.window.remote(peer, Self::inbox(self.rank.me)));
        self.gin.queue(peer).post(&[Wqe::write(from, to, length), self.gin.signal_add(peer, 0, 1)]);
    }

    /// Every rank puts `length` bytes to every other, and gets as many from the next. All add to one signal.
    fn round(&mut self, length: usize) {
        let (rank, window) = (self.rank, &self.window);
        let peers = || (0..rank.count).filter(|&peer| peer != rank.me);
        peers().for_each(|peer| self.put_with_signal(peer, length));
        let get = Wqe::read(window.local(LONG), window.remote(rank.next(), 0), length);
        self.gin.queue(rank.next()).post(&[get]);
        self.rounds += 1;
        let signals = self.rounds * (rank.count as u64 - 1);
        self.gin.wait_signal(0, signals);
        let wipe = |offset, rank: usize| {
            window.expect(offset, &self.sources[rank][..length]);
            window.write(offset, &vec![0; length]);
        };
        peers().for_each(|peer| wipe(Self::inbox(peer), peer));
        self.gin.flush();
        wipe(LONG, rank.next());
        rank.barrier();
        assert_eq!(self.gin.signal(0).load(Acquire), signals);
        peers().for_each(|peer| window.expect(Self::inbox(peer), &vec![0; length]));
        rank.barrier();
    }

    /// Keeps up the traffic until every rank has logged `parts` in one warning.
    fn until_logged(&mut self, parts: &[&str]) {
        let mut has_logged = false;
        wait_until(&format!("a warning with {parts:?}"), || {
            self.round(5000);
            let is_wanted = |line: &String| parts.iter().all(|part| line.contains(part));
            has_logged |= log::take_warnings().iter().any(is_wanted);
            self.rank.all_gather(&[has_logged.into()]).iter().all(|it| it == &[1])
        });
    }

    /// Returns which of this rank's first two devices carry a long round.
    fn carriers(&mut self) -> [bool; 2] {
        let sent = || [0, 1].map(|device| count(&format!("sent_bytes_{device}")));
        let before = sent();
        self.rank.barrier();
        self.round(1 << 20);
        let after = sent();
        [0, 1].map(|device| after[device] - before[device] >= 1 << 20)
    }

    fn change(&self, rank: usize, device: i32, link: Link) {
        if self.rank.me == rank {
            set_link(device, link);
        }
        self.rank.barrier();
    }
}

fn lose_each_port(job: Job) {
    Traffic::run(job, |rank, traffic| {
        let [own, spare] = [0, 1].map(|device| path(device, rank.next()));
        assert_eq!(traffic.carriers(), [true, false]);
        traffic.change(1, 0, Link::Down);
        let cause = ["the peer's port has no link", "this host's port has no link"][rank.me];
        traffic.until_logged(&[&format!("traffic moves to {spare}")]);
        assert_eq!(traffic.carriers(), [false, true]);
        let shown = status::path_to("mlx5_virtual0@127.0.0.1");
        assert_eq!([&shown["state"], &shown["reason"]], ["down", cause]);

        traffic.change(0, 1, Link::Down);
        traffic.until_logged(&[&format!("{spare} is down"), TO_TCP]);
        assert_eq!(traffic.carriers(), [false, false]);
        let shown = status::path_to("127.0.0.1");
        assert!(shown["state"] == "active" && shown["bytes"].as_u64() > Some(2 << 20), "{shown}");

        traffic.change(1, 0, Link::Up);
        traffic.until_logged(&[&format!("{own} is back: traffic moves to {own}")]);
        traffic.round(8);
        assert_eq!(traffic.carriers(), [true, false]);
        assert_eq!(status::path_to("mlx5_virtual0@127.0.0.1")["moves"], 1);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn traffic_moves_to_a_spare_port_then_to_tcp_and_returns() {
    lose_each_port(job(2, 2));
    lose_each_port(job(2, 2).env("VIRTUAL_CONNECTX_LINK", "roce").env("GENEVER_ADDS", "owner"));
}

#[test]
#[ignore = "needs the virtual ConnectX and the emulated GPU: run ci/test-mlx5"]
fn on_a_gpu_traffic_moves_whether_it_is_staged_or_not() {
    lose_each_port(job(2, 2).on_a_gpu());
    lose_each_port(job(2, 2).on_a_gpu().env("NCCL_NET_GDR_LEVEL", "LOC"));
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn silent_loss_is_noticed_long_before_the_retries_run_out() {
    for adds in ["auto", "owner"] {
        Traffic::run(
            job(2, 1).env("NCCL_IB_TIMEOUT", "31").env("GENEVER_ADDS", adds),
            |rank, traffic| {
                traffic.round(8);
                traffic.change(1, 0, Link::Silent);
                traffic.until_logged(&[
                    &format!("{} is down (nothing answers)", path(0, rank.next())),
                    TO_TCP,
                ]);
                traffic.change(1, 0, Link::Up);
                traffic.until_logged(&["is back"]);
            },
        );
    }
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_first_connection_does_not_wait_for_a_port_that_is_down() {
    Traffic::run(job(2, 1), |_, traffic| {
        traffic.change(0, 0, Link::Down);
        traffic.until_logged(&[TO_TCP]);
    });
}

/// Programs clear the words that they poll, so one that landed twice would look like news.
#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn what_has_landed_without_an_acknowledgement_does_not_land_again() {
    const SEEN: usize = 1 << 20;
    Traffic::run(job(2, 1), |rank, traffic| {
        traffic.round(8);
        traffic.change(0, 0, Link::Deaf);
        let (window, gin, inbox) = (&traffic.window, traffic.gin, Traffic::inbox(0));
        let source = &traffic.sources[0];
        if rank.me == 0 {
            gin.queue(1)
                .post(&[gin.signal_add(1, 1, 1), Wqe::inline(b"a word!!", window.remote(1, LONG))]);
            traffic.put_with_signal(1, LONG);
            gin.flush();
            log::expect_warning(&["(nothing answers)", TO_TCP]);
        } else {
            wait_until("the put's start", || {
                window.read(inbox + SEEN - 64, 64) == source[SEEN - 64..SEEN]
            });
            window.expect(LONG, b"a word!!");
            window.write(LONG, &[0; 8]);
            window.write(inbox, &vec![0; SEEN]);
            assert_eq!(gin.signal(0).load(Acquire), 1, "the put was not cut");
            gin.wait_signal(0, 2);
        }
        rank.barrier();
        if rank.me == 1 {
            window.expect(LONG, &[0; 8]);
            window.expect(inbox, &[&vec![0; SEEN], &source[SEEN..]].concat());
            assert_eq!([0, 1].map(|id| gin.signal(id).load(Acquire)), [2, 1]);
        }
    });
}

/// The adds of a NIC and of a CPU or a GPU are not atomic against each other.
#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn an_add_that_comes_over_tcp_is_made_by_the_nic_while_other_peers_use_that() {
    Traffic::run(job(3, 1), |rank, traffic| {
        traffic.round(8);
        traffic.change(2, 0, Link::Down);
        traffic.until_logged(&[TO_TCP]);
        let before = count("atomics");
        rank.barrier();
        (0..10).for_each(|_| traffic.round(8));
        // Ranks 0 and 1 add to each other, and each makes rank 2's adds. Nobody reaches rank 2's NIC.
        assert_eq!(count("atomics") - before, [20, 20, 0][rank.me]);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_group_keeps_to_one_port_if_a_driver_cannot_tell_its_progress() {
    job(2, 2).env("NCCL_IB_TIMEOUT", "14").run(|rank| {
        if rank.me == 1 {
            set("VIRTUAL_CONNECTX_WITHOUT", "live-psn");
        }
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let is_reason =
            |line: &String| line.contains("keeps to one port") && line.contains("sequence number");
        assert!(log::take_notes().iter().any(is_reason));
        let contexts = Contexts::small(&group);
        let gin = contexts.gin(0);
        gin.barrier(0, 1);
        rank.barrier();
        if rank.me == 0 {
            set_link(0, Link::Down);
            gin.queue(1).post(&[gin.signal_add(1, 0, 1)]);
        }
        wait_until("queryLastError", || contexts.has_error());
        log::expect_warning(&["the port went down"]);
        rank.barrier();
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn every_byte_and_signal_lands_once_whatever_the_links_do() {
    for seed in seeded::seeds(3) {
        let adds = if seed % 3 == 2 { "owner" } else { "auto" };
        Traffic::run(seeded::job(job(3, 2), seed).env("GENEVER_ADDS", adds), |rank, traffic| {
            traffic.round(8);
            seeded::amid_faults(rank, seed, |length| traffic.round(length));
        });
    }
}

#[test]
#[ignore = "a benchmark: see docs/failover.md"]
fn benchmark_the_wait_of_a_put_whose_path_has_just_failed() {
    let faults = [(0, Link::Down), (1, Link::Down), (1, Link::Silent)];
    for (devices, (victim, link)) in
        [2, 1].into_iter().flat_map(|it| faults.map(|fault| (it, fault)))
    {
        Traffic::run(job(2, devices), |rank, traffic| {
            traffic.round(8);
            traffic.change(victim, 0, link);
            let start = std::time::Instant::now();
            if rank.me == 0 {
                traffic.put_with_signal(1, 4096);
                traffic.gin.flush();
                rank.announce(&format!(
                    "{devices} ports, {link:?} at rank {victim}: {:.1?}",
                    start.elapsed()
                ));
            } else {
                traffic.gin.wait_signal(0, 2);
                traffic.window.expect(Traffic::inbox(0), &traffic.sources[0][..4096]);
            }
        });
    }
}
