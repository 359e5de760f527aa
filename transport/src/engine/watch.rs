//! Showing an engine, its groups and their queues to the stall report and to `genever top`.

use std::sync::Arc;

use genever_telemetry::{
    Counter, Launches, SlowPaths, Watch, watch_engine, watch_group, watch_queues,
};
use parking_lot::Mutex;

use super::keeper::Lookout;
use super::view::View;
use super::{Core, Routing};
use crate::error::{Fault, Result};
use crate::group::Member;
use crate::queue::{QueueStates, Rings};

#[derive(Debug)]
pub(super) struct Watches {
    sets: Mutex<Vec<(Arc<QueueStates>, Watch)>>,
    groups: Mutex<Vec<(Member, Watch)>>,
    _kernel: Option<Watch>,
}

impl Watches {
    pub fn new(core: &Core) -> Result<Self> {
        let mut kernel = None;
        if let Some((keeper, context)) = core.keeper.as_ref().zip(core.space.context()) {
            let watched = Kernel { lookout: keeper.lookout(), fault: core.fault.clone() };
            kernel = Some(watch_engine(gpu_name(context.gpu().uuid()?), watched));
        }
        Ok(Self { sets: Mutex::default(), groups: Mutex::default(), _kernel: kernel })
    }

    pub fn add_group(&self, Routing { member, peers, .. }: &Routing) {
        let links = peers.iter().map(|peer| peer.link).collect();
        let watch = watch_group(member.group, member.rank, links);
        self.groups.lock().push((*member, watch));
    }

    pub fn remove_group(&self, member: Member) {
        let _watch = self.groups.lock().extract_if(.., |(it, _)| *it == member).next();
    }

    /// Returns where the dispatcher counts the bytes of each main queue.
    pub fn add_queues(&self, core: &Core, member: Member, rings: &Rings) -> Arc<[Counter]> {
        let bytes: Arc<[_]> = (0..rings.shape.main_queues()).map(|_| Counter::default()).collect();
        let view = View::new(core, rings, bytes.clone());
        let watch = watch_queues(member.group, Arc::new(view));
        self.sets.lock().push((rings.states.clone(), watch));
        bytes
    }

    /// Reports what the set leaves incomplete.
    pub fn remove_queues(&self, states: &Arc<QueueStates>) {
        let _watch = self.sets.lock().extract_if(.., |(it, _)| Arc::ptr_eq(it, states)).next();
    }
}

/// As `nvidia-smi -L` prints it.
fn gpu_name(uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

struct Kernel {
    lookout: Lookout,
    fault: Arc<Fault>,
}

impl genever_telemetry::Engine for Kernel {
    fn launches(&self) -> Launches {
        let [primary, private, _] = self.lookout.runs();
        // An engine that has failed launches nothing, and has said why.
        let awaited = self.lookout.is_awaited() && self.fault.check().is_ok();
        Launches { primary, private, awaited }
    }

    fn obstacle(&self) -> String {
        format!(
            "It needs half an SM, and kernels that wait for it have probably taken every SM. {}. \
             Launch those kernels with fewer blocks, or reserve SMs with GENEVER_SMS and launch them on the \
             remaining ones",
            self.lookout.obstacle()
        )
    }

    fn slow_paths(&self) -> SlowPaths {
        self.lookout.slow_paths()
    }
}
