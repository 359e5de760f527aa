//! The net table beside NCCL's own IB transport, on the same virtual ports. `HARNESS_NCCL` names a `libnccl.so.2`
//! of 2.30.7 or later that has its symbol table, since the transport's table is not exported.

use std::ffi::{CStr, OsStr};
use std::process::Command;

use genever_gin_abi::nccl::PropertiesV12;
use genever_gin_abi::net::TableV11;
use genever_harness::skip;
use genever_harness::tables::{Net, NetTable};
use libloading::Library;

use crate::ports::on_two_cards;
use crate::support::{Sysfs, count, swap_a_mebibyte};

fn ib_transport(path: &OsStr) -> &'static TableV11<PropertiesV12> {
    let symbols =
        Command::new("nm").args(["--defined-only", "--no-sort"]).arg(path).output().unwrap().stdout;
    let symbols = String::from_utf8(symbols).unwrap();
    let offset = |name: &str| {
        let line = symbols.lines().find(|line| line.rsplit(' ').next() == Some(name));
        isize::from_str_radix(line.expect(name).split(' ').next().unwrap(), 16).unwrap()
    };
    // SAFETY: the library stays loaded, and the symbol is its `ncclNet_t`.
    unsafe {
        let library = Box::leak(Box::new(Library::new(path).unwrap()));
        let exported = *library.get::<*const u8>(b"ncclGetVersion").unwrap();
        &*exported.offset(offset("ncclNetIb") - offset("ncclGetVersion")).cast()
    }
}

/// All that NCCL's topology search reads of each device.
fn describe(net: &Net) -> Vec<String> {
    let describe = |PropertiesV12 { base, rail_id, plane_id, .. }| {
        // SAFETY: both are C strings.
        let names = [base.name, base.pci_path].map(|text| unsafe { CStr::from_ptr(text) });
        let numbers = [
            base.port,
            base.speed,
            base.max_comms,
            base.max_recvs,
            base.ptr_support,
            base.force_flush,
        ];
        let members = &base.fused[..base.fused_count as usize];
        format!(
            "{names:?} {:#x} {numbers:?} {} {members:?} {rail_id} {plane_id}",
            base.guid, base.latency
        )
    };
    net.devices().into_iter().map(describe).collect()
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn nccls_own_transport_describes_and_uses_the_same_ports() {
    let Some(nccl) = std::env::var_os("HARNESS_NCCL") else { return skip("it needs HARNESS_NCCL") };
    let planes = "mlx5_virtual0::5:2,mlx5_virtual1::5:1,mlx5_virtual2::6,mlx5_virtual3";
    for (link, ports) in [("infiniband", "mlx5"), ("roce", planes)] {
        let job =
            on_two_cards(2).env("VIRTUAL_CONNECTX_LINK", link).env("VIRTUAL_CONNECTX_ECE", "3");
        let job = job.env("NCCL_IB_HCA", ports).env("NCCL_DEBUG_FILE", "/dev/stderr");
        job.env("LD_PRELOAD", "libconnectx-sysfs.so").run(|rank| {
            let _sysfs = Sysfs::new();
            let observe = |net: Net| {
                let merged = [[0, 1], [3, 2]].map(|members| net.merge(&members).unwrap());
                let ece = count("with_ece");
                rank.barrier();
                let sent = [1, merged[0], merged[1]].map(|device| {
                    net.use_device(device);
                    swap_a_mebibyte(rank, &net)
                });
                (describe(&net), sent, count("with_ece") - ece)
            };
            let theirs = observe(Net::of(rank, ib_transport(&nccl)));
            assert_eq!(theirs.1, [[0, 1024, 0, 0], [512, 512, 0, 0], [0, 0, 512, 512]]);
            assert_eq!(observe(Net::new(rank, NetTable::V12)), theirs);
            assert_eq!((count("violations"), count("errors")), (0, 0));
        });
    }
}
