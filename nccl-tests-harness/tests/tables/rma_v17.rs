//! Version 17 of the RMA table, called by the byte offsets and the signatures that NCCL 2.32.7 uses.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use genever_gin_abi::nccl::{HANDLE_BYTES, Logger, Opaque, PTR_HOST, Status};
use genever_harness::tables::{Job, Kind, Memory, export, log, ok, pattern, wait_until};

const INIT: usize = 0x08;
const GET_RMA_PROPERTIES: usize = 0x18;
const LISTEN: usize = 0x28;
const CONNECT: usize = 0x30;
const CREATE_CONTEXT: usize = 0x38;
const REG_MR_SYM: usize = 0x40;
const DEREG_MR_SYM: usize = 0x50;
const DESTROY_CONTEXT: usize = 0x58;
const CLOSE_COLL: usize = 0x60;
const CLOSE_LISTEN: usize = 0x68;
const IPUT: usize = 0x70;
const IPUT_SIGNAL: usize = 0x78;
const IGET: usize = 0x80;
const TEST: usize = 0x90;
const FINALIZE: usize = 0xa8;

/// An `optFlags` that is not the default.
const HINT: u32 = 1;
const SIGNAL_ADD: u32 = 2;

#[repr(C)]
struct Config(c_int, c_int, *const c_int, c_int);

/// Calls the slot at an offset, given each argument with its C type.
macro_rules! call {
    ($offset:expr, $($argument:expr => $type:ty),*) => {{
        type Slot = unsafe extern "C" fn($($type),*) -> Status;
        // SAFETY: the table has 22 slots, and the scenario passes what NCCL would.
        unsafe {
            let table = export::<[*const c_void; 22]>("ncclRmaPlugin_v17");
            std::mem::transmute::<*const c_void, Slot>(table[$offset / 8])($($argument),*)
        }
    }};
}

#[test]
fn it_carries_each_operation_to_the_listed_peers_only() {
    Job::new(4).run(|rank| {
        let [mut instance, mut listener, mut group, mut context, mut window] = [null_mut(); 5];
        let (mut handle, aborted) = ([0_u8; HANDLE_BYTES], 0);
        ok(call!(INIT, &mut instance => *mut Opaque, 1 => u64, log::logger() => Option<Logger>));
        ok(call!(LISTEN, instance => Opaque, 0 => c_int, handle.as_mut_ptr() => *mut u8,
            &mut listener => *mut Opaque));
        let handles = rank.all_gather(&handle);
        let handles: Vec<_> = handles.iter().map(|handle| handle.as_ptr()).collect();
        ok(call!(CONNECT, instance => Opaque, handles.as_ptr() => *const *const u8, 4 => c_int,
            rank.me as c_int => c_int, listener => Opaque, &mut group => *mut Opaque,
            &aborted => *const u32));
        ok(call!(CLOSE_LISTEN, listener => Opaque));
        let mut flushes_all = [0xee_u8; 2];
        ok(call!(GET_RMA_PROPERTIES, group => Opaque, flushes_all.as_mut_ptr() => *mut u8));
        assert_eq!(flushes_all, [0, 0xee]);

        let (partner, rail) = ((rank.me + 2) % 4, [[0, 2], [1, 3]][rank.me % 2]);
        ok(call!(CREATE_CONTEXT, group => Opaque, &Config(2, -1, rail.as_ptr(), 2) => *const Config,
            &mut context => *mut Opaque));
        let memory = Memory::new(Kind::Heap, 408);
        memory.write(0, &pattern(&[rank.me], 100));
        ok(call!(REG_MR_SYM, group => Opaque, memory.span(0, 408) => Opaque, 408 => usize,
            PTR_HOST => c_int, 0 => u64, &mut window => *mut Opaque));

        let wait = |request| {
            wait_until("a request", || {
                let mut done = 0;
                ok(call!(TEST, group => Opaque, request => Opaque, &mut done => *mut c_int));
                done == 1
            })
        };
        let transfer = |slot: usize, target: u64, peer: usize| {
            let mut request = null_mut();
            let status = call!(slot, context => Opaque, 1 => c_int, 0 => u64, window => Opaque,
                100 => usize, target => u64, window => Opaque, peer as u32 => u32, HINT => u32,
                &mut request => *mut Opaque);
            if status == Status::SUCCESS {
                wait(request);
            }
            status
        };
        assert_eq!(transfer(IPUT, 100, rank.next()), Status::INVALID_USAGE);
        log::expect_warning(&[&format!("no queue to rank {}", rank.next()), "2 of the 4 ranks"]);
        ok(transfer(IPUT, 100, partner));
        ok(transfer(IGET, 200, partner));
        let mut request = null_mut();
        ok(call!(IPUT_SIGNAL, context => Opaque, 1 => c_int, 0 => u64, window => Opaque,
            100 => usize, 300 => u64, window => Opaque, partner as u32 => u32, 400 => u64,
            window => Opaque, 77 => u64, SIGNAL_ADD => u32, true => bool, 0 => u32,
            &mut request => *mut Opaque));
        wait(request);
        wait_until("the signal", || memory.word(400) == 77);
        memory.expect(100, &pattern(&[partner], 100).repeat(3));

        rank.barrier();
        ok(call!(DEREG_MR_SYM, group => Opaque, window => Opaque));
        ok(call!(DESTROY_CONTEXT, context => Opaque));
        ok(call!(CLOSE_COLL, group => Opaque));
        ok(call!(FINALIZE, instance => Opaque));
    });
}
