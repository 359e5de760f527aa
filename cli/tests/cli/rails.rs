//! Hosts with several ports on the virtual ConnectX, whose device N is on rail N. `ci/test-mlx5` runs these.

use std::ffi::{CString, c_char};
use std::net::TcpListener;

use genever_harness::tables::{Job, Rank, pattern};
use genever_transport::{Group, Peers, Poster, QueueOptions, Result, Settings, Space};
use libloading::Library;

use crate::support::{check_report, failed, genever, succeeded};

const HOSTS: usize = 2;
const PORTS: usize = 3;
const BYTES: usize = 100_000;

/// Runs an all-reduce on two ranks that are started by hand. `ports` is each one's `NCCL_IB_HCA`.
fn bench_by_hand(
    link: &str,
    fabric: &str,
    ports: [&str; 2],
    cross_nic: &str,
) -> [std::process::Output; 2] {
    let root = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let start = |rank: usize| {
        let options = format!(
            "--link {link} --rank {rank} --root {root} --min-bytes 64 --max-bytes 64 --json"
        );
        let mut command = genever(&format!("bench all-reduce {options}"));
        command.envs([
            ("VIRTUAL_CONNECTX_DEVICES", "2"),
            ("VIRTUAL_CONNECTX_RAILS", "apart"),
            ("VIRTUAL_CONNECTX_LINK", fabric),
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("NCCL_IB_HCA", ports[rank]),
            ("NCCL_CROSS_NIC", cross_nic),
            ("NCCL_IB_MQP_RETRY_CNT", "2"),
        ]);
        command.spawn().unwrap()
    };
    [0, 1].map(start).map(|rank| rank.wait_with_output().unwrap())
}

#[test]
#[ignore = "needs ci/virtual-connectx in LD_LIBRARY_PATH"]
fn on_a_connectx_hosts_of_one_rank_take_the_same_rail() {
    for link in ["verbs", "mlx5"] {
        let report = bench_by_hand(link, "roce", [""; 2], "0").map(succeeded).concat();
        check_report(&report, link, 2, &[64]);
    }
}

#[test]
#[ignore = "needs ci/virtual-connectx in LD_LIBRARY_PATH"]
fn on_a_connectx_the_probe_fails_between_ranks_that_share_no_rail() {
    for link in ["verbs", "mlx5"] {
        for (fabric, cause) in [("roce", "NCCL_IB_HCA"), ("infiniband", "probe")] {
            for output in bench_by_hand(link, fabric, ["=mlx5_virtual0", "=mlx5_virtual1"], "") {
                failed(output, &[cause]);
            }
        }
    }
}

fn hosts_with_rails(link: &str, cabling: &str) -> Job {
    Job::new(HOSTS * PORTS)
        .once()
        .env("GENEVER_LINK", link)
        .env("VIRTUAL_CONNECTX_DEVICES", PORTS.to_string())
        .env("VIRTUAL_CONNECTX_RAILS", cabling)
}

/// Tells the rank where it is, as a launcher would. It must not have called the library yet.
fn launch(rank: &Rank) {
    // SAFETY: no other thread of the rank runs yet.
    unsafe {
        std::env::set_var("LOCAL_RANK", (rank.me % PORTS).to_string());
        std::env::set_var("NCCL_HOSTID", format!("host{}", rank.me / PORTS));
    }
}

/// Joins the group of `members`, which include this rank. All ranks of the job must call this.
fn join(rank: &Rank, members: &[usize]) -> Group {
    let gather = |mine: &[u8]| -> Result<Vec<u8>> {
        let all = rank.all_gather(mine);
        Ok(members.iter().flat_map(|&member| all[member].clone()).collect())
    };
    let own = members.iter().position(|&member| member == rank.me).unwrap();
    let settings = Settings::from_environment().unwrap();
    Group::join(own, &Space::host(), &settings, gather, &|| false).unwrap()
}

fn rails(group: &Group) -> Vec<usize> {
    group.locations().iter().map(|location| location.rail).collect()
}

