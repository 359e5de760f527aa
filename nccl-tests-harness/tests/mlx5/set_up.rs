//! What the link asks of the card.

use std::time::Duration;

use genever_harness::tables::{Addressed, Contexts, Group, Shape, Table, wait_until};

use crate::support::{count, exchange, handler_of, pair, set};

// `nic_handler`, from DOCA GPUNetIO.
const CPU_PROXY: u32 = 1;
const GPU_SM_DB: u32 = 2;
const GPU_SM_NO_DBR: u32 = 10;

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn each_table_gets_a_doorbell_that_its_kernels_know() {
    for (doorbell, variable, older, newer) in [
        ("auto", ("VIRTUAL_CONNECTX_WITHOUT", ""), GPU_SM_DB, GPU_SM_NO_DBR),
        ("blueflame", ("VIRTUAL_CONNECTX_WITHOUT", "dedicated-uar"), GPU_SM_DB, GPU_SM_NO_DBR),
        ("gpu", ("VIRTUAL_CONNECTX_WITHOUT", "no-dbr"), GPU_SM_DB, GPU_SM_DB),
        ("gpu", ("NCCL_GDAKI_USE_RELIABLE_DB", "0"), GPU_SM_DB, GPU_SM_DB),
        ("cpu", ("VIRTUAL_CONNECTX_WITHOUT", ""), CPU_PROXY, CPU_PROXY),
    ] {
        pair().env("GENEVER_DOORBELL", doorbell).run(|rank| {
            // One rank's card decides for all.
            if rank.me == 1 {
                set(variable.0, variable.1);
            }
            for (table, handler) in
                [(Table::V11, older), (Table::V13, newer), (Table::LATEST, newer)]
            {
                assert_eq!(handler_of(rank, &Group::connect(rank, table)), handler, "{table:?}");
            }
            assert_eq!(count("violations"), 0);
        });
    }
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_set_has_one_umem_and_companions_only_with_counters() {
    pair().run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let before = count("live");
        // A queue pair and a completion queue for each of 2 peers in 8 contexts, and a region for each table.
        for (counters, objects) in [(0, 1 + 1 + 2 * 16), (1, 1 + 2 + 2 * 32)] {
            let contexts =
                Contexts::create(&group, Shape { contexts: 8, counters, ..Shape::SMALL }).unwrap();
            assert_eq!(count("live") - before, objects);
            exchange(rank, &group, contexts.gin(7));
        }
        wait_until("the objects to go", || count("live") == before);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_rank_that_is_not_addressed_costs_no_queue_pair() {
    pair().run(|rank| {
        let group = Group::connect(rank, Table::V14(2));
        let (before, shape) = (count("live"), Shape { contexts: 8, ..Shape::SMALL });
        let _contexts =
            Contexts::create_for(&group, shape, Addressed { stride: 2, list: &[] }).unwrap();
        // One umem, two regions, and in each context two queue pairs to itself with their completion queues.
        assert_eq!(count("live") - before, 1 + 2 + 8 * 2 * 2);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn queues_to_one_peer_spread_over_a_bond_and_over_source_ports() {
    let job = pair().env("VIRTUAL_CONNECTX_LINK", "roce").env("VIRTUAL_CONNECTX_LAG_PORTS", "2");
    job.env("NCCL_IB_TC", "104").env("NCCL_IB_SL", "11").run(|rank| {
        let folder = std::env::temp_dir().join(format!("genever-mlx5-{}", std::process::id()));
        set("VIRTUAL_CONNECTX_RECORD", folder.to_str().unwrap());
        let group = Group::connect(rank, Table::LATEST);
        let contexts = Contexts::create(&group, Shape { contexts: 4, ..Shape::SMALL }).unwrap();
        let calls =
            std::fs::read_to_string(folder.join(format!("{}.calls", std::process::id()))).unwrap();
        std::fs::remove_dir_all(folder).unwrap();
        let values = |command: &str, field: &str| {
            let of = |context| {
                let start = format!(
                    "{command} qpn={:#x} ",
                    contexts.gin(context).queue(rank.next()).number()
                );
                let line = calls.lines().find(|line| line.starts_with(&start)).unwrap();
                line.split_once(&format!(".{field}=")).unwrap().1.split(' ').next().unwrap()
            };
            let mut values: Vec<_> = (0..4).map(of).collect();
            values.sort();
            values
        };
        assert_eq!(values("RST2INIT_QP", "lag_tx_port_affinity"), ["0x1", "0x1", "0x2", "0x2"]);
        assert_eq!(values("INIT2RTR_QP", "dscp"), ["0x1a"; 4]);
        // Linux keeps the three low bits of the service level as the priority.
        assert_eq!(values("INIT2RTR_QP", "eth_prio"), ["0x3"; 4]);
        let ports = values("INIT2RTR_QP", "udp_sport");
        assert_ne!(ports[0], ports[3]);
        exchange(rank, &group, contexts.gin(3));
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn the_smaller_mtu_serves_both_ends() {
    pair().run(|rank| {
        set("VIRTUAL_CONNECTX_MTU", ["1024", "4096"][rank.me]);
        handler_of(rank, &Group::connect(rank, Table::LATEST));
    });
}

/// The threads' names, each with how often it has gone to sleep.
fn threads() -> Vec<(String, u64)> {
    let read = |task: std::io::Result<std::fs::DirEntry>| {
        let status = std::fs::read_to_string(task.ok()?.path().join("status")).ok()?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        Some((field("Name:")?.to_owned(), field("voluntary_ctxt_switches:")?.parse().ok()?))
    };
    std::fs::read_dir("/proc/self/task").unwrap().filter_map(read).collect()
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn the_cpu_doorbell_sleeps_when_idle_and_ends_with_its_group() {
    pair().env("GENEVER_DOORBELL", "cpu").run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let contexts = Contexts::small(&group);
        let naps = || threads().into_iter().find(|(name, _)| name == "genever-dbproxy").unwrap().1;
        std::thread::sleep(Duration::from_millis(2200));
        let (before, start) = (naps(), std::time::Instant::now());
        std::thread::sleep(Duration::from_millis(400));
        let (naps, elapsed) = (naps() - before, start.elapsed());
        assert!((1..=elapsed.as_millis() as u64 / 2).contains(&naps), "{naps} naps in {elapsed:?}");
        exchange(rank, &group, contexts.gin(0));
        drop(contexts);
        drop(group);
        wait_until("the threads to end", || {
            !threads().iter().any(|(name, _)| name.starts_with("genever-"))
        });
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn the_cpu_doorbell_stays_awake_between_the_puts_of_a_job() {
    pair().env("GENEVER_DOORBELL", "cpu").run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let contexts = Contexts::small(&group);
        let naps = || threads().into_iter().find(|(name, _)| name == "genever-dbproxy").unwrap().1;
        exchange(rank, &group, contexts.gin(0));
        let before = naps();
        std::thread::sleep(Duration::from_millis(100));
        // Naps of 150 us would be several hundred. The thread may also wait for its lock.
        assert!(naps() - before < 10, "{} naps", naps() - before);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn rings_fit_huge_pages_and_doorbells_fit_pages_of_64_kib() {
    for (name, value) in
        [("CONTIGUOUS", "2097152"), ("HOST_PAGE", "65536"), ("WITHOUT", "page-sizes")]
    {
        pair().run(|rank| {
            set(&format!("VIRTUAL_CONNECTX_{name}"), value);
            let group = Group::connect(rank, Table::LATEST);
            // The 124 rings of 8 KiB and their records fill one MiB, a 64th of which is 16 KiB.
            let shape = Shape { contexts: 31, counters: 0, depth: 128, ..Shape::SMALL };
            let contexts = Contexts::create(&group, shape).unwrap();
            exchange(rank, &group, contexts.gin(30));
            assert_eq!(contexts.gin(0).queue(0).handler(), GPU_SM_NO_DBR);
            assert_eq!(count("violations"), 0);
        });
    }
}
