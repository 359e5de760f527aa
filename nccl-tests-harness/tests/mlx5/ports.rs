//! Several ports under the net table: how they are described, merged and chosen.

use std::ffi::CStr;
use std::ptr::null_mut;

use genever_gin_abi::nccl::Status;
use genever_harness::tables::{Group, Job, Net, NetTable, Rank, Table, log, wait_until};

use crate::support::{Sysfs, count, set, swap_a_mebibyte};

/// Ranks on `verbs` that have two cards of two ports each.
pub fn on_two_cards(ranks: usize) -> Job {
    let job = Job::new(ranks).once().env("GENEVER_LINK", "verbs");
    job.env("VIRTUAL_CONNECTX_DEVICES", "4").env("VIRTUAL_CONNECTX_PORTS_PER_CARD", "2")
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn the_ports_of_a_card_share_its_guid_and_its_path() {
    let job = on_two_cards(1).env("VIRTUAL_CONNECTX_FUNCTIONS", "virtual");
    job.env("NCCL_IB_HCA", "mlx5_virtual0::5:1,mlx5_virtual1::5:2,mlx5_virtual2::6,mlx5_virtual3")
        .run(|rank| {
            let sysfs = Sysfs::new();
            let net = Net::new(rank, NetTable::V12);
            assert_eq!(net.merge(&[1, 0]), Ok(4));
            let devices = net.devices();
            let described = devices.iter().map(|device| {
                // SAFETY: both are C strings.
                let [name, path] = [device.base.name, device.base.pci_path]
                    .map(|text| unsafe { CStr::from_ptr(text) }.to_str().unwrap());
                let path = path
                    .strip_prefix(sysfs.0.join("devices/pci00fe:00").to_str().unwrap())
                    .unwrap();
                (name, path, device.base.port, device.base.speed, device.rail_id, device.plane_id)
            });
            let [first, second] = ["/00fe:00:00.0/00fe:01:00.0", "/00fe:00:01.0/00fe:02:00.0"];
            assert_eq!(
                described.collect::<Vec<_>>(),
                [
                    ("mlx5_virtual0", first, 1, 200_000, 5, 1),
                    ("mlx5_virtual1", first, 2, 200_000, 5, 2),
                    ("mlx5_virtual2", second, 1, 200_000, 6, -1),
                    ("mlx5_virtual3", second, 2, 200_000, -1, -1),
                    ("mlx5_virtual0+mlx5_virtual1", first, 1, 400_000, 5, 0x4006),
                ]
            );
            let guids: Vec<_> = devices.iter().map(|device| device.base.guid).collect();
            assert_eq!(guids, [guids[0], guids[0], guids[2], guids[2], guids[0]]);
            assert_ne!(guids[0], guids[2]);
            assert_eq!(devices[4].base.fused[..devices[4].base.fused_count as usize], [0, 1]);
        });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_merged_device_spreads_a_message_over_its_ports() {
    for (table, link) in [(NetTable::V10, "infiniband"), (NetTable::V12, "roce")] {
        // With the rails apart, a queue pair between the wrong two members would fail.
        let job = on_two_cards(2).env("VIRTUAL_CONNECTX_RAILS", "apart");
        job.env("VIRTUAL_CONNECTX_LINK", link).run(|rank| {
            let _sysfs = Sysfs::new();
            let net = Net::new(rank, table);
            net.use_device(net.merge(&[2, 3]).unwrap());
            assert_eq!(swap_a_mebibyte(rank, &net), [0, 0, 512, 512]);
            assert_eq!((count("violations"), count("errors")), (0, 0));
        });
    }
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_merged_device_connects_to_a_single_port() {
    on_two_cards(2).run(|rank| {
        let _sysfs = Sysfs::new();
        let net = Net::new(rank, NetTable::V12);
        if rank.me == 0 {
            net.use_device(net.merge(&[0, 1]).unwrap());
        }
        assert_eq!(swap_a_mebibyte(rank, &net), [[512, 512, 0, 0], [1024, 0, 0, 0]][rank.me]);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn merged_devices_end_with_the_last_context() {
    on_two_cards(1).run(|rank| {
        let _sysfs = Sysfs::new();
        let (first, second) = (Net::new(rank, NetTable::V12), Net::new(rank, NetTable::V12));
        assert_eq!(first.merge(&[0, 1]), Ok(4));
        drop(first);
        assert_eq!(second.devices().len(), 5);
        drop(second);
        let third = Net::new(rank, NetTable::V12);
        assert_eq!((third.devices().len(), third.merge(&[2, 3])), (4, Ok(4)));
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_bad_merge_is_refused_with_its_cause() {
    on_two_cards(1).run(|rank| {
        let _sysfs = Sysfs::new();
        let net = Net::new(rank, NetTable::V12);
        for (members, cause) in
            [(&[][..], "1 to 8 members, not 0"), (&[0, 4], "no device 4"), (&[1, 1], "named twice")]
        {
            assert_eq!(net.merge(members), Err(Status::INVALID_USAGE));
            log::expect_warning(&["makeVDevice", cause]);
        }
        assert_eq!(net.devices().len(), 4);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn devices_stay_apart_without_a_warning_where_merging_is_unwanted() {
    for (variable, table, merged) in [
        (Some("0"), Table::LATEST, Err(Status::INVALID_USAGE)),
        // The NCCL that takes this table would give up GIN.
        (None, Table::V13, Err(Status::INVALID_USAGE)),
        (Some("1"), Table::V13, Ok(4)),
        (None, Table::LATEST, Ok(4)),
    ] {
        on_two_cards(1).run(|rank| {
            let _sysfs = Sysfs::new();
            if let Some(value) = variable {
                set("NCCL_IB_MERGE_NICS", value);
            }
            let net = Net::new(rank, NetTable::V12);
            let _group = Group::connect(rank, table);
            assert_eq!(net.merge(&[0, 1]), merged);
        });
    }
    // With no sysfs the ports have no place on PCIe, and NCCL would find no path to a merged one.
    on_two_cards(1).run(|rank| {
        assert_eq!(Net::new(rank, NetTable::V12).merge(&[0, 1]), Err(Status::INVALID_USAGE));
    });
    on_two_cards(1).env("GENEVER_LINK", "tcp").run(|rank| {
        assert!(Net::new(rank, NetTable::V12).slots.make_v_device.is_none());
    });
}

/// Each host's first port is cabled to the other's second, and each cable is a subnet.
fn with_crossed_cables(is_aware: &str, scenario: impl Fn(&Rank, &Net)) {
    let job = on_two_cards(2)
        .env("VIRTUAL_CONNECTX_LINK", "roce")
        .env("VIRTUAL_CONNECTX_RAILS", "subnets");
    let job =
        job.env("NCCL_IB_SUBNET_AWARE_ROUTING", is_aware).env("NCCL_IB_SUBNET_PREFIX_LEN", "16");
    job.env("NCCL_IB_MQP_RETRY_CNT", "0").run(|rank| {
        set("VIRTUAL_CONNECTX_CABLES", ["0,1", "1,0"][rank.me]);
        let _sysfs = Sysfs::new();
        scenario(rank, &Net::new(rank, NetTable::V12));
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_connection_moves_to_the_port_in_the_peers_subnet() {
    with_crossed_cables("1", |rank, net| {
        // The listener is on its first port, so the sender takes its second.
        assert_eq!(swap_a_mebibyte(rank, net), [0, 1024, 0, 0]);
        net.use_device(net.merge(&[0, 1]).unwrap());
        assert_eq!(swap_a_mebibyte(rank, net), [512, 512, 0, 0]);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn without_the_variable_a_connection_keeps_its_port() {
    with_crossed_cables("0", |rank, net| {
        let (handle, listener) = net.listen(0).unwrap();
        let mut handle = rank.all_gather(&handle).swap_remove(0).try_into().unwrap();
        wait_until("the connection to fail", || {
            if rank.me == 1 {
                return net.connect(&mut handle).is_err();
            }
            // SAFETY: the listener is open, and the outputs are valid.
            unsafe {
                (net.slots.accept)(listener, &mut null_mut(), &mut null_mut()) != Status::SUCCESS
            }
        });
        log::expect_warning(&["INIT to RTR", "timed out"]);
        rank.barrier();
    });
}
