//! What the real schedules cost on clusters that no test can run. `docs/scale.md` holds the tables.

use std::collections::{HashMap, VecDeque};

use crate::choice::Topology;
use crate::encode::Code;
use crate::repertoire::Repertoire;
use crate::schedule::{Cluster, Program, Schedule, TwoLevel};
use crate::scratch::Split;
use crate::{Call, Collective, Datatype};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
const SCRATCH: usize = 128 * MIB;
/// The send and completion rings of a queue of the default depth.
const RING_BYTES: usize = 2 * 128 * 64;

/// A rank of a job on GPUs and RDMA NICs, with the default settings.
fn repertoire(sizes: &[usize], rank: u32) -> Repertoire {
    let topology =
        Topology { cluster: Cluster::of_sizes(sizes, true, true), mapped: false, pinned: false };
    let slots = Split::new(SCRATCH, &topology).slots;
    Repertoire::new(topology, rank, (slots, None), 132).unwrap()
}

/// A call whose longer buffer has `size` bytes.
fn call(collective: Collective, size: usize, ranks: usize, datatype: Datatype) -> Call {
    Call::new(collective, 0, 0, size / collective.parts(ranks) / datatype.bytes(), datatype)
}

/// The bytes that `rank` sends through its NIC.
fn sent(repertoire: &Repertoire, call: &Call, rank: u32) -> u64 {
    let (cluster, schedule) = (&repertoire.topology.cluster, repertoire.topology.choose(call));
    let is_remote = |peer| cluster.host_of(peer) != cluster.host_of(rank);
    repertoire.fit(schedule, call).1.traffic(&schedule.program(cluster, rank), is_remote)
}

/// The fewest bytes that can cross between `hosts` for a call of `size` bytes. Every host must get what it
/// lacks of the result, and for a reduction must also give away its share of what the others compute.
fn lower_bound(collective: Collective, size: usize, hosts: usize, ranks: usize) -> f64 {
    let once = ((hosts - 1) * size) as f64;
    match collective {
        Collective::AllReduce => 2.0 * once,
        Collective::AllToAll => once * (ranks / hosts) as f64,
        _ => once,
    }
}

fn queue_pairs(repertoire: &Repertoire) -> usize {
    let peers = repertoire
        .peers()
        .into_iter()
        .filter(|&peer| repertoire.topology.cluster.host_of(peer) != 0)
        .count();
    repertoire.contexts(peers) * (peers + 1)
}

/// The longest chain of messages between hosts in one round, on the first rail.
fn hops(cluster: &Cluster, schedule: Schedule) -> u32 {
    let ranks: Vec<_> = (0..cluster.hosts()).map(|host| cluster.ranks_of(host)[0]).collect();
    let programs: Vec<Program> =
        ranks.iter().map(|&rank| schedule.program(cluster, rank)).collect();
    let mut states: Vec<_> = programs.iter().map(|program| (program.variant(0), 0)).collect();
    let mut mail: HashMap<(u32, u32), VecDeque<u32>> = HashMap::new();
    while states.iter().any(|(stages, _)| !stages.is_empty()) {
        for (&rank, (stages, depth)) in ranks.iter().zip(&mut states) {
            let is_remote = |peer: &u32| cluster.host_of(*peer) != cluster.host_of(rank);
            while let Some(stage) = stages.first() {
                let waits = || stage.phase.waits.iter().copied().filter(is_remote);
                if waits().any(|peer| mail.get(&(peer, rank)).is_none_or(VecDeque::is_empty)) {
                    break;
                }
                *depth = waits()
                    .flat_map(|peer| mail.get_mut(&(peer, rank))?.pop_front())
                    .fold(*depth, u32::max);
                for message in stage.phase.sends.iter().filter(|_| !stage.is_silent) {
                    mail.entry((rank, message.peer)).or_default().push_back(*depth + 1);
                }
                *stages = &stages[1..];
            }
        }
    }
    states.iter().map(|&(_, depth)| depth).max().unwrap()
}

fn amount(bytes: f64) -> String {
    let (unit, name) = if bytes >= MIB as f64 { (MIB, "MiB") } else { (KIB, "KiB") };
    let value = format!("{:.1}", bytes / unit as f64);
    format!("{} {name}", value.trim_end_matches(".0"))
}

