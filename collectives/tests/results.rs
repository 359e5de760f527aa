//! Every collective, type and operation against plain arithmetic, with threads as ranks.
//!
//! They run in CPU threads on host memory. With `HARNESS_MEMORY=gpu`, or `emulated-gpu` and
//! `ci/emulated-cuda` in `LD_LIBRARY_PATH`, they must run in the collective kernel instead.

mod groups;
mod support;

use genever_collectives::{Algorithm, Call, Collective, Datatype, Operation};
use genever_transport::{LinkChoice, Settings};
use half::{bf16, f16};
use support::{Case, Rank, job, job_on_hosts};

const LINKS: [LinkChoice; 2] = [LinkChoice::Local, LinkChoice::Tcp];

fn settings(link: LinkChoice, scratch_bytes: usize) -> Settings {
    Settings { link, scratch_bytes, ..Settings::default() }
}

fn cases() -> impl Iterator<Item = Case> {
    let pairs = Collective::ALL.into_iter().flat_map(|it| Algorithm::ALL.map(|how| (it, how)));
    let named = pairs.filter(|&(it, how)| how.serves(it)).map(|(it, how)| Case::new(it, Some(how)));
    // Left to itself, the library runs short calls in another kernel.
    named.chain(Collective::ALL.map(|it| Case::new(it, None)))
}

#[test]
fn every_collective_type_and_operation_is_right() {
    job(3, &settings(LinkChoice::Local, 2 << 20), |rank| {
        for (case, datatype) in cases().flat_map(|case| Datatype::ALL.map(|it| (case, it))) {
            let operations = if case.collective.reduces() { Operation::ALL.len() } else { 1 };
            for &operation in &Operation::ALL[..operations] {
                rank.verify(Case { datatype, operation, count: 301, root: 1, ..case });
            }
        }
    });
}

#[test]
fn any_count_alignment_and_number_of_ranks_is_right_in_place_and_not() {
    for (ranks, link) in [1, 2, 4, 7].into_iter().zip(LINKS.into_iter().cycle()) {
        job(ranks, &settings(link, 4 << 20), |rank| {
            let sizes = [(Datatype::I8, 1, 3), (Datatype::F16, 77, 2), (Datatype::F64, 1025, 8)];
            for (number, case) in cases().enumerate() {
                for (datatype, count, shift) in sizes {
                    let case = Case { datatype, count, shift, root: number % ranks, ..case };
                    rank.verify(case);
                    rank.verify(Case { in_place: true, ..case });
                }
                rank.verify(Case { count: 0, ..case });
            }
        });
    }
}

#[test]
fn vectors_far_longer_than_the_scratch_memory_are_right() {
    for (link, owner_adds) in [(LINKS[0], false), (LINKS[0], true), (LINKS[1], false)] {
        job(4, &Settings { owner_adds, ..settings(link, 64 << 10) }, |rank| {
            assert!(rank.communicator.scratch_bytes() <= 64 << 10);
            for case in cases() {
                rank.verify(Case {
                    datatype: Datatype::BF16,
                    count: 70_001,
                    in_place: true,
                    ..case
                });
            }
        });
    }
}

#[test]
fn registered_buffers_are_right_in_place_and_not() {
    for (link, owner_adds) in [(LINKS[0], false), (LINKS[0], true), (LINKS[1], false)] {
        job(3, &Settings { owner_adds, ..settings(link, 2 << 20) }, |rank| {
            rank.register();
            for case in cases() {
                let case =
                    Case { datatype: Datatype::I64, count: 66_001, shift: 8, root: 2, ..case };
                rank.verify(case);
                rank.verify(Case { in_place: true, ..case });
            }
        });
    }
}

/// The kernel has a fast path for aligned floats, and leaves the last bytes to the general path.
#[test]
fn aligned_sums_and_averages_of_floats_are_right() {
    job(4, &settings(LinkChoice::Local, 8 << 20), |rank| {
        rank.register();
        for case in cases().filter(|case| case.collective.reduces()) {
            for (datatype, operation, in_place) in [
                (Datatype::F32, Operation::Sum, true),
                (Datatype::F16, Operation::Sum, false),
                (Datatype::BF16, Operation::Average, true),
            ] {
                let count = if case.collective == Collective::AllReduce { 150_003 } else { 50_008 };
                rank.verify(Case { datatype, operation, in_place, count, ..case });
            }
        }
    });
}

/// With `owner_adds` no rank stores to another, so the steps within a host take the queues too.
#[test]
fn every_collective_is_right_on_hosts_of_several_ranks_in_any_order() {
    for (hosts, owner_adds) in [("aabb", false), ("cabcacac", false), ("abab", true)] {
        job_on_hosts(
            hosts,
            &Settings { owner_adds, ..settings(LinkChoice::Tcp, 256 << 10) },
            |rank| {
                for (number, case) in cases().enumerate() {
                    let long = if case.collective.parts(2) == 1 { 70_003 } else { 9_001 };
                    let case = Case { root: number % hosts.len(), ..case };
                    rank.verify(Case { datatype: Datatype::I8, count: 1, shift: 3, ..case });
                    rank.verify(Case { datatype: Datatype::F32, count: 1_024, ..case });
                    let operation = Operation::Average;
                    rank.verify(Case {
                        datatype: Datatype::BF16,
                        operation,
                        count: long,
                        in_place: true,
                        ..case
                    });
                }
            },
        );
    }
}