/// Swaps a pattern with `peer`, over a set that has queues to no other rank.
fn swap(group: &Group, peer: usize) {
    let memory = group.allocate_window(2 * BYTES).unwrap();
    memory.memory().write(0, &pattern(&[group.rank()], BYTES)).unwrap();
    let options = QueueOptions { contexts: 1, signals: 1, ..Default::default() };
    let poster = Poster::with_peers(group, &options, &Peers::List(vec![peer])).unwrap();
    group.all_gather("starting", ()).unwrap();
    let transfer = (memory.window().at(0), memory.window().at(BYTES as u64), BYTES as u64);
    let ticket = poster.put(0, peer, transfer, Some((poster.signal(0, 0).unwrap(), 1))).unwrap();
    poster.wait(ticket).and_then(|()| poster.wait_signal(0, 0, 1)).unwrap();
    let mut arrived = vec![0; BYTES];
    memory.memory().read(BYTES, &mut arrived).unwrap();
    assert!(arrived == pattern(&[peer], BYTES), "the bytes of rank {peer} are wrong");
    group.all_gather("ending", ()).unwrap();
}

/// Asserts that this process has sent a swap's bytes through `port`, and nothing through the others.
fn expect_traffic_on(port: usize) {
    let count = |name: String| {
        let name = CString::new(name).unwrap();
        // SAFETY: the library has no constructors, and the function has this documented type.
        unsafe {
            let library = Library::new("libibverbs.so.1").unwrap();
            let count = library
                .get::<unsafe extern "C" fn(*const c_char) -> i64>(b"virtual_connectx_count");
            count.unwrap()(name.as_ptr())
        }
    };
    for other in 0..PORTS {
        let sent = count(format!("sent_bytes_{other}"));
        assert!(
            if other == port { sent >= BYTES as i64 } else { sent == 0 },
            "{other} sent {sent}"
        );
    }
    assert_eq!(count("errors".to_owned()), 0);
}

#[test]
#[ignore = "needs ci/virtual-connectx in LD_LIBRARY_PATH"]
fn on_a_connectx_a_group_works_along_rails_that_do_not_meet() {
    // Only the variable or InfiniBand's subnets tell the ranks how they are cabled.
    for (fabric, cabling, cross_nic, seem_to_meet) in [
        ("roce", "apart", "0", false),
        ("infiniband", "subnets", "", false),
        ("roce", "subnets", "", true),
    ] {
        for link in ["verbs", "mlx5"] {
            let job = hosts_with_rails(link, cabling).env("VIRTUAL_CONNECTX_LINK", fabric);
            job.env("NCCL_CROSS_NIC", cross_nic).run(|rank| {
                launch(rank);
                let group = join(rank, &[0, 1, 2, 3, 4, 5]);
                assert_eq!(rails(&group), [0, 1, 2, 0, 1, 2]);
                assert_eq!(group.rails_meet(), seem_to_meet);
                swap(&group, (rank.me + PORTS) % rank.count);
                expect_traffic_on(rank.me % PORTS);
            });
        }
    }
}

#[test]
#[ignore = "needs ci/virtual-connectx in LD_LIBRARY_PATH"]
fn on_a_connectx_data_parallel_groups_each_have_a_rail() {
    hosts_with_rails("mlx5", "apart").run(|rank| {
        launch(rank);
        let local_rank = rank.me % PORTS;
        let group = join(rank, &[local_rank, local_rank + PORTS]);
        assert_eq!(rails(&group), [local_rank; 2]);
        swap(&group, 1 - group.rank());
        expect_traffic_on(local_rank);
    });
}

#[test]
#[ignore = "needs ci/virtual-connectx in LD_LIBRARY_PATH"]
fn on_a_connectx_a_port_that_is_down_shifts_no_rail() {
    hosts_with_rails("verbs", "apart").env("NCCL_CROSS_NIC", "0").run(|rank| {
        launch(rank);
        if rank.me >= PORTS {
            // SAFETY: no other thread of the rank runs yet.
            unsafe { std::env::set_var("VIRTUAL_CONNECTX_DOWN", "0") };
        }
        assert_eq!(rails(&join(rank, &[0, 1, 2, 3, 4, 5])), [0, 1, 2, 1, 1, 2]);
    });
}
