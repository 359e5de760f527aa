//! Prints what the library makes of each variable, for values that users may have set.

use genever_transport::Settings;

/// A variable, its values, and the setting that it decides.
type Variable = (&'static str, &'static [&'static str], fn(&Settings) -> String);

macro_rules! field {
    ($name:ident) => {
        |settings| format!("{} = {:?}", stringify!($name), settings.$name)
    };
}

const VARIABLES: &[Variable] = &[
    ("GENEVER_LINK", &["", "auto", "local", "tcp", "verbs", "mlx5", " 'TCP' "], field!(link)),
    ("GENEVER_DOORBELL", &["", "auto", "gpu", "blueflame", "cpu"], field!(doorbell)),
    ("GENEVER_MEMORY", &["", "auto", "host"], field!(host_memory)),
    ("GENEVER_ADDS", &["", "auto", "owner"], field!(owner_adds)),
    ("GENEVER_TCP_STREAMS", &["1", "7"], field!(tcp_streams)),
    ("GENEVER_TIMEOUT", &["90", "500ms", "1.5 s", "2min", "2 minutes", "168h"], field!(timeout)),
    ("GENEVER_COLLECTIVES", &["", "auto", "always", "never"], field!(drop_in)),
    ("GENEVER_SCRATCH", &["64K", "4MB", "4 MiB", "4194304", "4G"], field!(scratch_bytes)),
    ("GENEVER_SMS", &["0", "8", "1024"], field!(sms)),
    ("GENEVER_TUNING", &["Tuning.json"], field!(tuning)),
    ("GENEVER_TRACE", &["Trace-%h-%p.json"], field!(trace)),
    ("NCCL_SOCKET_IFNAME", &["eth,ib", "=lo", "^docker"], field!(interfaces)),
    ("NCCL_SOCKET_FAMILY", &["AF_INET", "AF_INET6"], field!(ipv6)),
    ("NCCL_NET_GDR_LEVEL", &["LOC", "0", "PHB", "SYS", "5"], field!(gpu_direct)),
    ("NCCL_GDAKI_USE_RELIABLE_DB", &["0", "1"], field!(rdma)),
    ("NCCL_GIN_IB_TC", &["-1", "255"], rdma),
    ("NCCL_IB_ADDR_FAMILY", &["AF_INET", "AF_INET6"], rdma),
    ("NCCL_IB_ADDR_RANGE", &["192.0.2.0/24", "2001:db8::/32"], rdma),
    ("NCCL_IB_DISABLE", &["0", "1"], rdma),
    ("NCCL_IB_GID_INDEX", &["-1", "3", "255"], rdma),
    ("NCCL_IB_HCA", &["mlx5", "=mlx5_0:1,mlx5_1", "^mlx5_2"], rdma),
    ("NCCL_IB_PCI_RELAXED_ORDERING", &["0", "1", "2"], rdma),
    ("NCCL_IB_PKEY", &["0x10", "65535"], rdma),
    ("NCCL_IB_QPS_PER_CONNECTION", &["2", "128"], rdma),
    ("NCCL_IB_RETRY_CNT", &["0", "13"], rdma),
    ("NCCL_IB_SL", &["-1", "15"], rdma),
    ("NCCL_IB_TC", &["-1", "106"], rdma),
    ("NCCL_IB_TIMEOUT", &["0", "31"], rdma),
];

/// The RDMA settings have private fields, so this only tells whether a value has an effect.
fn rdma(settings: &Settings) -> String {
    let default = genever_rdma::Settings::from_lookup(|_| None).expect("no variable is set");
    match genever_rdma::Settings::from_lookup(|name| settings.rdma.get(name).cloned()) {
        Ok(read) if format!("{read:?}") == format!("{default:?}") => "the defaults".to_owned(),
        Ok(_) => "other RDMA settings".to_owned(),
        Err(error) => panic!("{error}"),
    }
}

fn main() {
    for (name, values, show) in VARIABLES {
        for value in *values {
            let settings = Settings::from_variables([(name.to_string(), value.to_string())]);
            let settings = settings.unwrap_or_else(|error| panic!("{error}"));
            println!("{name}={value:?} gives {}", show(&settings));
        }
    }
}
