//! The choice of a NIC on described machines. Each is written out as a sysfs tree.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::host::{Cabling, Host, HostPort, State};
use super::interface::{Interface, host_ports};
use super::pci::{Distance, PciDevice, PciTree};
use super::seat::{Seat, VisibleGpu};

/// Vendor, device and class codes.
type Model = [u32; 3];

const INFINIBAND: u32 = 0x02_0700;
const ETHERNET: u32 = 0x02_0000;
const H100: Model = [0x10de, 0x2330, 0x03_0200];
const NVSWITCH: Model = [0x10de, 0x22a3, 0x06_8000];
const BMC_VIDEO: Model = [0x1a03, 0x2000, 0x03_0000];
const CX7_IB: Model = [0x15b3, 0x1021, INFINIBAND];
const CX7_ETHERNET: Model = [0x15b3, 0x1021, ETHERNET];
const CX6_ETHERNET: Model = [0x15b3, 0x101d, ETHERNET];
const CX4_LX: Model = [0x15b3, 0x1015, ETHERNET];
const VIRTUAL_FUNCTION: Model = [0x15b3, 0x101e, ETHERNET];

struct Machine {
    sysfs: tempfile::TempDir,
    /// Their PCI addresses, in the order of the description.
    gpus: Vec<String>,
    /// What libibverbs lists.
    ports: Vec<HostPort>,
}

impl Machine {
    fn new() -> Self {
        Self { sysfs: tempfile::tempdir().unwrap(), gpus: Vec::new(), ports: Vec::new() }
    }

    /// Adds a PCI function. `path` names its host bridge's bus, any bridges and the function, without domains.
    fn function(&self, path: &str, numa_node: i32, model: Model) -> PathBuf {
        let folder =
            self.sysfs.path().join(format!("devices/pci0000:{}", path.replace(' ', "/0000:")));
        std::fs::create_dir_all(&folder).unwrap();
        for (file, code) in ["vendor", "device", "class"].into_iter().zip(model) {
            std::fs::write(folder.join(file), format!("{code:#06x}\n")).unwrap();
        }
        std::fs::write(folder.join("numa_node"), format!("{numa_node}\n")).unwrap();
        let bus = self.sysfs.path().join("bus/pci/devices");
        std::fs::create_dir_all(&bus).unwrap();
        symlink(&folder, bus.join(folder.file_name().unwrap())).unwrap();
        folder
    }

    /// Adds a network interface, and returns its folder.
    fn interface(&self, name: &str, gbps: u32) -> PathBuf {
        let folder = self.sysfs.path().join("class/net").join(name);
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join("speed"), format!("{gbps}000\n")).unwrap();
        folder
    }

    fn gpu(&mut self, path: &str, numa_node: i32) {
        self.function(path, numa_node, H100);
        self.gpus.push(format!("0000:{}", path.rsplit(' ').next().unwrap()));
    }

    fn nic(&mut self, name: &str, path: &str, numa_node: i32, model: Model, gbps: u32) {
        let folder = self.function(path, numa_node, model);
        self.list(name, Some(&folder), model[2] == INFINIBAND, gbps);
    }

    fn list(&mut self, name: &str, folder: Option<&Path>, is_infiniband: bool, gbps: u32) {
        self.ports.push(HostPort {
            name: name.to_owned(),
            number: 1,
            place: folder.and_then(PciDevice::read),
            is_infiniband,
            speed_mbps: gbps * 1000,
            state: State::Usable,
            cabling: Cabling::default(),
        });
    }

    fn port(&mut self, name: &str) -> &mut HostPort {
        self.ports.iter_mut().find(|port| port.name == name).unwrap()
    }

    fn unplug(&mut self, name: &str) {
        let port = self.port(name);
        (port.state, port.speed_mbps) = (State::Unusable, 0);
    }

    /// Does what `NCCL_IB_HCA` does.
    fn allow_only(&mut self, names: &[&str]) {
        let others = self.ports.iter_mut().filter(|port| !names.contains(&&*port.name));
        others.for_each(|port| port.state = State::Excluded);
    }

    fn host(&self) -> Host {
        Host::new(PciTree::read(self.sysfs.path()), self.ports.clone())
    }

    /// Returns the port and the rail of each seat, as in `mlx5_3/1`.
    fn choices(&self, seats: impl Iterator<Item = Seat>) -> Vec<String> {
        let host = self.host();
        let ports = seats.map(|seat| host.assign(&seat).port);
        ports.map(|port| format!("{}/{}", host.ports[port].name, host.rails()[port])).collect()
    }

    /// Returns the choice of a process on each GPU, where all GPUs are visible and no launcher is known.
    fn by_gpu(&self) -> Vec<String> {
        let count = self.gpus.len();
        self.choices(self.gpus.iter().enumerate().map(|(index, it)| seat(it, index, count, None)))
    }

    /// Returns the choices of so many ranks on host memory.
    fn by_local_rank(&self, ranks: usize) -> Vec<String> {
        self.choices((0..ranks).map(|rank| Seat { gpu: None, local_rank: Some(rank) }))
    }
}

