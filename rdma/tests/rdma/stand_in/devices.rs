//! Finding NICs, what they lack, and their end.

use std::fs;
use std::io::Read;

use genever_rdma::*;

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
fn a_failed_device_fails_its_idle_connections() {
    let nic = nic("roce", "");
    let (mut pipe, _peer): (RdmaStream, RdmaStream) = connect(&nic, &nic);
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
