//! A set that connects on demand, as `genever top` and the stall reports see it.

use std::sync::Arc;

use genever_telemetry::{QueueState, Queues};

use super::Made;

pub(super) struct OnDemandView(pub Arc<Made>);

impl Queues for OnDemandView {
    fn count(&self) -> usize {
        self.0.shape.queues()
    }

    fn state(&self, position: usize) -> QueueState {
        let made = self.0.find(position);
        made.map_or_else(QueueState::default, |(queues, context)| queues.view.state(context))
    }

    fn describe(&self, position: usize, wqe: u64) -> Option<String> {
        let (queues, context) = self.0.find(position)?;
        queues.view.describe(context, wqe)
    }

    fn counts_bytes(&self) -> bool {
        false
    }

    fn is_stale(&self) -> bool {
        self.0.all().any(|queues| queues.view.is_stale())
    }

    fn refresh(&self) {
        self.0.all().for_each(|queues| queues.view.refresh());
    }
}