fn seat(pci_address: &str, index: usize, count: usize, local_rank: Option<usize>) -> Seat {
    Seat { gpu: Some(VisibleGpu { pci_address: pci_address.to_owned(), index, count }), local_rank }
}

/// The compute ports of a DGX H100 in the order of its GPUs, with their rails.
const DGX: [&str; 8] = [
    "mlx5_0/0",
    "mlx5_3/1",
    "mlx5_4/2",
    "mlx5_5/3",
    "mlx5_6/4",
    "mlx5_9/5",
    "mlx5_10/6",
    "mlx5_11/7",
];

/// Each GPU shares a root port with a ConnectX-7, two switches apart, and each socket has four such pairs.
/// Each socket also has a card with two ports for storage and management, on a root port of its own.
fn dgx_h100(storage: Model, storage_gbps: u32) -> Machine {
    let mut machine = Machine::new();
    let roots = [0x15, 0x3d, 0x4c, 0x5b, 0x97, 0xbd, 0xcb, 0xd9];
    for (index, (root, name)) in roots.into_iter().zip([0, 3, 4, 5, 6, 9, 10, 11]).enumerate() {
        let [root, up, down, nic, inner_up, inner_down, gpu] =
            std::array::from_fn(|step| format!("{:02x}", root + step));
        let (switch, node) = (format!("{root} {root}:01.0 {up}:00.0"), index as i32 / 4);
        let nic = format!("{switch} {down}:00.0 {nic}:00.0");
        machine.nic(&format!("mlx5_{name}"), &nic, node, CX7_IB, 400);
        let inner = format!("{inner_up}:00.0 {inner_down}:00.0");
        machine.gpu(&format!("{switch} {down}:02.0 {inner} {gpu}:00.0"), node);
    }
    for (name, path, node) in [
        ("mlx5_1", "26 26:01.0 29:00.0", 0),
        ("mlx5_2", "26 26:01.0 29:00.1", 0),
        ("mlx5_7", "a7 a7:01.0 aa:00.0", 1),
        ("mlx5_8", "a7 a7:01.0 aa:00.1", 1),
    ] {
        machine.nic(name, path, node, storage, storage_gbps);
    }
    machine.function("00 00:0d.0 02:00.0", 0, BMC_VIDEO);
    machine.function("00 00:0e.0 07:00.0", 0, NVSWITCH);
    machine
}

/// Each socket has a NIC of 200 Gb/s on a root port, and a switch with four GPUs. A management NIC of
/// 25 Gb/s is on the first switch, and so nearer to its GPUs.
fn pcie_server() -> Machine {
    let mut machine = Machine::new();
    for gpu in 0..4 {
        machine.gpu(&format!("10 10:01.0 11:00.0 12:0{gpu}.0 1{}:00.0", gpu + 3), 0);
    }
    for gpu in 0..4 {
        machine.gpu(&format!("90 90:01.0 91:00.0 92:0{gpu}.0 9{}:00.0", gpu + 3), 1);
    }
    machine.nic("management", "10 10:01.0 11:00.0 12:04.0 17:00.0", 0, CX4_LX, 25);
    machine.nic("left", "30 30:01.0 31:00.0", 0, CX6_ETHERNET, 200);
    machine.nic("right", "b0 b0:01.0 b1:00.0", 1, CX6_ETHERNET, 200);
    machine
}

