//! Peer access between emulated GPUs. Ranks 0 to 2 share a host, and on `local` so does rank 3.

use genever_harness::tables::{Job, Rank};
use genever_transport::{Group, Poster, QueueOptions, Settings};

use crate::support::{
    NOBODY, barrier, connect, exchange_stores, expect_unmapped, job, on_host, others, set_variable,
    warnings, word,
};

type Variables = &'static [(&'static str, &'static str)];

const PCIE: (&str, &str) = ("EMULATED_CUDA_PEERS", "pcie");
const NO_NVML: (&str, &str) = ("EMULATED_CUDA_NVML", "absent");
const PATH: &str = "EMULATED_CUDA_PATH";
const LEVEL: &str = "NCCL_P2P_LEVEL";

fn four_gpus(variables: Variables) -> Job {
    let job = job(4).on_a_gpu().env("EMULATED_CUDA_GPUS", "4");
    variables.iter().fold(job, |job, &(name, value)| job.env(name, value))
}

fn host_peers(rank: &Rank, group: &Group) -> Vec<usize> {
    others(group, |peer| rank.link() == "local" || peer.max(rank.me) < 3)
}

/// Has every rank put a word and a signal to every other, and checks them. Returns the peers on whose memory
/// this rank's kernels may use atomics.
fn exchange_puts(group: &Group) -> Vec<usize> {
    let (rank, ranks) = (group.rank(), group.ranks());
    let owned = group.allocate_window(8 * ranks).unwrap();
    let (window, memory) = (owned.window(), owned.memory());
    memory.write(8 * rank, &(rank as u64 + 7).to_ne_bytes()).unwrap();
    let poster = Poster::new(group, &QueueOptions { signals: 1, ..Default::default() }).unwrap();
    let (own, signal) = (window.at(8 * rank as u64), poster.signal(0, 0).unwrap());
    for peer in others(group, |_| true) {
        poster.put(0, peer, (own, own, 8), Some((signal, 1))).unwrap();
    }
    poster.wait_signal(0, 0, ranks as u64 - 1).unwrap();
    assert!((0..ranks).all(|peer| word(memory, peer) == peer as u64 + 7));
    let direct = others(group, |peer| group.mapped_address(window, peer).is_some());
    barrier(group);
    direct
}

#[test]
fn gpus_within_the_level_are_mapped() {
    const CASES: [Variables; 6] = [
        &[(PATH, "SYS"), (LEVEL, "NVL")],
        &[NO_NVML],
        &[PCIE, (PATH, "PXB")],
        &[PCIE, (PATH, "NODE"), (LEVEL, "PHB")],
        &[PCIE, (PATH, "SYS"), (LEVEL, "5")],
        &[PCIE, NO_NVML, (LEVEL, "SYS")],
    ];
    for variables in CASES {
        four_gpus(variables).once().run(|rank| {
            let group = connect(rank, &on_host(rank, "aaab"));
            assert_eq!(exchange_stores(&group), host_peers(rank, &group), "{variables:?}");
            assert_eq!(warnings(), [""; 0]);
        });
    }
}

#[test]
fn other_gpus_are_not_mapped_and_the_log_says_why() {
    const NONE: (&str, &str) = ("EMULATED_CUDA_PEERS", "none");
    const CASES: [(Variables, &str); 8] = [
        (&[("NCCL_P2P_DISABLE", "1")], "NCCL_P2P_DISABLE is 1"),
        (&[("EMULATED_CUDA_GPUS", "1"), (LEVEL, "0")], "NCCL_P2P_LEVEL is LOC"),
        (&[PCIE, (LEVEL, "NVL")], "GPU is PIX, and NCCL_P2P_LEVEL is NVL"),
        (&[PCIE, (PATH, "PHB")], "GPU is PHB, and NCCL_P2P_LEVEL is PXB by default"),
        (&[PCIE, (PATH, "SYS"), (LEVEL, "3")], "GPU is SYS, and NCCL_P2P_LEVEL is PHB"),
        (&[PCIE, NO_NVML], "nvmlInit_v2 failed: Driver Not Loaded"),
        (&[NONE], "NVML says that the two GPUs have no peer access"),
        (&[NONE, NO_NVML, (LEVEL, "SYS")], "cuMemSetAccess failed"),
    ];
    for (variables, cause) in CASES {
        four_gpus(variables).once().run(|rank| {
            let group = connect(rank, &on_host(rank, "aaab"));
            assert_eq!(exchange_stores(&group), NOBODY, "{variables:?}");
            host_peers(rank, &group).into_iter().for_each(|peer| expect_unmapped(peer, cause));
            assert_eq!(warnings(), [""; 0]);
        });
    }
}

/// A put that went through rank 1's mappings would be lost.
#[test]
fn the_engine_maps_no_rank_that_has_disabled_peer_access() {
    four_gpus(&[]).on("local").once().run(|rank| {
        if rank.me == 1 {
            set_variable("NCCL_P2P_DISABLE", "1");
            set_variable("EMULATED_CUDA_STORES", "lost");
        }
        let group = connect(rank, &Settings::from_environment().unwrap());
        assert_eq!(exchange_puts(&group), others(&group, |peer| peer != 1 && rank.me != 1));
        if rank.me != 1 {
            expect_unmapped(1, "that rank allows no peer access");
        }
        assert_eq!(warnings(), [""; 0]);
    });
}

#[test]
fn lost_stores_bring_one_warning_and_no_mapping_on_either_side() {
    four_gpus(&[PCIE]).run(|rank| {
        if rank.me == 1 {
            set_variable("EMULATED_CUDA_STORES", "lost");
        }
        let group = connect(rank, &on_host(rank, "aaab"));
        let (broken, sound): (Vec<_>, Vec<_>) =
            host_peers(rank, &group).into_iter().partition(|&peer| peer == 1 || rank.me == 1);
        for _ in 0..2 {
            assert_eq!(exchange_stores(&group), sound);
        }
        assert_eq!(exchange_puts(&group), NOBODY);
        let warnings = warnings();
        assert_eq!(warnings.len(), usize::from(!broken.is_empty()), "{warnings:?}");
        let expected = format!("GPU memory of ranks {broken:?}, since a test write");
        assert!(warnings.iter().all(|text| text.contains(&expected)), "{warnings:?}");
    });
}

#[test]
fn hidden_gpus_are_mapped_and_have_atomics_over_nvlink_only() {
    for (variables, is_nvlink) in [(&[(PATH, "SYS")][..], true), (&[PCIE], false)] {
        four_gpus(variables).run(|rank| {
            set_variable("EMULATED_CUDA_VISIBLE", &rank.me.to_string());
            assert_eq!(genever_kernels::gpu_count().unwrap(), 1);
            let context = genever_kernels::Gpu::new(0).unwrap().primary_context().unwrap();
            let group = context.enter(|| Ok(connect(rank, &on_host(rank, "aaab")))).unwrap();
            assert_eq!(exchange_stores(&group), host_peers(rank, &group));
            let has_atomics = is_nvlink && rank.link() == "local";
            assert_eq!(exchange_puts(&group), others(&group, |_| has_atomics));
        });
    }
}
