//! Packet ports.

use super::Source;
use crate::hub::{Hub, Watch};
use crate::status::PortQueue;
use crate::tally::Tally;

struct Port<F>(F);

/// Shows the queues that `read` returns, until the result is dropped. `read` must not block.
pub fn watch_port(read: impl Fn() -> Vec<PortQueue> + Send + 'static) -> Watch {
    Hub::shared().watch(Port(read))
}

impl<F: Fn() -> Vec<PortQueue> + Send> Source for Port<F> {
    fn count(&self, tally: &mut Tally) {
        tally.ports.extend(self.0());
    }

    fn close(&self, _: &mut Tally) {}
}