/// Everything is on one bus, with no NUMA nodes: an Ethernet NIC, eight GPUs, and InfiniBand NICs.
fn flat_vm(nics: usize) -> Machine {
    let mut machine = Machine::new();
    machine.nic("front", "00 00:03.0", -1, VIRTUAL_FUNCTION, 100);
    for gpu in 0..8 {
        machine.gpu(&format!("00 00:{:02x}.0", 8 + gpu), -1);
    }
    for nic in 0..nics {
        machine.nic(&format!("ib{nic}"), &format!("00 00:1{nic}.0"), -1, CX7_IB, 400);
    }
    machine
}

#[test]
fn a_dgx_h100_uses_its_eight_compute_ports_whatever_the_other_four_are() {
    for (storage, gbps) in [(CX7_IB, 400), (CX7_ETHERNET, 400), (CX7_ETHERNET, 100)] {
        let machine = dgx_h100(storage, gbps);
        assert_eq!(machine.by_gpu(), DGX);
        assert_eq!(machine.by_local_rank(16), [DGX, DGX].concat());
    }
}

#[test]
fn a_gpu_keeps_its_port_when_cuda_hides_the_others() {
    let flat = ["ib0/0", "ib1/1", "ib2/2", "ib3/3", "ib4/4", "ib5/5", "ib6/6", "ib7/7"];
    for (machine, expected) in [(dgx_h100(CX7_IB, 400), DGX), (flat_vm(8), flat)] {
        for local_rank in [None, Some(0), Some(5)] {
            let seats = machine.gpus.iter().map(|gpu| seat(gpu, 0, 1, local_rank));
            assert_eq!(machine.choices(seats), expected);
        }
    }
}

#[test]
fn a_port_that_fails_moves_only_its_own_gpu_and_shifts_no_rail() {
    let faults: [fn(&mut Machine); 3] = [
        |machine| machine.unplug("mlx5_9"),
        |machine| machine.port("mlx5_9").speed_mbps = 100_000,
        |machine| machine.ports.retain(|port| port.name != "mlx5_9"),
    ];
    for fault in faults {
        let mut machine = dgx_h100(CX7_IB, 400);
        fault(&mut machine);
        let mut expected = DGX;
        // The first compute port of the same socket takes over, and not the idle storage port there.
        expected[5] = "mlx5_6/4";
        assert_eq!(machine.by_gpu(), expected);
    }
}

#[test]
fn a_port_at_half_speed_keeps_its_gpu() {
    let mut machine = dgx_h100(CX7_IB, 400);
    machine.port("mlx5_9").speed_mbps = 200_000;
    assert_eq!(machine.by_gpu(), DGX);
}

#[test]
fn the_gpus_of_two_failed_ports_go_to_different_ones() {
    let mut machine = flat_vm(8);
    machine.unplug("ib0");
    machine.unplug("ib2");
    let expected = ["ib1/1", "ib1/1", "ib3/3", "ib3/3", "ib4/4", "ib5/5", "ib6/6", "ib7/7"];
    assert_eq!(machine.by_gpu(), expected);
    assert_eq!(machine.by_local_rank(8), expected);
}

#[test]
fn a_pcie_server_gives_each_socket_its_nic() {
    let mut machine = pcie_server();
    assert_eq!(machine.by_gpu(), [["left/0"; 4], ["right/1"; 4]].concat());
    machine.unplug("left");
    assert_eq!(machine.by_gpu(), ["right/1"; 8]);
    machine.unplug("right");
    assert!(machine.by_gpu().iter().all(|choice| choice.starts_with("management/")));
}

#[test]
fn a_flat_vm_spreads_its_gpus_evenly() {
    assert_eq!(flat_vm(2).by_gpu(), ["ib0/0", "ib1/1"].repeat(4));
    assert_eq!(flat_vm(4).by_gpu(), ["ib0/0", "ib1/1", "ib2/2", "ib3/3"].repeat(2));
}

/// Returns the partners and then the standbys of the rank on a GPU.
fn spares(machine: &Machine, gpu: usize) -> [Vec<String>; 2] {
    let (host, seat) = (machine.host(), seat(&machine.gpus[gpu], gpu, machine.gpus.len(), None));
    let own = host.assign(&seat).port;
    let names = |ports: Vec<usize>| ports.iter().map(|&it| host.ports[it].name.clone()).collect();
    [host.partners(&seat, own), host.standbys(own)].map(names)
}

