//! What Genever does with each of NCCL's variables for sockets, InfiniBand and GIN.
//!
//! It has those of NCCL 2.30.7's user guide, and those that only the sources of 2.30.7 or the library of 2.32.7
//! name. `docs/nccl-variables.md` is made from it.

use super::Carrier::{self, NetOnRdma, NetOnTcp, QueuesOnMlx5, QueuesOnTcp, QueuesOnVerbs};
use super::syntax::ANY_NUMBER;
use super::syntax::Beyond::{LowBits, Nearest, Unset, Zero};
use super::syntax::Syntax::{self, Family, Interfaces, Network, Number, Ports, Text};
use super::{Entry, Treatment};

const ALL: &[Carrier] = &[NetOnTcp, NetOnRdma, QueuesOnTcp, QueuesOnVerbs, QueuesOnMlx5];
const NET_ON_TCP: &[Carrier] = &[NetOnTcp];
const NET_ON_RDMA: &[Carrier] = &[NetOnRdma];
const RDMA: &[Carrier] = &[NetOnRdma, QueuesOnVerbs, QueuesOnMlx5];
const RDMA_QUEUES: &[Carrier] = &[QueuesOnVerbs, QueuesOnMlx5];
const MLX5: &[Carrier] = &[QueuesOnMlx5];

const fn read(
    name: &'static str,
    on: &'static [Carrier],
    syntax: Syntax,
    note: &'static str,
) -> Entry {
    Entry { name, treatment: Treatment::Read(on, syntax), note }
}

const fn by_nccl(name: &'static str, note: &'static str) -> Entry {
    Entry { name, treatment: Treatment::ByNccl, note }
}

const fn meaningless(name: &'static str, note: &'static str) -> Entry {
    Entry { name, treatment: Treatment::Meaningless, note }
}

const fn ignored(
    name: &'static str,
    on: &'static [Carrier],
    unless: &'static [i64],
    note: &'static str,
) -> Entry {
    Entry { name, treatment: Treatment::Ignored(on, unless), note }
}

pub(super) const SECTIONS: &[(&str, &[Entry])] = &[
    ("Sockets", SOCKETS),
    ("InfiniBand and RoCE", INFINIBAND),
    ("Any network", NETWORKS),
    ("GIN and RMA", GIN),
];

const STREAMS: &str =
    "`GENEVER_TCP_STREAMS` sets the number of connections, each of which has a thread";
const PATIENCE: &str =
    "`GENEVER_TIMEOUT` limits the wait for a peer. NCCL's own bootstrap still uses it";
const BUFFERS: &str = "Linux sizes the buffers, within `net.ipv4.tcp_rmem` and `tcp_wmem`";
const OWN_PIECES: &str = "Genever frames and cuts messages in its own way";

#[rustfmt::skip]
const SOCKETS: &[Entry] = &[
    read("NCCL_SOCKET_IFNAME", ALL, Interfaces, "A value of one character counts as unset"),
    read("NCCL_SOCKET_FAMILY", ALL, Family, "`AF_INET` or `AF_INET6`"),
    read("NCCL_COMM_ID", ALL, Text, "An interface in its subnet is preferred"),
    ignored("NCCL_SOCKET_NTHREADS", NET_ON_TCP, &[-2], STREAMS),
    ignored("NCCL_NSOCKS_PERTHREAD", NET_ON_TCP, &[-2], STREAMS),
    ignored("NCCL_SOCKET_RETRY_CNT", NET_ON_TCP, &[34], PATIENCE),
    ignored("NCCL_SOCKET_RETRY_SLEEP_MSEC", NET_ON_TCP, &[100], PATIENCE),
    ignored("NCCL_SOCKET_RCVBUF", NET_ON_TCP, &[-1], BUFFERS),
    ignored("NCCL_SOCKET_SNDBUF", NET_ON_TCP, &[-1], BUFFERS),
    meaningless("NCCL_SOCKET_MAGIC", "Each of Genever's listeners has a random secret"),
    meaningless("NCCL_SOCKET_POLL_TIMEOUT_MSEC", "It is for NCCL's own bootstrap"),
    meaningless("NCCL_SOCKET_INLINE", OWN_PIECES),
    meaningless("NCCL_SOCKET_MIN_TASKSIZE", OWN_PIECES),
];

