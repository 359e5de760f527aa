use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{Read, Write};

use genever_rdma::*;

use super::nics;
use crate::support::*;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn the_data_path_allocates_nothing() {
    let (a, b) = nics("");
    let (from, to) = (Memory::relaxed(&a, &[1; 64]), Memory::relaxed(&b, &[0; 64]));
    let (mut end, _peer): (OneSided, OneSided) = connect(&a, &b);
    let (mut writer, mut reader): (RdmaStream, RdmaStream) = connect(&a, &b);
    let (mut sender, mut receiver): (Sender, Receiver) = connect(&a, &b);
    let before = ALLOCATIONS.get();
    assert!(before > 0);
    for _ in 0..100 {
        end.write((&from.region, 0), (&to.region.remote(), 0), 64).unwrap();
        let ticket = end.fetch_add((&to.region.remote(), 0), 1).unwrap();
        complete(&mut end, ticket);

        writer.write_all(b"x").unwrap();
        wait(|| ready(reader.read(&mut [0])).unwrap());

        let receive = receiver.receive(&[to.buffer(0, 64, 0)]).unwrap().unwrap();
        let send = wait(|| sender.send(from.buffer(0, 64, 0)).unwrap());
        wait(|| sender.test(send).unwrap());
        wait(|| receiver.test(receive).unwrap().map(|_| ()));
        assert!(a.fault().is_none());
    }
    assert_eq!(ALLOCATIONS.get(), before);
}
