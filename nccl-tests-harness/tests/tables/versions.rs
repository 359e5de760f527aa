//! Every GIN table, in the order in which its releases of NCCL call it.

use genever_gin_abi::gin::{FeaturesV14, FeaturesV15};
use genever_gin_abi::nccl::Status;
use genever_harness::tables::{Contexts, Group, Job, Listening, Shape, Table, log, ok};

use crate::support::{all_to_all, exercise};

/// Up to 2.29.7 NCCL asks for large pools at once. Later it may register a window first.
fn carries_traffic(table: Table) {
    Job::new(3).run(|rank| {
        let group = Group::connect(rank, table);
        let early_window = (!table.creates_context_first()).then(|| group.window(6000));
        let pool = match table {
            Table::V11 => 65_536,
            Table::V12 => 524_288,
            _ => 3,
        };
        let shape = Shape { contexts: 3, signals: pool, counters: pool, depth: 0 };
        let contexts = Contexts::create(&group, shape).unwrap();
        let late_window = group.window(60_006);
        for window in early_window.iter().chain([&late_window]) {
            for index in 0..contexts.count() {
                all_to_all(rank, contexts.gin(index), window, index);
            }
        }

        let (gin, last) = (contexts.gin(contexts.count() - 1), pool as usize - 1);
        let posted = gin.queue(rank.next()).post(&[gin.signal_add(rank.next(), last, 5)]);
        gin.count(rank.next(), posted.start, last);
        gin.wait_signal(last, 5);
        gin.wait_counter(last, 1);
    });
}

#[test]
fn v11_carries_traffic() {
    carries_traffic(Table::V11);
}

#[test]
fn v12_carries_traffic() {
    carries_traffic(Table::V12);
}

#[test]
fn v13_carries_traffic() {
    carries_traffic(Table::V13);
}

#[test]
fn v14_carries_traffic_with_both_backend_versions() {
    [1, 2].map(Table::V14).into_iter().for_each(carries_traffic);
}

#[test]
fn v15_carries_traffic_with_both_backend_versions() {
    [1, 2].map(Table::V15).into_iter().for_each(carries_traffic);
}

#[test]
fn later_communicators_may_pass_a_null_context() {
    Job::new(2).run(|rank| {
        for table in [Table::V11, Table::V12] {
            let first = Group::connect(rank, table);
            let second = Listening::without_init(rank, table).connect().unwrap();
            exercise(rank, &second, 1);
            drop(second);
            exercise(rank, &first, 2);
        }
    });
}

#[test]
fn v12_takes_the_depth_as_it_connects() {
    Job::new(2).run(|rank| {
        let mut listening = Listening::new(rank, Table::V12);
        listening.depth = 1024;
        let group = listening.connect().unwrap();
        let contexts = Contexts::small(&group);
        assert!(contexts.gin(0).queue(rank.next()).depth() >= 1024);
        all_to_all(rank, contexts.gin(0), &group.window(4000), 0);
    });
}

#[test]
fn an_unknown_backend_version_is_refused_by_number() {
    Job::new(2).run(|rank| {
        for version in [0, 3, 41, -7] {
            for table in [Table::V14(version), Table::V15(version)] {
                let group = Group::connect(rank, table);
                let refusal = Contexts::create(&group, Shape::SMALL).err();
                assert_eq!(refusal, Some(Status::INVALID_USAGE));
                log::expect_warning(&[&format!("backend version {version}")]);
            }
        }
    });
}

#[test]
fn strong_signals_and_signals_by_address_are_offered() {
    Job::new(1).run(|_| {
        let mut v14 = FeaturesV14::default();
        let mut v15 = FeaturesV15 { barrier_options: u32::MAX, ..FeaturesV15::default() };
        // SAFETY: the outputs are valid.
        unsafe {
            ok((Table::v14().get_gin_properties)(&mut v14));
            ok((Table::v15().get_gin_properties)(&mut v15));
        }
        assert!([v14, v15.base].iter().all(|it| it.strong_signals && it.signals_by_address));
        assert_eq!(v15.barrier_options, 0);
    });
}

#[test]
fn all_tables_work_side_by_side() {
    Job::new(2).run(|rank| {
        let groups = Table::GIN.map(|table| Group::connect(rank, table));
        let all = groups.each_ref().map(|group| (Contexts::small(group), group.window(4000)));
        for round in 0..2 {
            for (seed, (contexts, window)) in all.iter().enumerate() {
                all_to_all(rank, contexts.gin(0), window, 2 * seed + round);
            }
        }
    });
}
