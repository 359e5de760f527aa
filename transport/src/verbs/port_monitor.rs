//! Failing a group when its RDMA port does.

use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_rdma::Nic;

use crate::bootstrap::{AbortHandle, Setup};
use crate::error::Result;
use crate::runtime::{RDMA, Task, TaskHandle, next_tick};

/// How often the RDMA thread looks at ports and queue pairs.
pub(crate) const MONITOR_PERIOD: Duration = Duration::from_millis(150);

/// Watches a group's port until it is dropped.
pub(crate) struct PortMonitor(#[expect(dead_code, reason = "only held")] TaskHandle);

struct WatchPort {
    nic: Arc<Nic>,
    rank: usize,
    abort: AbortHandle,
}

impl PortMonitor {
    pub fn start(nic: &Arc<Nic>, setup: &Setup) -> Result<Self> {
        let abort = setup.abort_handle().clone();
        let task = TaskHandle::new(RDMA, abort.fault().clone(), setup.span.clone())?;
        task.start(WatchPort { nic: nic.clone(), rank: setup.rank, abort });
        Ok(Self(task))
    }
}

impl Task for WatchPort {
    fn run(&mut self, now: Instant) -> Result<Option<Instant>> {
        if let Some(error) = self.nic.fault() {
            self.abort.raise(format!("rank {} has lost its RDMA port: {error}", self.rank));
        }
        Ok(Some(next_tick(now, MONITOR_PERIOD)))
    }
}
