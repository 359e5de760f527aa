//! Null pointers, wrong pointers and wrong numbers at the C edge end in an error, not a crash.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use genever_gin_abi::gin::{ConfigV13, ConfigV14};
use genever_gin_abi::nccl::{HANDLE_BYTES, Opaque, PTR_HOST, Status};
use genever_harness::tables::{
    Contexts, Group, Job, Kind, Listening, Memory, Net, NetTable, Table, log, ok,
};

use crate::support::{exercise, pass_message};

#[track_caller]
fn refused(status: Status, text: &str) {
    assert_eq!(status, Status::INVALID_USAGE);
    log::expect_warning(&[text]);
}

#[test]
fn every_table_checks_its_first_calls() {
    Job::new(1).run(|rank| {
        for table in Table::GIN.into_iter().chain([Table::Rma]) {
            let (slots, group) = (table.slots(), Group::connect(rank, table));
            let (mut bytes, mut out) = ([0_u8; HANDLE_BYTES], null_mut());
            let handle = bytes.as_mut_ptr().cast();
            // SAFETY: each pointer is valid or null, or is one that the library must look up.
            unsafe {
                refused((slots.init)(null_mut(), 0, log::logger()), "null");
                refused((slots.devices)(null_mut()), "null");
                refused((slots.listen)(null_mut(), 0, null_mut(), &mut out), "null");
                refused((slots.listen)(null_mut(), 0, handle, null_mut()), "null");
                refused((slots.listen)(null_mut(), 99, handle, &mut out), "device 99");
                refused((slots.listen)(null_mut(), -1, handle, &mut out), "device -1");
                for context in [null_mut(), handle, group.pointer()] {
                    refused((slots.upkeep.query_last_error)(context, &mut false), "context");
                }
            }
        }
    });
}

#[test]
fn connect_checks_its_arguments() {
    Job::new(1).run(|rank| {
        let junk = [0x42_u8; HANDLE_BYTES];
        let stranger = Listening::new(rank, Table::V14(2));
        let refuses = |text, spoil: &dyn Fn(&mut *const c_void, &mut [i32; 2], &mut Opaque)| {
            let listening = Listening::new(rank, Table::V14(2));
            let (mut handle, mut listener) =
                (listening.handles[0].as_ptr().cast(), listening.pointer());
            let (mut numbers, mut out) = ([1, 0], null_mut());
            spoil(&mut handle, &mut numbers, &mut listener);
            let ([ranks, me], connect) = (numbers, Table::v14().connect);
            // SAFETY: the list has one handle, which is null or readable.
            refused(unsafe { connect(null_mut(), &handle, ranks, me, listener, &mut out) }, text);
        };
        refuses("null", &|handle, _, _| *handle = null());
        refuses("handle", &|handle, _, _| *handle = junk.as_ptr().cast());
        refuses("handle", &|handle, _, _| *handle = stranger.handles[0].as_ptr().cast());
        refuses("-1", &|_, numbers, _| *numbers = [-1, 0]);
        refuses("rank 0 of 0", &|_, numbers, _| *numbers = [0, 0]);
        refuses("rank 5 of 1", &|_, numbers, _| *numbers = [1, 5]);
        refuses("listener", &|_, _, listener| *listener = null_mut());
        refuses("listener", &|_, _, listener| *listener = junk.as_ptr().cast_mut().cast());
        exercise(rank, &stranger.connect().unwrap(), 0);
    });
}