#[test]
fn a_neighbour_s_port_only_stands_by_and_the_nearest_comes_first() {
    let [partners, standbys] = spares(&dgx_h100(CX6_ETHERNET, 100), 2);
    assert!(partners.is_empty());
    assert_eq!(standbys[..4], ["mlx5_5", "mlx5_0", "mlx5_3", "mlx5_6"]);
    assert_eq!(spares(&pcie_server(), 0), [vec![], vec!["right"]]);
    assert!((0..8).all(|gpu| spares(&flat_vm(8), gpu)[0].is_empty()));
}

#[test]
fn ports_that_no_gpu_needs_share_the_traffic_of_one_gpu_each() {
    let mut machine = Machine::new();
    (0..2).for_each(|gpu| machine.gpu(&format!("00 00:0{gpu}.0"), -1));
    (0..5).for_each(|nic| {
        machine.nic(&format!("ib{nic}"), &format!("00 00:1{nic}.0"), -1, CX7_IB, 400)
    });
    assert_eq!([0, 1].map(|gpu| spares(&machine, gpu)[0].join(" ")), ["ib2 ib4", "ib3"]);
}

#[test]
fn two_gpus_take_two_cards_before_both_ports_of_one() {
    let mut machine = Machine::new();
    machine.gpu("00 00:08.0", 0);
    machine.gpu("00 00:09.0", 0);
    for (name, function) in [("a0", "10.0"), ("a1", "10.1"), ("b0", "11.0"), ("b1", "11.1")] {
        machine.nic(name, &format!("00 00:{function}"), 0, CX6_ETHERNET, 100);
    }
    assert_eq!(machine.by_gpu(), ["a0/0", "b0/2"]);
}

#[test]
fn ranks_that_share_a_gpu_spread_by_their_local_rank() {
    let mut machine = Machine::new();
    machine.gpu("00 00:08.0", -1);
    for nic in 0..3 {
        machine.nic(&format!("ib{nic}"), &format!("00 00:1{nic}.0"), -1, CX7_IB, 400);
    }
    let seats = [0, 1, 2, 3, usize::MAX].map(|rank| seat(&machine.gpus[0], 0, 1, Some(rank)));
    assert_eq!(machine.choices(seats.into_iter()), ["ib0/0", "ib1/1", "ib2/2", "ib0/0", "ib0/0"]);
}

#[test]
fn without_sysfs_the_order_of_cuda_or_the_local_rank_spreads() {
    let mut machine = Machine::new();
    for name in ["a", "b", "c", "d"] {
        machine.list(name, None, false, 100);
    }
    let all_visible = (0..4).map(|gpu| seat("0000:00:00.0", gpu, 4, Some(0)));
    assert_eq!(machine.choices(all_visible), ["a/0", "b/1", "c/2", "d/3"]);
    let one_visible = (0..4).map(|rank| seat("0000:00:00.0", 0, 1, Some(rank)));
    assert_eq!(machine.choices(one_visible), ["a/0", "b/1", "c/2", "d/3"]);
}

#[test]
fn the_ports_that_the_user_names_are_taken_and_keep_their_rails() {
    let mut machine = dgx_h100(CX7_IB, 400);
    machine.allow_only(&["mlx5_10"]);
    assert_eq!(machine.by_gpu(), ["mlx5_10/6"; 8]);

    let mut machine = dgx_h100(CX7_IB, 400);
    machine.allow_only(&["mlx5_1", "mlx5_7"]);
    assert_eq!(machine.by_gpu(), [["mlx5_1/8"; 4], ["mlx5_7/10"; 4]].concat());
}

#[test]
fn a_rail_that_the_user_names_is_given_to_no_other_port() {
    let mut machine = flat_vm(2);
    machine.port("ib1").cabling.rail = Some(0);
    assert_eq!(machine.by_local_rank(2), ["ib0/1", "ib1/0"]);
}

#[test]
fn a_container_with_one_virtual_function_has_the_rail_of_its_card() {
    let mut machine = pcie_server();
    let folder = machine.function("b0 b0:01.0 b1:00.5", 1, VIRTUAL_FUNCTION);
    symlink("../0000:b1:00.0", folder.join("physfn")).unwrap();
    machine.ports.clear();
    machine.list("given", Some(&folder), false, 200);
    assert_eq!(machine.by_gpu(), ["given/1"; 8]);
}

