//! Showing an engine and its queues to the stall report and to `genever top`.

use std::sync::Arc;

use genever_kernels::format_uuid;
use genever_telemetry::{Counter, Launches, SlowPaths, Watch, watch_engine, watch_queues};
use parking_lot::Mutex;

use super::Core;
use super::launcher::LaunchStatus;
use super::view::QueueView;
use crate::engine::queue_set::{QueueStates, Rings};
use crate::error::{Fault, Result};
use crate::ranks::Member;

#[derive(Debug)]
pub(super) struct Watches {
    sets: Mutex<Vec<(Arc<QueueStates>, Watch)>>,
    _kernel: Option<Watch>,
}

impl Watches {
    pub fn new(core: &Core) -> Result<Self> {
        let mut kernel = None;
        if let Some((launcher, context)) = core.launcher.as_ref().zip(core.space().context()) {
            let watched = Kernel { status: launcher.status(), fault: core.fault.clone() };
            kernel = Some(watch_engine(format_uuid(context.gpu().uuid()?), watched));
        }
        Ok(Self { sets: Mutex::default(), _kernel: kernel })
    }

    /// Returns where the dispatcher counts the bytes of each main queue.
    pub fn add_queues(&self, core: &Core, member: Member, rings: &Rings) -> Arc<[Counter]> {
        let bytes: Arc<[_]> = (0..rings.shape.main_queues()).map(|_| Counter::default()).collect();
        let view = QueueView::new(core, rings, bytes.clone());
        let watch = watch_queues(member.group, Arc::new(view));
        self.sets.lock().push((rings.states.clone(), watch));
        bytes
    }

    /// Reports what the set leaves incomplete.
    pub fn remove_queues(&self, states: &Arc<QueueStates>) {
        let _watch = self.sets.lock().extract_if(.., |(it, _)| Arc::ptr_eq(it, states)).next();
    }
}

struct Kernel {
    status: LaunchStatus,
    fault: Arc<Fault>,
}

impl genever_telemetry::Engine for Kernel {
    fn launches(&self) -> Launches {
        let [primary, private, _] = self.status.runs();
        // An engine that has failed launches nothing, and has said why.
        let awaited = self.status.is_awaited() && self.fault.check().is_ok();
        Launches { primary, private, awaited }
    }

    fn obstacle(&self) -> String {
        format!(
            "It needs half an SM, and kernels that wait for it have probably taken every SM. {}. \
             Launch those kernels with fewer blocks, or reserve SMs with GENEVER_SMS and launch them on the \
             remaining ones",
            self.status.obstacle()
        )
    }

    fn slow_paths(&self) -> SlowPaths {
        self.status.slow_paths()
    }
}
