//! Settings and limits, as the tables meet them.

use std::io::Read;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use genever_gin_abi::nccl::Status;
use genever_harness::tables::{
    Contexts, Group, Job, Kind, Listening, Memory, Net, NetTable, Shape, Table, log,
};

use crate::support::use_all_tables;

#[test]
fn values_work_as_people_type_them() {
    let job = Job::new(2).on("tcp").env("GENEVER_LINK", " 'TCP' ").env("GENEVER_SCRATCH", "4 MiB");
    job.env("GENEVER_TIMEOUT", "\"2 minutes\"\r")
        .env("GENEVER_TCP_STREAMS", "")
        .run(use_all_tables);
}

#[test]
fn a_misspelt_name_is_reported_once_even_if_nccl_prints_nothing() {
    for (level, printed) in [("", 1), ("WARN", 0)] {
        Job::new(1).once().env("GENEVER_TIMEOT", "5").env("NCCL_DEBUG", level).run(|rank| {
            let ((mut reader, writer), mut text) = (std::io::pipe().unwrap(), String::new());
            // SAFETY: these only move descriptors, and standard error is put back.
            unsafe {
                let original = libc::dup(2);
                libc::dup2(writer.as_raw_fd(), 2);
                use_all_tables(rank);
                libc::dup2(original, 2);
            }
            drop(writer);
            reader.read_to_string(&mut text).unwrap();
            let message =
                "GENEVER_TIMEOT is not a setting and is ignored; did you mean GENEVER_TIMEOUT?";
            assert_eq!(log::take_warnings(), [message]);
            assert_eq!(text.matches(&format!("Genever: {message}")).count(), printed);
        });
    }
}

#[test]
fn an_ignored_variable_brings_one_warning_when_its_link_is_first_used() {
    let job = Job::new(1).on("tcp").env("NCCL_SOCKET_NTHREADS", "4").env("NCCL_SOCKET_FAMILY", "4");
    job.env("NCCL_IB_OOO_RQ", "1").env("NCCL_IB_TC", "high").run(|rank| {
        drop(Net::new(rank, NetTable::V12));
        assert_eq!(log::take_warnings(), [""; 0]);
        use_all_tables(rank);
        use_all_tables(rank);
        let mut warnings = log::take_warnings();
        warnings.sort();
        let [family, threads] = &warnings[..] else { panic!("{warnings:?}") };
        assert!(family.starts_with("NCCL_SOCKET_FAMILY=\"4\" is unusual, and counts as unset"));
        assert!(threads.starts_with("NCCL_SOCKET_NTHREADS=4 is ignored"));
    });
}

#[test]
fn too_many_ranks_are_refused_without_waiting_for_them() {
    Job::new(1).once().env("GENEVER_TIMEOUT", "1h").run(|rank| {
        for (table, connect) in
            [(Table::V14(2), Table::v14().connect), (Table::Rma, Table::rma().connect)]
        {
            let listening = Listening::new(rank, table);
            let handles = vec![listening.handles[0].as_ptr().cast(); 65_537];
            // SAFETY: there is a handle for each rank, and the listener is open.
            let status = unsafe {
                connect(
                    null_mut(),
                    handles.as_ptr(),
                    65_537,
                    0,
                    listening.pointer(),
                    &mut null_mut(),
                )
            };
            assert_eq!(status, Status::INVALID_USAGE);
            log::expect_warning(&["at most 65536 ranks, not 65537"]);
        }
    });
}

#[test]
fn rings_and_messages_beyond_their_limits_are_refused() {
    Job::new(1).on("tcp").run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let shape = Shape { contexts: 4096, depth: 32_768, ..Shape::SMALL };
        assert_eq!(Contexts::create(&group, shape).err(), Some(Status::INVALID_USAGE));
        log::expect_warning(&["8192 queues of depth 32768", "4 GiB"]);

        let (net, memory) = (Net::new(rank, NetTable::V12), Memory::new(Kind::Heap, (1 << 30) + 1));
        let ((sender, _receiver), length, none) = (net.ring(), memory.length(), null_mut());
        let (data, request) = (memory.span(0, length), &mut null_mut());
        // SAFETY: the connection is open, and the memory has that length.
        let status =
            unsafe { (net.slots.isend)(sender.pointer(), data, length, 0, none, none, request) };
        assert_eq!(status, Status::INVALID_USAGE);
        log::expect_warning(&["1073741825 bytes", "limit of 1073741824"]);
    });
}
