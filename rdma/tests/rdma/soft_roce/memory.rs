use std::os::fd::AsFd;

use genever_rdma::*;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::nics;
use crate::support::*;

#[test]
#[ignore = "needs the Soft-RoCE guest: run ci/test-rdma"]
fn a_low_locked_memory_limit_is_reported_with_the_remedy() {
    let (nic, _) = nics("");
    let memory = vec![0u8; 1 << 20];
    let usual = getrlimit(Resource::Memlock);
    setrlimit(Resource::Memlock, Rlimit { current: Some(65536), ..usual }).unwrap();
    // Root is exempt from the limit. A capability is dropped by one thread alone.
    let unprivileged = || {
        let mut sets = capabilities(None).unwrap();
        sets.effective.remove(CapabilitySet::IPC_LOCK);
        set_capabilities(None, sets).unwrap();
        // SAFETY: the memory outlives the attempt, and no operation names it.
        let region =
            unsafe { nic.register(memory.as_ptr() as u64, memory.len(), Default::default()) };
        [region.err(), Handshake::<RdmaStream>::dial(&nic, ConnectOptions::default()).err()]
    };
    let errors = std::thread::scope(|scope| scope.spawn(unprivileged).join());
    setrlimit(Resource::Memlock, usual).unwrap();
    for error in errors.unwrap() {
        assert_mentions(error.unwrap(), &["rxe0 port 1", "limit is 64 KiB", "ulimit -l unlimited"]);
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run ci/test-rdma"]
fn a_driver_without_dma_buf_registers_by_address() {
    let (nic, _) = nics("");
    let memory = vec![0u8; 4096];
    let file = memfd_create("dma-buf", MemfdFlags::empty()).unwrap();
    let dma_buf = Some(DmaBuf { fd: file.as_fd(), offset: 0 });
    let options = RegisterOptions { dma_buf, ..RegisterOptions::default() };
    // SAFETY: the memory outlives the region, and no operation names it.
    let register = |address| unsafe { nic.register(address, 4096, options) };
    assert_eq!(register(memory.as_ptr() as u64).unwrap().remote().size(), 4096);
    let neither = register(0x2000_0000_0000).err().unwrap();
    assert_mentions(neither, &["ibv_reg_dmabuf_mr failed", "ibv_reg_mr failed"]);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run ci/test-rdma"]
fn registering_may_overlap_transfers() {
    let (a, b) = nics("");
    let (from, to) = (Memory::relaxed(&a, &[1; 4096]), Memory::relaxed(&b, &[0; 4096]));
    let (mut sender, mut receiver): (Sender, Receiver) = connect(&a, &b);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..100).for_each(|_| drop(Memory::relaxed(&b, &[0; 4096]))));
        for _ in 0..100 {
            let receive = receiver.receive(&[to.buffer(0, 4096, 0)]).unwrap().unwrap();
            let send = wait(|| sender.send(from.buffer(0, 4096, 0)).unwrap());
            assert_eq!(wait(|| receiver.test(receive).unwrap().map(|sizes| sizes[0])), 4096);
            wait(|| sender.test(send).unwrap());
        }
    });
    assert_eq!(to.bytes(), [1; 4096]);
}
