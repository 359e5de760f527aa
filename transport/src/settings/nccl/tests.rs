use super::Carrier::*;
use super::*;
use crate::settings::Settings;

fn pairs(assignments: &[(&str, &str)]) -> Vec<(String, String)> {
    assignments.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// The headings of `env.rst` in NCCL 2.30.7 that concern sockets, InfiniBand, networks or GIN.
const USER_GUIDE: &str = "SOCKET_IFNAME SOCKET_FAMILY SOCKET_MAGIC SOCKET_RETRY_CNT \
    SOCKET_RETRY_SLEEP_MSEC SOCKET_POLL_TIMEOUT_MSEC SOCKET_NTHREADS NSOCKS_PERTHREAD CROSS_NIC IB_HCA \
    IB_TIMEOUT IB_RETRY_CNT IB_GID_INDEX IB_ADDR_FAMILY IB_ADDR_RANGE IB_ROCE_VERSION_NUM IB_SL IB_TC \
    IB_FIFO_TC IB_RETURN_ASYNC_EVENTS OOB_NET_ENABLE OOB_NET_IFNAME NET NET_PLUGIN COLLNET_ENABLE \
    NETDEVS_POLICY IB_DISABLE IB_AR_THRESHOLD IB_OOO_RQ IB_QPS_PER_CONNECTION IB_SPLIT_DATA_ON_QPS \
    IB_CUDA_SUPPORT IB_PCI_RELAXED_ORDERING IB_ADAPTIVE_ROUTING IB_ECE_ENABLE NET_GDR_LEVEL IB_GDR_LEVEL \
    NET_GDR_C2C NET_GDR_READ NET_SHARED_BUFFERS NET_SHARED_COMMS IGNORE_NET_MISMATCH DMABUF_ENABLE \
    IB_MERGE_NICS NET_MERGE_POLICY SYM_GIN_KERNELS_ENABLE";

#[test]
fn each_variable_of_the_user_guide_has_one_row() {
    let guide = USER_GUIDE.split(' ').map(|name| format!("NCCL_{name}"));
    for name in guide.chain(entries().map(|entry| entry.name.to_owned())) {
        assert_eq!(entries().filter(|entry| entry.name == name).count(), 1, "{name}");
    }
}

/// The RDMA crate is strict, and refuses a value that it cannot read.
#[test]
fn the_rdma_links_read_exactly_the_variables_that_are_said_to_be_honoured() {
    let asked = std::cell::RefCell::new(Vec::new());
    let record = |name: &str| {
        asked.borrow_mut().push(name.to_owned());
        None
    };
    genever_rdma::Settings::from_lookup(record).unwrap();
    let mut asked = asked.into_inner();
    assert!(asked.len() > 10, "{asked:?}");
    // The transport reads these itself.
    asked.extend(["NCCL_IB_DATA_DIRECT", "NCCL_IB_RESILIENCY_PORT_FAILOVER"].map(str::to_owned));
    for name in &asked {
        assert!(effective_value(name, "1", &[]).is_some(), "the table does not honour {name}");
    }
    for entry in entries().filter(|entry| entry.name.starts_with("NCCL_IB_")) {
        let is_honoured = matches!(entry.treatment, Treatment::Read(..));
        assert_eq!(is_honoured, asked.iter().any(|name| name == entry.name), "{}", entry.name);
    }
}

#[test]
fn no_value_is_an_error() {
    let values = "high|true|-1|-2|0|08|3|16|60|129|256|65536|-99999|99999999999999999999|0x|1.5|\
                  106 # lossless|=|^|,|:|a:b:c:d:e|m:300:70000:-5|m:1;n:1|ipv4|af_inet6|10.0.0.0|\
                  10.0.0.0/33|fd00::/8|10.0.0.0/8|\u{e9}";
    for value in values.split('|') {
        for family in ["", "AF_INET", "af_inet6"] {
            let mut variables: Vec<_> = entries().map(|entry| (entry.name, value)).collect();
            if !family.is_empty() {
                variables.retain(|(name, _)| *name != "NCCL_IB_ADDR_FAMILY");
                variables.push(("NCCL_IB_ADDR_FAMILY", family));
            }
            let settings = Settings::from_variables(pairs(&variables)).unwrap();
            let rdma = genever_rdma::Settings::from_lookup(|name| settings.rdma.get(name).cloned());
            assert!(rdma.is_ok(), "{value:?}: {rdma:?}");
        }
    }
}

/// NCCL reads numbers with `strtoll` and ports with `atoi`, and stores them in the fields of verbs.
#[test]
fn an_unusual_value_counts_as_in_nccl_and_is_named() {
    for (name, value, counted, is_named) in [
        ("NCCL_IB_TC", "106", "106", false),
        ("NCCL_IB_TC", " '0x6a'\r", "106", false),
        ("NCCL_IB_TC", "106 # lossless", "106", true),
        ("NCCL_IB_TC", "high", "0", true),
        ("NCCL_IB_TC", "362", "106", true),
        ("NCCL_IB_TC", "99999999999999999999", "", true),
        ("NCCL_IB_DISABLE", "true", "0", true),
        ("NCCL_IB_TIMEOUT", "60", "60", false),
        ("NCCL_IB_PCI_RELAXED_ORDERING", "3", "0", true),
        ("NCCL_IB_ADDR_FAMILY", "af_inet6", "AF_INET6", false),
        ("NCCL_IB_ADDR_RANGE", "10.0.0.0", "", true),
        ("NCCL_IB_HCA", "^=mlx5_0:1, mlx5_1::0:-1,", "^=mlx5_0:1,mlx5_1::0:-1,", false),
        ("NCCL_IB_HCA", "mlx5_0:1 # compute", "mlx5_0:1", true),
        ("NCCL_SOCKET_FAMILY", "IPv4", "", true),
        ("NCCL_SOCKET_IFNAME", "^", "", true),
    ] {
        assert_eq!(effective_value(name, value, &[]).unwrap(), counted, "{name}={value}");
        let said = warnings(&[NetOnRdma], &pairs(&[(name, value)]));
        assert_eq!(said.len(), usize::from(is_named), "{name}={value}: {said:?}");
    }
}

#[test]
fn a_variable_brings_a_warning_only_where_it_would_have_had_an_effect() {
    let variables = pairs(&[
        ("NCCL_SOCKET_NTHREADS", "4"),
        ("NCCL_IB_FIFO_TC", "192"),
        ("NCCL_IB_TC", "high"),
        ("NCCL_GIN_GDAKI_NIC_HANDLER", "1"),
        ("NCCL_IB_ROCE_VERSION_NUM", "2"),
        ("NCCL_IB_OOO_RQ", ""),
        ("NCCL_IB_USE_INLINE", "1"),
    ]);
    for (carrier, expected) in [
        (NetOnTcp, &["NCCL_SOCKET_NTHREADS"][..]),
        (NetOnRdma, &["NCCL_IB_TC", "NCCL_IB_FIFO_TC"]),
        (QueuesOnTcp, &[]),
        (QueuesOnVerbs, &["NCCL_IB_TC"]),
        (QueuesOnMlx5, &["NCCL_IB_TC", "NCCL_GIN_GDAKI_NIC_HANDLER"]),
    ] {
        let said = warnings(&[carrier], &variables);
        let named: Vec<_> = said.iter().map(|text| text.split('=').next().unwrap()).collect();
        assert_eq!(named, expected, "{carrier:?}");
    }
}
