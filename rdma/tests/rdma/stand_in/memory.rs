//! The ways of registering memory.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use genever_rdma::*;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::support::*;

/// Without this, the ordering tests could pass because the stand-in reorders nothing.
#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn relaxed_writes_linger_unless_relaxed_ordering_is_switched_off() {
    for (assignment, visible) in [("", 0), ("NCCL_IB_PCI_RELAXED_ORDERING=0", u64::MAX)] {
        let nic = nic("roce", assignment);
        let target = Memory::relaxed(&nic, &[0; 8]);
        let (mut end, _peer): (OneSided, OneSided) = connect(&nic, &nic);
        let ticket = end.write_inline(&[0xff; 8], (&target.region.remote(), 0)).unwrap();
        complete(&mut end, ticket);
        assert_eq!(target.word(0), visible);
    }
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn a_dma_buf_serves_memory_that_has_no_host_address() {
    const GPU_ADDRESS: u64 = 0x2000_0000_0000 + 100;
    let nic = nic("roce", "");
    assert!(nic.properties().dma_buf);
    for offset in [8192, 8192 + 100] {
        let file = File::from(memfd_create("dma-buf", MemfdFlags::empty()).unwrap());
        file.set_len(16384).unwrap();
        let dma_buf = Some(DmaBuf { fd: file.as_fd(), offset });
        let options = RegisterOptions { dma_buf, ..RegisterOptions::default() };
        // SAFETY: the file outlives the region, and is not mapped here.
        let region = unsafe { nic.register(GPU_ADDRESS, 5000, options) }.unwrap();
        let (mut end, _peer): (OneSided, OneSided) = connect(&nic, &nic);
        let ticket = end.write_inline(b"tail", (&region.remote(), 4996)).unwrap();
        complete(&mut end, ticket);
        let mut found = [0; 4];
        file.read_exact_at(&mut found, 8192 + 100 + 4996).unwrap();
        assert_eq!(&found, b"tail");
    }
}
