//! Which ranks of a group share a host. Every rank comes to the same answer.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

/// What a rank says of its host. Ranks that say the same share one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum HostName {
    /// `NCCL_HOSTID`.
    Given(String),
    /// The lowest rank whose local socket it can reach.
    Found(usize),
}

/// Returns each rank's host, numbered in the order of the hosts' lowest ranks.
///
/// A network link is forced on a single host in order to use that link, so each rank then counts as a host.
pub(super) fn number_hosts<'a>(
    names: impl Iterator<Item = &'a HostName>,
    is_network_forced: bool,
) -> Vec<usize> {
    let mut numbers = HashMap::new();
    let number = |name| {
        let next = numbers.len();
        *numbers.entry(name).or_insert(next)
    };
    let hosts: Vec<_> = names.map(number).collect();
    if is_network_forced && numbers.len() == 1 { (0..hosts.len()).collect() } else { hosts }
}
