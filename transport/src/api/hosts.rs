//! Which ranks of a group share a host. Every rank comes to the same answer.

use std::collections::HashMap;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// What a rank says of its host. Ranks that say the same share one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum HostName {
    /// `NCCL_HOSTID`.
    Given(String),
    /// The lowest rank whose local socket it can reach.
    Found(usize),
}

/// The hosts on which this process has been in a group of several hosts: their ids, or `None` without one.
static IN_LARGER_JOB: Mutex<Vec<Option<String>>> = Mutex::new(Vec::new());

impl HostName {
    fn id(&self) -> Option<String> {
        if let Self::Given(id) = self { Some(id.clone()) } else { None }
    }

    /// Returns true if an earlier group of this process had this host and others.
    pub fn is_in_larger_job(&self) -> bool {
        IN_LARGER_JOB.lock().contains(&self.id())
    }

    /// Notes that a group has this host, which is the caller's, and others.
    pub fn note_larger_job(&self) {
        if !self.is_in_larger_job() {
            IN_LARGER_JOB.lock().push(self.id());
        }
    }
}

/// Returns each rank's host, numbered in the order of the hosts' lowest ranks.
pub(super) fn number_hosts<'a>(names: impl Iterator<Item = &'a HostName>) -> Vec<usize> {
    let mut numbers = HashMap::new();
    let number = |name| {
        let next = numbers.len();
        *numbers.entry(name).or_insert(next)
    };
    names.map(number).collect()
}
