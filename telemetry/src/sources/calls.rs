//! Calls of collectives.

use std::sync::Arc;

use super::Source;
use crate::Counter;
use crate::hub::{Hub, Watch};
use crate::tally::Tally;

/// Who runs a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Genever.
    Served,
    /// NCCL.
    PassedOn,
}

/// One communicator's calls with one outcome.
#[derive(Debug)]
pub struct Calls {
    kinds: Arc<[Kind]>,
    _watch: Watch,
}

#[derive(Debug)]
struct Kind {
    name: &'static str,
    calls: Counter,
    bytes: Counter,
}

impl Calls {
    /// Starts to count calls of the collectives with these names.
    pub fn new(outcome: Outcome, names: &[&'static str]) -> Self {
        let kind = |&name| Kind { name, calls: Counter::default(), bytes: Counter::default() };
        let kinds: Arc<[_]> = names.iter().map(kind).collect();
        Self { _watch: Hub::shared().watch((outcome, kinds.clone())), kinds }
    }

    /// Counts a call of the collective whose name has this index. One thread at a time may do so.
    #[inline]
    pub fn count(&self, index: usize, bytes: u64) {
        let kind = &self.kinds[index];
        kind.calls.add(1);
        kind.bytes.add(bytes);
    }
}

impl Source for (Outcome, Arc<[Kind]>) {
    fn count(&self, tally: &mut Tally) {
        for kind in self.1.iter().filter(|kind| kind.calls.get() > 0) {
            let sums = tally.collectives.entry(kind.name).or_default();
            kind.name.clone_into(&mut sums.name);
            let (calls, bytes) = match self.0 {
                Outcome::Served => (&mut sums.served, &mut sums.served_bytes),
                Outcome::PassedOn => (&mut sums.passed_on, &mut sums.passed_on_bytes),
            };
            *calls += kind.calls.get();
            *bytes = bytes.wrapping_add(kind.bytes.get());
        }
    }
}
