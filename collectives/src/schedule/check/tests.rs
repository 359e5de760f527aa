use super::*;
use crate::Algorithm::{self, OneShot, Pull, Tree, TwoShot};
use crate::Collective::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};
use crate::schedule::Schedule;

fn schedules(spec: &ScheduleSpec) -> Vec<Vec<Phase>> {
    (0..spec.ranks).map(|rank| spec.phases(rank)).collect()
}

fn prove(spec: ScheduleSpec) {
    let cluster = Cluster::of_sizes(&[spec.ranks as usize], true, false);
    if let Err(flaw) = super::prove(Schedule::Flat(spec), &cluster) {
        panic!("{spec:?}: {flaw}");
    }
}

#[test]
fn every_schedule_is_right_for_1_to_64_ranks() {
    (1..=64).flat_map(ScheduleSpec::all).for_each(prove);
}

fn samples(ranks: u32) -> impl Iterator<Item = ScheduleSpec> {
    ScheduleSpec::all(ranks).filter(move |spec| [0, ranks / 3, ranks - 1].contains(&spec.root))
}

fn joins_all_pairs(spec: &ScheduleSpec) -> bool {
    spec.algorithm != Tree && spec.collective != Broadcast
}

#[test]
fn trees_and_broadcasts_are_right_for_samples_up_to_4096_ranks() {
    let specs = [65, 127, 1000, 2049, 4096].into_iter().flat_map(samples);
    specs.filter(|spec| !joins_all_pairs(spec)).for_each(prove);
}

#[test]
fn exchanges_between_all_pairs_are_right_for_samples_up_to_512_ranks() {
    [65, 127, 512].into_iter().flat_map(samples).filter(joins_all_pairs).for_each(prove);
}

#[test]
#[ignore = "takes minutes and gigabytes: docs/collectives.md has the command"]
fn exchanges_between_all_pairs_are_right_for_samples_up_to_4096_ranks() {
    [1000, 2049, 4096].into_iter().flat_map(samples).filter(joins_all_pairs).for_each(prove);
}

#[test]
fn a_tree_has_three_connections_a_rank_at_any_size() {
    let spec = ScheduleSpec {
        collective: AllReduce,
        algorithm: Tree,
        registered: false,
        root: 0,
        ranks: 4096,
    };
    let peers = |phases: &Vec<Phase>| {
        let sends = phases.iter().flat_map(|phase| &phase.sends);
        sends.map(|message| message.peer).collect::<HashSet<_>>().len()
    };
    assert_eq!(schedules(&spec).iter().map(peers).max(), Some(3));
}

/// Breaks a schedule of five ranks, and returns what the checker says.
fn broken(
    (collective, algorithm, registered): (Collective, Algorithm, bool),
    damage: impl FnOnce(&mut [Vec<Phase>]),
) -> Flaw {
    let spec = ScheduleSpec { collective, algorithm, registered, root: 0, ranks: 5 };
    let mut schedules = schedules(&spec);
    damage(&mut schedules);
    check(&spec, &schedules).unwrap_err()
}

fn terms(phase: &mut Phase) -> &mut Vec<Span> {
    &mut phase.reduction.as_mut().unwrap().terms
}

fn data(message: &mut Message) -> &mut Move {
    message.data.as_mut().unwrap()
}

#[test]
fn a_lost_message_leaves_a_wait_unmet() {
    let flaw = broken((AllReduce, OneShot, false), |all| all[1][0].sends.retain(|it| it.peer != 2));
    assert_eq!(flaw, Flaw::UnmetWait { rank: 2, peer: 1 });
}

#[test]
fn waiting_before_sending_is_a_deadlock() {
    let flaw =
        broken((AllReduce, OneShot, false), |all| all.iter_mut().for_each(|it| it.reverse()));
    assert_eq!(flaw, Flaw::UnmetWait { rank: 0, peer: 1 });
}

#[test]
fn a_message_that_nobody_awaits_is_found() {
    let extra = Message { peer: 0, data: None, via: None };
    let flaw = broken((AllReduce, OneShot, false), |all| all[3][1].sends.push(extra));
    assert_eq!(flaw, Flaw::StrayMessage { rank: 0, peer: 3 });
}

#[test]
fn reading_without_the_wait_is_too_early() {
    let flaw = broken((AllReduce, TwoShot, false), |all| all[4][1].waits.retain(|&peer| peer != 0));
    assert_eq!(flaw, Flaw::ReadTooEarly { rank: 4, span: Span::Slot(0) });
}