const PLAIN_WRITE: &str =
    "The bulk of a message is always a plain write, which adaptive routing may reorder";
const OWN_PROTOCOL: &str = "It tunes the protocol of NCCL's own transport";
const USE_NCCLS: &str = "`NCCL_NET=IB` selects NCCL's own transport, which has this";

#[rustfmt::skip]
const INFINIBAND: &[Entry] = &[
    read("NCCL_IB_DISABLE", RDMA, ANY_NUMBER, "Any number but 0 keeps Genever off all RDMA ports"),
    read("NCCL_IB_HCA", RDMA, Ports, "With ports, rails and planes"),
    read("NCCL_CROSS_NIC", RDMA, ANY_NUMBER, "0 says that the rails do not meet"),
    read("NCCL_IB_TIMEOUT", RDMA, Number(0, i64::MAX, Zero), "0, and 32 or more, mean for ever"),
    read("NCCL_IB_RETRY_CNT", RDMA, Number(0, 7, Unset), "Up to 7, which is the default"),
    read("NCCL_IB_GID_INDEX", RDMA, Number(-1, 255, Unset), "On RoCE"),
    read("NCCL_IB_ADDR_FAMILY", RDMA, Family, "`AF_INET` or `AF_INET6`"),
    read("NCCL_IB_ADDR_RANGE", RDMA, Network, "A range of the other family counts as unset"),
    read("NCCL_IB_PKEY", RDMA, Number(0, 65_535, LowBits), "The index of the partition key"),
    read("NCCL_IB_SL", RDMA, Number(-1, 15, LowBits), "The service level"),
    read("NCCL_IB_TC", RDMA, Number(-1, 255, LowBits), "The traffic class"),
    read("NCCL_IB_QPS_PER_CONNECTION", NET_ON_RDMA, Number(1, 128, Nearest), "For the net table"),
    read("NCCL_IB_PCI_RELAXED_ORDERING", RDMA, Number(0, 2, Zero), "1 counts as 2: it is used where it exists"),
    read("NCCL_IB_DATA_DIRECT", RDMA, Number(0, i64::MAX, Zero), "Unless it is 0, Genever steps aside on a card that has Data Direct"),
    read("NCCL_IB_ECE_ENABLE", RDMA, ANY_NUMBER, "0 negotiates no ECE options"),
    read("NCCL_IB_MERGE_NICS", NET_ON_RDMA, ANY_NUMBER, "0 keeps ports apart. Where merging would cost GIN, up to NCCL 2.30.4, they are merged only on request"),
    read("NCCL_IB_MERGE_VFS", RDMA, ANY_NUMBER, "0 gives each virtual function its own PCI path"),
    read("NCCL_IB_SORT_MERGE_NICS", NET_ON_RDMA, ANY_NUMBER, "0 does not sort a merged NIC's ports by plane"),
    read("NCCL_IB_DEVICE_PCI_ORDER", RDMA, ANY_NUMBER, "0 keeps the ports in the order of libibverbs"),
    read("NCCL_IB_SUBNET_AWARE_ROUTING", RDMA, ANY_NUMBER, "On RoCE, a connection takes a port in its peer's subnet"),
    read("NCCL_IB_SUBNET_PREFIX_LEN", RDMA, Number(1, 32, Unset), "The length of those subnets' prefix"),
    read("NCCL_IB_MQP_RETRY_CNT", RDMA, Number(0, u32::MAX as i64, Nearest), "How often the resolving of a peer's address is tried again"),
    read("NCCL_IB_MQP_RETRY_SLEEP_MSEC", RDMA, Number(0, u32::MAX as i64, Nearest), "Retry n follows a pause of n times this"),
    read("NCCL_IB_MQP_RETRY_ALL", RDMA, ANY_NUMBER, "Errors other than a timeout are retried too"),
    ignored("NCCL_IB_RETURN_ASYNC_EVENTS", RDMA, &[1], "Events always bring a warning, and a fatal one fails the connections that it concerns"),
    ignored("NCCL_IB_ROCE_VERSION_NUM", RDMA, &[2], "RoCE v2 is preferred. `NCCL_IB_GID_INDEX` can name a GID of v1"),
    ignored("NCCL_IB_ROUTABLE_FLID_GID_INDEX", RDMA, &[1], "A floating LID is looked for in GID 1"),
    ignored("NCCL_IB_PKEY_VALUE", RDMA, &[-1], "Give the key's index in `NCCL_IB_PKEY`"),
    ignored("NCCL_IB_FIFO_TC", NET_ON_RDMA, &[-1], "Control messages have the traffic class of the data"),
    ignored("NCCL_IB_ADAPTIVE_ROUTING", NET_ON_RDMA, &[-2, 1], PLAIN_WRITE),
    ignored("NCCL_IB_AR_THRESHOLD", NET_ON_RDMA, &[-2, 0, 8192], PLAIN_WRITE),
    ignored("NCCL_IB_SPLIT_DATA_ON_QPS", NET_ON_RDMA, &[0], "Messages above 64 KiB are split, and shorter ones take turns"),
    ignored("NCCL_IB_OOO_RQ", NET_ON_RDMA, &[0], USE_NCCLS),
    read("NCCL_IB_RESILIENCY_PORT_FAILOVER", NET_ON_RDMA, ANY_NUMBER, "Any number but 0 has the net table [take another device's port](failover.md#the-net-table) at once, and not only when the retries have run out"),
    meaningless("NCCL_IB_RESILIENCY_PORT_RECOVERY", "Traffic always returns to a port that works again"),
    ignored("NCCL_IB_EVENT_BASED_LB", NET_ON_RDMA, &[0], USE_NCCLS),
    ignored("NCCL_IB_RAIL_POLICY", NET_ON_RDMA, &[], "`NCCL_IB_HCA` can give each port its rail"),
    ignored("NCCL_IB_WQE_LATENCY_THRESHOLD_NS", NET_ON_RDMA, &[0], USE_NCCLS),
    ignored("NCCL_IB_QUERY_PORT_SPEED", NET_ON_RDMA, &[1], "The speed is always queried if libibverbs can"),
    ignored("NCCL_GDR_FLUSH_DISABLE", NET_ON_RDMA, &[0], "Genever flushes whenever NCCL asks it to"),
    ignored("NCCL_IBVERBS_LIB", RDMA, &[], "Genever opens the `libibverbs.so.1` that the loader finds"),
    meaningless("NCCL_IB_RESILIENCY_PORT_*_*", "They tune failover and recovery"),
    meaningless("NCCL_IB_EVENT_BASED_LB_REMOTE", OWN_PROTOCOL),
    meaningless("NCCL_IB_USE_INLINE", OWN_PROTOCOL),
    meaningless("NCCL_IB_PREPOST_RECEIVE_WORK_REQUESTS", OWN_PROTOCOL),
    meaningless("NCCL_IB_RECEIVER_SIDE_MATCHING_SCHEME", OWN_PROTOCOL),
    meaningless("NCCL_IB_WARN_RAIL_LOCAL", "It is for the log of NCCL's own transport"),
    meaningless("NCCL_IB_WQE_LATENCY_REPORT", "It is for the log of NCCL's own transport"),
    meaningless("NCCL_IB_CUDA_SUPPORT", "NCCL dropped it in 2.4"),
    meaningless("NCCL_IB_GDR_LEVEL", "NCCL renamed it to `NCCL_NET_GDR_LEVEL` in 2.4"),
];

