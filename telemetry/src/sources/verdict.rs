//! What the drop-in serves on a communicator, and why.

use super::Source;
use crate::hub::{Hub, Watch};
use crate::tally::Tally;

struct Verdict(String);

/// Shows `sentence` in the process's status, until the result is dropped.
pub fn show_verdict(sentence: String) -> Watch {
    Hub::shared().watch(Verdict(sentence))
}

impl Source for Verdict {
    fn count(&self, tally: &mut Tally) {
        tally.verdicts.insert(self.0.clone());
    }

    fn close(&self, _: &mut Tally) {}
}