#[test]
fn only_the_compute_ports_tell_that_rails_do_not_meet() {
    let mut machine = dgx_h100(CX7_IB, 400);
    machine.ports.iter_mut().for_each(|port| port.cabling.closed_subnet = Some(0));
    machine.port("mlx5_1").cabling.closed_subnet = Some(9);
    assert!(machine.host().rails_may_meet());
    machine.port("mlx5_3").cabling.closed_subnet = Some(1);
    assert!(!machine.host().rails_may_meet());

    let mut machine = flat_vm(2);
    machine.port("ib0").cabling.plane = Some(0);
    machine.port("ib1").cabling.plane = Some(1);
    assert!(!machine.host().rails_may_meet());
}

#[test]
fn slow_and_unreachable_interfaces_are_not_taken() {
    let mut machine = pcie_server();
    let interfaces = [
        ("eno1", Some("17:00.0"), 25),
        ("ens1", Some("31:00.0"), 200),
        ("ens2", Some("b1:00.0"), 200),
        ("docker0", None, 800),
        ("tun0", None, 800),
    ]
    .map(|(name, function, gbps)| {
        let sysfs = machine.sysfs.path();
        let folder = machine.interface(name, gbps);
        if let Some(function) = function {
            let device = sysfs.join(format!("bus/pci/devices/0000:{function}"));
            symlink(device, folder.join("device")).unwrap();
        }
        Interface::read(sysfs, name)
    });
    machine.ports = host_ports(&interfaces);
    assert_eq!(machine.by_gpu(), [["ens1/0"; 4], ["ens2/1"; 4]].concat());
    machine.ports = host_ports(&interfaces[3..]);
    assert!(machine.by_local_rank(2).iter().all(|choice| choice.starts_with("tun0/")));
}

#[test]
fn interfaces_share_traffic_only_if_they_are_alike_and_no_other_gpu_s_rail() {
    let mut machine = Machine::new();
    machine.gpu("15 15:01.0 16:00.0 17:00.0 18:00.0", 0);
    machine.gpu("97 97:01.0 98:00.0 99:00.0 9a:00.0", 1);
    let interfaces = [
        ("ens0", Some(("15 15:01.0 16:00.0 17:01.0 19:00.0", 0)), 100, 1),
        ("ens1", Some(("15 15:01.0 16:00.0 17:01.0 19:00.1", 0)), 100, 1),
        ("ens2", Some(("97 97:01.0 98:00.0 99:01.0 9b:00.0", 1)), 100, 1),
        ("ens3", Some(("15 15:01.0 16:00.0 17:01.0 19:00.2", 0)), 25, 1),
        ("ib0", Some(("15 15:01.0 16:00.0 17:01.0 19:00.3", 0)), 100, 32),
        ("tap0", None, 100, 1),
    ];
    let found = (0..).zip(interfaces).map(|(host, (name, place, gbps, kind))| {
        let folder = machine.interface(name, gbps);
        std::fs::write(folder.join("type"), format!("{kind}\n")).unwrap();
        if let Some((path, node)) = place {
            symlink(machine.function(path, node, CX6_ETHERNET), folder.join("device")).unwrap();
        }
        (name.to_owned(), format!("192.0.2.{host}/24").parse().unwrap())
    });
    let all = super::paths::describe(machine.sysfs.path(), found.collect());
    let partners: Vec<_> = all.iter().map(|it| format!("{:?}", it.partners)).collect();
    assert_eq!(partners, ["[192.0.2.1]", "[192.0.2.0]", "[]", "[]", "[]", "[]"]);
}

#[test]
fn distance_follows_the_pci_tree() {
    let machine = Machine::new();
    let read = |path, node| PciDevice::read(&machine.function(path, node, H100)).unwrap();
    let gpu = read("15 15:01.0 16:00.0 17:00.0 18:00.0", 0);
    for (path, node, expected) in [
        ("15 15:01.0 16:00.0 17:01.0 19:00.1", 0, Distance::Switch),
        ("15 15:01.0 16:00.0 17:02.0 1a:00.0 1b:00.0 1c:00.0", 0, Distance::Switches),
        ("15 15:02.0 1d:00.0", 0, Distance::HostBridge),
        ("26 26:01.0 27:00.0", 0, Distance::Node),
        ("97 97:01.0 98:00.0", 1, Distance::System),
    ] {
        assert_eq!(gpu.distance(&read(path, node)), expected, "{path}");
    }
}
