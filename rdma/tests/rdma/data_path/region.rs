use genever_rdma::*;
use zerocopy::IntoBytes;

use super::nics;
use crate::support::*;

fn rkey(region: &Region) -> Vec<u8> {
    region.remote().as_bytes()[16..20].to_vec()
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn a_live_region_shares_its_registration_with_what_it_covers() {
    let (nic, _) = nics("");
    let memory = vec![0u8; 65536];
    let register = |offset: u64, len, ordering| {
        let options = RegisterOptions { ordering, dma_buf: None };
        // SAFETY: the memory outlives the regions, and no operation names it.
        unsafe { nic.register(memory.as_ptr() as u64 + offset, len, options) }.unwrap()
    };
    let whole = register(0, 65536, MemoryOrdering::Strict);
    let part = register(100, 1000, MemoryOrdering::Strict);
    assert_eq!((rkey(&part), part.remote().size()), (rkey(&whole), 1000));
    assert_ne!(rkey(&register(100, 1000, MemoryOrdering::Relaxed)), rkey(&whole));

    // The rest of `whole` may now be freed and mapped anew, though `part` keeps its pages pinned.
    drop(whole);
    assert_ne!(rkey(&register(32768, 1000, MemoryOrdering::Strict)), rkey(&part));
    assert_eq!(register(0, 0, MemoryOrdering::Strict).remote().size(), 0);
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn memory_that_the_nic_cannot_reach_is_refused_with_the_remedy() {
    let (nic, _) = nics("");
    // SAFETY: nothing is mapped there, so nothing is registered.
    let error = unsafe { nic.register(0x2000_0000_0000, 4096, RegisterOptions::default()) };
    let parts = [&nic.to_string(), "4096 bytes at 0x200000000000", "dma-buf", "nvidia-peermem"];
    assert_mentions(error.err().unwrap(), &parts);
}
