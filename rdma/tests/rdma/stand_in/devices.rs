use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use genever_rdma::*;
use rustix::fs::{MemfdFlags, memfd_create};

use super::{root, traced};
use crate::support::*;

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn ports_come_in_pci_order_with_their_paths_and_speeds() {
    let found = discover(&settings("NCCL_IB_HCA==roce,ib,ib_grh,bonded"));
    let ports: Vec<_> = found.nics.iter().map(|nic| nic.properties()).collect();
    let speeds: Vec<_> = ports.iter().map(|port| (&*port.name, port.speed_mbps)).collect();
    // Four lanes of EDR, four of XDR, and a bond whose driver reports its own speed.
    assert_eq!(
        speeds,
        [("ib_grh", 100_000), ("roce", 100_000), ("ib", 800_000), ("bonded", 200_000)]
    );
    assert_eq!(ports[1].pci_path, root().join("pci/0000:c1:00.0").canonicalize().ok());
    assert_eq!(ports[1].guid, 0x0002_c903_0000_0000);
    assert_eq!(ports[3].pci_path, None);
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn whatever_is_left_out_has_its_reason() {
    assert_mentions(left_out("ib port 2", ""), &["subnet manager"]);
    assert_mentions(left_out("iwarp", ""), &["neither an InfiniBand nor a RoCE"]);
    assert_mentions(left_out("not_permitted", ""), &["ibv_open_device", "Permission denied"]);
    assert_mentions(left_out("roce port 1", "NCCL_IB_HCA=^ro"), &["NCCL_IB_HCA"]);
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn a_nic_without_usable_atomics_still_carries_data() {
    let usual = nic("roce", "");
    assert!(connect::<OneSided, OneSided>(&usual, &usual).0.has_atomics());
    assert!(!nic("no_atomics", "").properties().atomics);
    for name in ["no_atomics", "big_endian"] {
        let odd = nic(name, "");
        let word = Memory::strict(&odd, &[0; 8]);
        let (mut end, _peer): (OneSided, OneSided) = connect(&usual, &odd);
        assert!(!end.has_atomics(), "{name}");
        assert_mentions(end.fetch_add((&word.region.remote(), 0), 1).unwrap_err(), &["no atomics"]);
        assert_carries_data(&usual, &odd);
    }
}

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

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn a_failed_device_fails_its_idle_connections() {
    let nic = nic("roce", "");
    let (mut pipe, _peer): (Pipe, Pipe) = connect(&nic, &nic);
    fs::write(root().join("roce/fail"), "").unwrap();
    assert_mentions(wait(|| ready(pipe.read(&mut [0])).err()), &["roce port 1", "device failed"]);
    assert!(nic.fault().is_some());
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn children_keep_their_parents_alive() {
    let nic = nic("roce", "");
    let (end, _): (OneSided, OneSided) = connect(&nic, &nic);
    assert_eq!(traced(|| drop(nic)), "");
    let trace = traced(|| drop(end));
    let calls: Vec<_> = trace.lines().map(|line| line.trim_start_matches("roce ")).collect();
    assert_eq!(calls[..2], ["destroy_qp", "dereg_mr"]);
    assert_eq!((calls.len(), calls.last()), (6, Some(&"close_device")), "{trace}");
}