const MERGES: &str = "NCCL chooses the ports, and the net table merges them";
const ABOVE: &str = "NCCL applies it to any net table";

#[rustfmt::skip]
const NETWORKS: &[Entry] = &[
    by_nccl("NCCL_NET", "`Genever` selects the net table. Another name keeps NCCL's host traffic off it"),
    by_nccl("NCCL_NET_PLUGIN", "Genever steps aside for a site's plugin"),
    read("NCCL_NET_GDR_LEVEL", RDMA, Text, "NCCL applies it to the net table. `LOC` or 0 also keeps the queues' NICs from GPU memory"),
    ignored("NCCL_DMABUF_ENABLE", RDMA_QUEUES, &[1], "NCCL applies it to the net table, but windows always try a dma-buf first"),
    by_nccl("NCCL_NET_MERGE_LEVEL", MERGES),
    by_nccl("NCCL_NET_MERGE_POLICY", MERGES),
    by_nccl("NCCL_NET_FORCE_MERGE", MERGES),
    by_nccl("NCCL_NET_GDR_C2C", ABOVE),
    by_nccl("NCCL_NET_GDR_READ", ABOVE),
    by_nccl("NCCL_NET_SHARED_BUFFERS", ABOVE),
    by_nccl("NCCL_NET_SHARED_COMMS", ABOVE),
    by_nccl("NCCL_NETDEVS_POLICY", ABOVE),
    by_nccl("NCCL_IGNORE_NET_MISMATCH", ABOVE),
    by_nccl("NCCL_OOB_NET_ENABLE", ABOVE),
    by_nccl("NCCL_OOB_NET_IFNAME", ABOVE),
    ignored("NCCL_COLLNET_ENABLE", NET_ON_RDMA, &[0], "Genever has no CollNet table, so SHARP needs the site's plugin"),
];

