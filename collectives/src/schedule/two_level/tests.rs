use std::collections::BTreeSet;

use genever_transport::Location;

use super::*;
use crate::schedule::check::{prove, prove_programs};
use crate::schedule::{Flaw, Schedule, Span};

fn prove_all(cluster: &Cluster, wanted: impl Fn(&TwoLevel) -> bool) {
    for two_level in TwoLevel::all(cluster.ranks() as u32).filter(wanted) {
        if let Err(flaw) = prove(Schedule::TwoLevel(two_level), cluster) {
            panic!("{two_level:?}: {flaw}, on {cluster:?}");
        }
    }
}

/// Keeps the rooted schedules of three roots, and all other schedules.
fn few_roots(cluster: &Cluster) -> impl Fn(&TwoLevel) -> bool {
    let ranks = cluster.ranks() as u32;
    move |it| !matches!(it, TwoLevel::Broadcast { root, .. } | TwoLevel::Reduce { root, .. } if ![0, ranks / 3, ranks - 1].contains(root))
}

/// Hosts of up to `widest` ranks, in any rank order and on any rails. Every host has rail 2.
fn shuffled(random: &mut fastrand::Rng, hosts: usize, widest: usize) -> Vec<Location> {
    let mut locations = Vec::new();
    for host in 0..hosts {
        locations.push(Location::new(host, 2));
        locations
            .extend((1..random.usize(1..=widest)).map(|_| Location::new(host, random.usize(..4))));
    }
    random.shuffle(&mut locations);
    locations
}

#[test]
fn every_schedule_is_right_on_even_and_uneven_hosts() {
    let layouts: [&[usize]; 8] =
        [&[2, 2], &[4, 4], &[8; 4], &[3, 1, 4], &[1, 2], &[1; 5], &[7, 8], &[2; 19]];
    for sizes in layouts {
        for (rails_meet, stores) in [(true, true), (true, false), (false, true), (false, false)] {
            prove_all(&Cluster::of_sizes(sizes, rails_meet, stores), |_| true);
        }
    }
}

#[test]
fn a_reduction_to_any_root_is_right_on_one_host() {
    for (ranks, stores) in (1..10).flat_map(|ranks| [(ranks, true), (ranks, false)]) {
        prove_all(&Cluster::of_sizes(&[ranks], true, stores), |it| {
            matches!(it, TwoLevel::Reduce { .. })
        });
    }
}

#[test]
fn every_schedule_is_right_in_any_rank_order_and_on_any_rails() {
    let mut random = fastrand::Rng::with_seed(16);
    for hosts in (2..=6).cycle().take(40).chain([9, 17, 26]) {
        let locations = shuffled(&mut random, hosts, 5);
        let mut cluster = Cluster::new(&locations, random.bool()).unwrap();
        cluster.stores = random.bool();
        prove_all(&cluster, few_roots(&cluster));
    }
}

#[test]
fn every_schedule_is_right_on_64_hosts_of_8() {
    let cluster = Cluster::of_sizes(&[8; 64], false, true);
    prove_all(&cluster, few_roots(&cluster));
}

#[test]
fn where_rails_do_not_meet_no_message_leaves_its_rail() {
    let mut random = fastrand::Rng::with_seed(17);
    for hosts in 2..12 {
        let locations = shuffled(&mut random, hosts, 6);
        let cluster = Cluster::new(&locations, false).unwrap();
        for (rank, mine) in (0..).zip(&locations) {
            let programs =
                TwoLevel::all(locations.len() as u32).map(|it| it.program(&cluster, rank));
            let peers: BTreeSet<_> = programs.flat_map(|it| Vec::from_iter(it.peers())).collect();
            for theirs in peers.into_iter().map(|peer| locations[peer as usize]) {
                assert!(
                    theirs.host == mine.host || theirs.rail == mine.rail,
                    "{mine:?}, {theirs:?}"
                );
            }
        }
    }
}

#[test]
fn hosts_without_a_common_rail_are_refused_by_name() {
    let locations = [(0, 0), (0, 1), (1, 1), (1, 2), (2, 0), (2, 2)]
        .map(|(host, rail)| Location::new(host, rail));
    let error = Cluster::new(&locations, false).unwrap_err().to_string();
    assert!(
        error.contains("rank 4 has ranks on rails [0, 2], and the hosts before it share rails [1]"),
        "{error}"
    );
    assert!(Cluster::new(&locations, true).is_ok());
}

/// Breaks an all-gather on 17 hosts of two ranks, which takes three waves. Returns what the checker says.
fn broken(damage: impl FnOnce(&mut [Program])) -> Flaw {
    let cluster = Cluster::of_sizes(&[2; 17], true, true);
    let mut programs: Vec<_> =
        (0..34).map(|rank| TwoLevel::AllGather.program(&cluster, rank)).collect();
    damage(&mut programs);
    prove_programs(&programs, Some(&cluster)).unwrap_err()
}

#[test]
fn a_silent_message_counts_only_with_the_next_signal() {
    // The first wave's signal now goes ahead of its data.
    let flaw = broken(|all| {
        let stages = &mut all[0].variants[0];
        let silent = stages.iter().position(|stage| stage.is_silent).unwrap();
        let signals = stages.remove(silent + 1);
        stages.insert(silent, signals);
    });
    assert!(matches!(flaw, Flaw::ReadTooEarly { rank: 1, .. }), "{flaw}");
}

#[test]
fn a_wave_must_not_take_the_slots_of_the_one_before() {
    let flaw = broken(|all| {
        let half = all[0].outline.store_slots / 2;
        let messages = all[0].variants[0].iter_mut().flat_map(|stage| &mut stage.phase.sends);
        for data in
            messages.filter(|message| message.peer == 1).flat_map(|message| &mut message.data)
        {
            let Span::Slot(slot) = &mut data.to else { unreachable!() };
            *slot %= half;
        }
    });
    assert!(matches!(flaw, Flaw::ReusedEarly { rank: 1, .. }), "{flaw}");
}

#[test]
fn a_queue_reaches_no_store_slot() {
    let flaw = broken(|all| {
        all[0].variants[0][0].phase.sends[0].data.as_mut().unwrap().to = Span::Slot(0)
    });
    assert_eq!(flaw, Flaw::BadSpan { rank: 2, span: Span::Slot(0) });
}

#[test]
fn the_copies_of_a_phase_must_not_depend_on_one_another() {
    let flaw = broken(|all| {
        let copies = &mut all[0].variants[0][0].phase.copies;
        copies.push(crate::schedule::Move { part: 0, from: copies[0].to, to: Span::Slot(0) });
    });
    assert_eq!(flaw, Flaw::ReusedEarly { rank: 0, span: Span::Slot(FIRST_QUEUE_SLOT) });
}