#[test]
fn a_contribution_counts_exactly_once() {
    let twice = broken((AllReduce, Tree, false), |all| terms(&mut all[1][0]).push(Span::Input(0)));
    assert_eq!(twice, Flaw::Duplicate { rank: 1, of: 1 });
    let never = broken((AllReduce, Tree, false), |all| terms(&mut all[1][0]).truncate(2));
    assert_eq!(never, Flaw::Incomplete { rank: 0 });
}

#[test]
fn ranks_must_reduce_in_the_same_order() {
    let flaw = broken((AllReduce, OneShot, false), |all| terms(&mut all[2][1]).rotate_left(2));
    assert_eq!(flaw, Flaw::Diverges { rank: 2, part: 0 });
}

#[test]
fn two_senders_cannot_share_a_slot() {
    let flaw =
        broken((AllGather, OneShot, false), |all| data(&mut all[1][0].sends[0]).to = Span::Slot(0));
    assert_eq!(flaw, Flaw::ReusedEarly { rank: 2, span: Span::Slot(0) });
}

#[test]
fn a_staging_slot_is_busy_until_its_message_has_arrived() {
    let flaw = broken((AllToAll, OneShot, false), |all| all[0][0].sends[1].via = Some(4));
    assert_eq!(flaw, Flaw::ReusedEarly { rank: 0, span: Span::Slot(4) });
}

#[test]
fn in_place_a_result_must_not_overwrite_an_input_that_is_being_sent() {
    let unstage = |all: &mut [Vec<Phase>]| all[0][0].sends.iter_mut().for_each(|it| it.via = None);
    let flaw = broken((AllReduce, OneShot, true), unstage);
    assert_eq!(flaw, Flaw::ReusedEarly { rank: 0, span: Span::Output(0) });
    let flaw = broken((AllReduce, OneShot, false), unstage);
    assert_eq!(flaw, Flaw::BadSpan { rank: 0, span: Span::Input(0) });
}

#[test]
fn an_output_is_not_written_before_its_rank_has_begun() {
    let flaw = broken((AllGather, OneShot, true), |all| all[0][1].waits.clear());
    assert_eq!(flaw, Flaw::ReusedEarly { rank: 1, span: Span::Output(0) });
}

#[test]
fn an_input_is_fetched_only_while_its_rank_is_in_the_call() {
    let flaw = broken((AllReduce, Pull, true), |all| all[0][1].waits.retain(|&peer| peer != 3));
    assert_eq!(flaw, Flaw::ReadTooEarly { rank: 3, span: Span::Input(0) });
    let flaw = broken((ReduceScatter, Pull, true), |all| {
        all[4][1].sends.retain(|it| it.peer != 2);
        all[2][2].waits.retain(|&peer| peer != 4);
    });
    assert_eq!(flaw, Flaw::LeavesEarly { rank: 2 });
}

#[test]
fn a_partial_result_is_not_read_as_elements() {
    let flaw = broken((AllReduce, Tree, false), |all| terms(&mut all[0][0])[1] = Span::Slot(0));
    assert_eq!(flaw, Flaw::Mismatch { rank: 0, span: Span::Slot(0) });
}

#[test]
fn parts_must_reach_their_own_places() {
    let flaw = broken((AllToAll, OneShot, false), |all| {
        let copies = &mut all[0][2].copies;
        (copies[0].to, copies[1].to) = (copies[1].to, copies[0].to);
    });
    assert_eq!(flaw, Flaw::WrongResult { rank: 0, part: 1 });
}

#[test]
fn a_root_that_hears_from_nobody_could_overrun_the_slots() {
    let flaw = broken((Broadcast, OneShot, false), |all| {
        all[0][0].waits.clear();
        all[1..].iter_mut().for_each(|phases| phases[0].sends.clear());
    });
    assert_eq!(flaw, Flaw::RunsAhead { rank: 0, peer: 1 });
}

#[test]
fn peers_and_slots_must_exist() {
    let flaw = broken((Broadcast, Tree, false), |all| all[4][0].sends[0].peer = 5);
    assert_eq!(flaw, Flaw::BadPeer { rank: 4, peer: 5 });
    let flaw = broken((AllGather, OneShot, false), |all| all[0][0].sends[0].via = Some(5));
    assert_eq!(flaw, Flaw::BadSpan { rank: 0, span: Span::Slot(5) });
}
