//! How transfers become work requests.

use std::collections::HashSet;

use genever_rdma::*;

use super::traced;
use crate::support::*;

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn transfers_are_split_at_the_ports_message_limit() {
    let (a, b) = (nic("small_messages", ""), nic("roce", ""));
    let data = noise(9_000_001, 1);
    let from = Memory::strict(&a, &data);

    let to = Memory::strict(&b, &vec![0; data.len()]);
    let (mut end, _peer): (OneSided, OneSided) = connect(&a, &b);
    assert_eq!(
        end.write((&from.region, 0), (&to.region.remote(), 0), data.len()).unwrap(),
        Some(1)
    );
    complete(&mut end, Some(1));
    assert!(to.bytes() == data);

    let to = Memory::strict(&b, &vec![0; data.len()]);
    let (mut sender, mut receiver): (Sender, Receiver) = connect(&a, &b);
    let receive = receiver.receive(&[to.buffer(0, data.len(), 0)]).unwrap().unwrap();
    sender.send(from.buffer(0, data.len(), 0)).unwrap().unwrap();
    assert_eq!(receiver.test(receive).unwrap(), Some(&[data.len()][..]));
    assert!(to.bytes() == data);
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn a_gibibyte_is_the_largest_transfer() {
    const GIB: usize = 1 << 30;
    let nic = nic("small_messages", "");
    // Copied onto itself, so that its pages are never touched.
    let memory = vec![0u8; GIB + 1];
    let address = memory.as_ptr() as u64;
    // SAFETY: the memory outlives the region, and is not read here.
    let region = unsafe { nic.register(address, GIB + 1, RegisterOptions::default()) }.unwrap();

    let (mut end, _peer): (OneSided, OneSided) = connect(&nic, &nic);
    let mut write = |len| end.write((&region, 0), (&region.remote(), 0), len);
    assert_mentions(write(GIB + 1).unwrap_err(), &["exceeds the limit"]);
    assert_eq!([GIB; 3].map(|len| write(len).unwrap()), [Some(1), Some(2), None]);
    complete(&mut end, Some(2));

    let (mut sender, mut receiver): (Sender, Receiver) = connect(&nic, &nic);
    let buffer = |len| Buffer { address, len, tag: 0, region: Some(&region) };
    let receive = receiver.receive(&[buffer(GIB + 1)]).unwrap().unwrap();
    sender.send(buffer(GIB)).unwrap().unwrap();
    assert_eq!(receiver.test(receive).unwrap(), Some(&[GIB][..]));
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn a_batch_is_one_post_with_few_completions() {
    let nic = nic("roce", "");
    let target = Memory::strict(&nic, &[0; 8]);
    let (mut end, _peer): (OneSided, OneSided) = connect(&nic, &nic);
    let trace = traced(|| {
        for value in 1..=100u64 {
            end.write_inline(&value.to_ne_bytes(), (&target.region.remote(), 0)).unwrap();
        }
        complete(&mut end, Some(100));
    });
    assert!(trace.starts_with("roce post_send requests=100 signalled=2 "), "{trace}");
    assert_eq!((trace.lines().count(), target.word(0)), (1, 100));
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn a_large_message_uses_every_queue_pair() {
    let nic = nic("roce", "NCCL_IB_QPS_PER_CONNECTION=4");
    let memory = Memory::relaxed(&nic, &vec![0; 2 << 20]);
    let (mut sender, mut receiver): (Sender, Receiver) = connect(&nic, &nic);
    receiver.receive(&[memory.buffer(0, 1 << 20, 0)]).unwrap();
    let trace = traced(|| drop(sender.send(memory.buffer(1 << 20, 1 << 20, 0))));
    assert_eq!(trace.lines().collect::<HashSet<_>>().len(), 4, "{trace}");
}