const READ_DEPTH: &str = "The number of reads and atomics in flight follows from the NICs' limits";
const OWN_BACKEND: &str = "It tunes NCCL's own backend";

#[rustfmt::skip]
const GIN: &[Entry] = &[
    read("NCCL_GIN_IB_TC", RDMA_QUEUES, Number(-1, 255, LowBits), "The traffic class of GIN and RMA"),
    read("NCCL_GDAKI_USE_RELIABLE_DB", MLX5, ANY_NUMBER, "0 keeps the doorbell record on a card that can do without"),
    by_nccl("NCCL_GIN_ENABLE", "0 switches GIN off"),
    by_nccl("NCCL_GIN_TYPE", "3 is Genever's GIN table, and 2 is NCCL's proxy on the RMA table"),
    by_nccl("NCCL_GIN_PLUGIN", "`genever run` adds Genever to it when it steps aside, unless it is `none`"),
    by_nccl("NCCL_GIN_NCONNECTIONS", "Each connection is a group of Genever's"),
    by_nccl("NCCL_GIN_PROXY_*", "They tune NCCL's proxy"),
    by_nccl("NCCL_SYM_GIN_KERNELS_ENABLE", "`genever run --link tcp` sets it to 0"),
    by_nccl("NCCL_RMA_PLUGIN", "Its plugins come before Genever's RMA table"),
    by_nccl("NCCL_RMA_DISABLE", "1 switches RMA off"),
    ignored("NCCL_GIN_GDAKI_NIC_HANDLER", MLX5, &[0], "`GENEVER_DOORBELL` says who rings the doorbell"),
    ignored("NCCL_GIN_GDAKI_QP_DEPTH", RDMA_QUEUES, &[128], "A queue has 128 slots unless the program asks for a depth"),
    ignored("NCCL_GIN_GDAKI_MAX_QP_RD_ATOMIC", MLX5, &[-2], READ_DEPTH),
    ignored("NCCL_GIN_GDAKI_MAX_DEST_RD_ATOMIC", MLX5, &[-2], READ_DEPTH),
    ignored("NCCL_GIN_GDAKI_CQ_TYPE", MLX5, &[0], "Completion queues are always rings"),
    ignored("NCCL_GIN_GDAKI_Q_COUNTER", MLX5, &[0], "Queue pairs get no counter set of their own"),
    ignored("NCCL_GIN_GDAKI_LAG_AWARE_DISABLE", MLX5, &[0], "Queues are always spread over the ports of a bond"),
    ignored("NCCL_GIN_IB_OOO_OPT", RDMA_QUEUES, &[0], OWN_BACKEND),
    meaningless("NCCL_GIN_ERROR_QUERY_SEC", "Genever's own thread watches the queues"),
    meaningless("NCCL_GDAKI_FORCE_MCST", "Kernels are always told to flush after a get"),
    meaningless("NCCL_RMA_IB_WR_BATCHSIZE", OWN_BACKEND),
];
