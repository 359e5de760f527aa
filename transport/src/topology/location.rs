//! Where the ranks of a group are.

/// Where one rank of a group is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// Its host. Hosts are numbered from 0, in the order of their lowest ranks.
    pub host: usize,
    /// The rail of its NIC. Ranks of different hosts with the same rail reach each other best. It is 0 without
    /// an RDMA port.
    pub rail: usize,
}

impl Location {
    /// The location on `rail` of `host`.
    pub fn new(host: usize, rail: usize) -> Self {
        Self { host, rail }
    }
}