fn traffic_row(repertoire: &Repertoire, collective: Collective, size: usize) -> String {
    let cluster = &repertoire.topology.cluster;
    let (hosts, ranks) = (cluster.hosts(), cluster.ranks());
    let busiest = |datatype| {
        let call = call(collective, size, ranks, datatype);
        // With a part for each rank, all hosts do the same.
        let (program, _) = repertoire.fit(repertoire.topology.choose(&call), &call);
        let different = if program.outline.parts as usize == ranks { 1 } else { hosts };
        let bytes =
            (0..different).map(|host| sent(repertoire, &call, cluster.ranks_of(host)[0])).max();
        amount(bytes.unwrap() as f64)
    };
    let call = call(collective, size, ranks, Datatype::F32);
    let schedule = repertoire.topology.choose(&call);
    let name = match schedule {
        Schedule::TwoLevel(TwoLevel::TwoShot) => "two-shot",
        Schedule::TwoLevel(TwoLevel::Tree(_) | TwoLevel::Broadcast { .. }) => "tree",
        _ => "one-shot",
    };
    // The root's host alone must send the whole of a broadcast.
    let senders = if collective == Collective::Broadcast { ranks - 8 } else { ranks };
    let bound = amount(lower_bound(collective, size, hosts, ranks) / senders as f64);
    let geometry = repertoire.fit(schedule, &call).1;
    let message = amount(geometry.length(0, 0) as f64);
    let size = if size == GIB { "1 GiB".to_owned() } else { amount(size as f64) };
    let (f32, bf16, hops) =
        (busiest(Datatype::F32), busiest(Datatype::BF16), hops(cluster, schedule));
    let rounds = geometry.rounds().div_ceil(repertoire.scratch.channels);
    format!(
        "| {hosts} | {collective}, {size} | {name} | {f32} | {bound} | {bf16} | {hops} | {rounds} | {message} |\n"
    )
}

fn memory_row(repertoire: &Repertoire) -> String {
    let mut code = Code::default();
    repertoire.programs.values().for_each(|program| _ = code.add(program));
    let (hosts, pairs) = (repertoire.topology.cluster.hosts(), queue_pairs(repertoire));
    let [rings, scratch, code] =
        [pairs * RING_BYTES, SCRATCH, code.image.len()].map(|bytes| amount(bytes as f64));
    format!("| {hosts} | {} | {pairs} | {rings} | {scratch} | {code} |\n", hosts - 1)
}

#[test]
fn the_docs_hold_the_figures_of_the_real_schedules() {
    let (mut traffic, mut memory) = (String::new(), String::new());
    for hosts in [4, 64, 512] {
        let repertoire = repertoire(&vec![8; hosts], 0);
        let calls = [(Collective::AllReduce, 8 * KIB)]
            .into_iter()
            .chain(Collective::ALL.map(|it| (it, GIB)));
        traffic.extend(calls.map(|(collective, size)| traffic_row(&repertoire, collective, size)));
        memory += &memory_row(&repertoire);
    }
    let page = include_str!("../../docs/scale.md");
    assert!(
        page.contains(&traffic) && page.contains(&memory),
        "docs/scale.md must hold:\n{traffic}\n{memory}"
    );
}

#[test]
fn a_rank_of_64_hosts_of_8_has_at_most_64_queue_pairs() {
    for rank in [0, 5] {
        assert_eq!(queue_pairs(&repertoire(&[8; 64], rank)), 64);
    }
}

#[test]
fn long_calls_send_the_fewest_bytes_and_load_the_nics_of_a_host_alike() {
    let layouts: [&[usize]; 7] =
        [&[4, 4], &[8; 4], &[3, 1, 4], &[7, 8], &[1; 6], &[2; 16], &[1; 40]];
    for sizes in layouts {
        let repertoire = repertoire(sizes, 0);
        let cluster = &repertoire.topology.cluster;
        for collective in [Collective::AllReduce, Collective::AllGather, Collective::ReduceScatter]
        {
            let call = call(collective, GIB, cluster.ranks(), Datatype::F32);
            let by_host: Vec<Vec<_>> = (0..sizes.len())
                .map(|host| {
                    cluster
                        .ranks_of(host)
                        .iter()
                        .map(|&rank| sent(&repertoire, &call, rank) as f64)
                        .collect()
                })
                .collect();
            let total: f64 = by_host.iter().flatten().sum();
            let ratio = total / lower_bound(collective, GIB, sizes.len(), cluster.ranks());
            assert!((0.999..1.001).contains(&ratio), "{collective} on {sizes:?}: {ratio}");
            for nics in &by_host {
                let mean = nics.iter().sum::<f64>() / nics.len() as f64;
                assert!(
                    nics.iter().all(|&bytes| bytes < 1.05 * mean),
                    "{collective} on {sizes:?}: {nics:?}"
                );
            }
        }
    }
}

#[test]
fn no_number_of_hosts_is_a_cliff() {
    for (hosts, width) in (2..=40).flat_map(|hosts| [(hosts, 1), (hosts, 2)]) {
        let repertoire = repertoire(&vec![width; hosts], 0);
        let (cluster, ranks) = (&repertoire.topology.cluster, hosts * width);
        let long = call(Collective::AllReduce, 256 * MIB, ranks, Datatype::F32);
        let busiest = (0..ranks as u32).map(|rank| sent(&repertoire, &long, rank)).max().unwrap();
        let ratio = busiest as f64
            / (lower_bound(Collective::AllReduce, 256 * MIB, hosts, ranks) / ranks as f64);
        assert!(ratio < 1.07, "{hosts} x {width}: {ratio}");
        for size in [4, 16 * KIB, MIB] {
            let schedule = repertoire.topology.choose(&call(
                Collective::AllReduce,
                size,
                ranks,
                Datatype::F32,
            ));
            assert!(
                hops(cluster, schedule) <= 2 * hosts.ilog2(),
                "{size} bytes on {hosts} x {width}"
            );
        }
    }
}