/// Ten hosts take two waves, and trees of three levels.
#[test]
fn the_librarys_own_choice_is_right_on_ten_hosts() {
    job_on_hosts("aabcdefghijj", &settings(LinkChoice::Tcp, 1 << 20), |rank| {
        for collective in Collective::ALL {
            let count = 48_000 / collective.parts(12);
            rank.verify(Case { count, root: 11, ..Case::new(collective, None) });
        }
        rank.verify(Case {
            count: 48_000,
            ..Case::new(Collective::AllReduce, Some(Algorithm::Tree))
        });
    });
}

fn all_reduce(rank: &mut Rank, case: Case, input: &[u8]) -> Vec<u8> {
    rank.run(Case { count: input.len() / case.datatype.bytes(), ..case }, input)
}

fn all_reduces() -> impl Iterator<Item = Case> {
    cases().filter(|case| case.collective == Collective::AllReduce)
}

#[test]
fn short_floats_are_accumulated_in_f32() {
    let work = |rank: &mut Rank| {
        // Beside the large term a 1 is lost in 16 bits. In a tree, ranks 1, 3 and 4 make an odd sum.
        let term = |large: f32| match rank.index {
            1 => large,
            4 => 2.0,
            2 => 0.0,
            _ => 1.0,
        };
        let half =
            (Datatype::F16, f16::from_f32(term(2048.0)).to_bits(), f16::from_f32(2052.0).to_bits());
        let brain = (
            Datatype::BF16,
            bf16::from_f32(term(256.0)).to_bits(),
            bf16::from_f32(260.0).to_bits(),
        );
        for case in all_reduces() {
            for (datatype, mine, sum) in [half, brain] {
                let got = all_reduce(rank, Case { datatype, ..case }, &mine.to_ne_bytes());
                assert_eq!(got, sum.to_ne_bytes(), "{datatype:?}, {:?}", case.algorithm);
            }
        }
    };
    job(5, &settings(LinkChoice::Local, 2 << 20), work);
    job_on_hosts("aabcc", &settings(LinkChoice::Tcp, 1 << 20), work);
}

#[test]
fn a_nan_loses_against_a_number() {
    job(2, &settings(LinkChoice::Local, 1 << 20), |rank| {
        let mine = [[f32::NAN, -3.0], [5.0, f32::NAN]][rank.index].map(f32::to_ne_bytes).concat();
        for operation in [Operation::Min, Operation::Max] {
            let got = all_reduce(
                rank,
                Case { operation, ..Case::new(Collective::AllReduce, None) },
                &mine,
            );
            assert_eq!(got, [5f32, -3.0].map(f32::to_ne_bytes).concat());
        }
    });
}

#[test]
fn rounded_sums_have_the_same_bits_on_every_rank_run_and_link() {
    let work = |rank: &mut Rank| {
        let mut random = fastrand::Rng::with_seed(rank.index as u64);
        let mut value = || (random.f32() - 0.5) * 10f32.powi(random.i32(-3..4));
        let input: Vec<_> = (0..20_000).flat_map(|_| value().to_ne_bytes()).collect();
        all_reduces().map(|case| all_reduce(rank, case, &input)).collect::<Vec<_>>()
    };
    let on_hosts =
        [(); 2].map(|()| job_on_hosts("abacc", &settings(LINKS[1], 256 << 10), work)).concat();
    assert!(on_hosts.iter().all(|result| *result == on_hosts[0]));
    let results = [LINKS[0], LINKS[0], LINKS[1]]
        .map(|link| job(5, &settings(link, 256 << 10), work))
        .concat();
    assert!(results.iter().all(|result| *result == results[0]));
    assert!(
        results[0][0] != results[0][2],
        "these inputs should be sensitive to the order of sums"
    );
}

#[test]
fn a_bad_call_is_refused_and_harms_nothing() {
    job(2, &settings(LinkChoice::Local, 1 << 20), |rank| {
        let good = Call::new(Collective::Broadcast, 4096, 4096, 1, Datatype::U8);
        for (call, complaint) in [
            (Call { root: 2, ..good }, "root 2 is not one of 2 ranks"),
            (Call { output: 0, ..good }, "a buffer is a null pointer"),
            (Call { count: usize::MAX, ..good }, "cannot lie in memory"),
            (Call { algorithm: Some(Algorithm::TwoShot), ..good }, "it has no two-shot algorithm"),
        ] {
            // SAFETY: the call is refused before it touches anything.
            let error =
                unsafe { rank.communicator.enqueue(&call, Default::default()) }.unwrap_err();
            assert!(error.to_string().contains(complaint), "{error}");
        }
        rank.verify(Case::new(Collective::AllReduce, None));
    });
}