#[test]
fn contexts_and_windows_check_their_arguments() {
    Job::new(1).run(|rank| {
        let (table, group) = (Table::v14(), Group::connect(rank, Table::V14(2)));
        let (contexts, memory) = (Contexts::small(&group), Memory::new(Kind::Heap, 64));
        let base =
            ConfigV13 { signals: 1, counters: 1, contexts: 1, queue_depth: 0, traffic_class: -1 };
        let config = ConfigV14 { base, backend_version: 2, rank_stride: 1 };
        let (open, data, register) =
            (group.pointer(), memory.span(0, 64), table.windows.reg_mr_sym);
        let (out, second, device) = (&mut null_mut(), &mut null_mut(), &mut null_mut());
        // SAFETY: each pointer is valid or null, or is one that the library must look up.
        unsafe {
            refused((table.get_gin_properties)(null_mut()), "null");
            refused((table.get_properties)(0, null_mut()), "null");
            for wrong in [null_mut(), data, contexts.pointer()] {
                refused((table.create_context)(wrong, &config, out, device), "communicator");
                refused(register(wrong, data, 64, PTR_HOST, 0, out, second), "communicator");
            }
            refused((table.create_context)(open, null(), out, device), "null");
            refused((table.create_context)(open, &config, null_mut(), device), "null");
            refused((table.create_context)(open, &config, out, null_mut()), "null");
            refused(register(open, data, 64, PTR_HOST, 0, null_mut(), second), "null");
            refused(register(open, data, 64, PTR_HOST, 0, out, null_mut()), "null");
            refused(register(open, data, 64, 64, 0, out, second), "type 64");
            refused(register(open, null_mut(), 64, PTR_HOST, 0, out, second), "64 bytes at 0x0");
            refused(register(open, data, 0, PTR_HOST, 0, out, second), "0 bytes");
            refused(register(open, data, usize::MAX, PTR_HOST, 0, out, second), "bytes");
            refused((table.upkeep.query_last_error)(contexts.pointer(), null_mut()), "null");
            // NCCL's clean-up after a failure closes what was never opened.
            ok((table.windows.destroy_context)(null_mut()));
            ok((table.windows.close_coll)(null_mut()));
            ok((table.windows.close_listen)(null_mut()));
        }
        exercise(rank, &group, 0);
    });
}

#[test]
fn a_bad_window_on_one_rank_fails_the_registration_on_all() {
    Job::new(2).run(|rank| {
        let (group, memory) = (Group::connect(rank, Table::LATEST), Memory::new(Kind::Heap, 64));
        let (data, length) = (memory.span(0, 64), [64, 0][rank.me]);
        let (register, out) =
            (Table::LATEST.windows().reg_mr_sym, [&mut null_mut(), &mut null_mut()]);
        // SAFETY: the memory outlives the group.
        let status =
            unsafe { register(group.pointer(), data, length, PTR_HOST, 0, out[0], out[1]) };
        assert_ne!(status, Status::SUCCESS);
        log::expect_warning(&["regMrSym", "0 bytes"]);
        exercise(rank, &group, 0);
    });
}

#[test]
fn the_net_table_checks_its_arguments() {
    Job::new(1).run(|rank| {
        let net = Net::new(rank, NetTable::V12);
        let (ring, slots, memory) = (net.ring(), net.slots, Memory::new(Kind::Heap, 8));
        refused(net.listen(99).unwrap_err(), "device 99");
        refused(net.connect(&mut [0x42; HANDLE_BYTES]).err().unwrap(), "handle");
        let (sender, receiver, data) = (ring.0.pointer(), ring.1.pointer(), memory.span(0, 8));
        let (none, out) = (null_mut(), &mut null_mut());
        // SAFETY: each pointer is valid or null, or is one that the library must look up.
        unsafe {
            for wrong in [none, data, sender] {
                refused((slots.accept)(wrong, out, &mut null_mut()), "listener");
            }
            refused((slots.reg_mr)(sender, data, 8, 64, out), "type 64");
            refused((slots.reg_mr)(sender, data, 8, PTR_HOST, null_mut()), "null");
            refused((slots.isend)(none, data, 8, 0, none, none, out), "null");
            refused((slots.isend)(sender, data, 8, 0, none, none, null_mut()), "null");
            let (lists, tags) = (null_mut(), &mut 0);
            refused((slots.irecv)(receiver, 1, lists, &mut 8, tags, lists, lists, out), "null");
            refused((slots.test)(none, &mut 0, null_mut()), "null");
        }
        pass_message(rank, &ring, Kind::Heap, 100);
    });
}

#[test]
fn a_bad_setting_fails_init_and_is_named() {
    Job::new(1).env("GENEVER_TIMEOUT", "soon").run(|_| {
        let (slots, mut context) = (Table::LATEST.slots(), null_mut());
        // SAFETY: the output is valid. NCCL finalises even after a failed `init`.
        unsafe {
            refused((slots.init)(&mut context, 0, log::logger()), "GENEVER_TIMEOUT=\"soon\"");
            ok((slots.upkeep.finalize)(context));
        }
    });
}
