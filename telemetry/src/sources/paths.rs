//! The paths between this host's interfaces and those of its peers.

use super::Source;
use crate::hub::{Hub, Watch};
use crate::status::Path;
use crate::tally::Tally;

struct Paths<F>(F);

/// Shows the paths that `read` returns, until the result is dropped. `read` must not block.
pub fn watch_paths(read: impl Fn() -> Vec<Path> + Send + 'static) -> Watch {
    Hub::shared().watch(Paths(read))
}

impl<F: Fn() -> Vec<Path> + Send> Source for Paths<F> {
    fn count(&self, tally: &mut Tally) {
        self.0().into_iter().for_each(|path| tally.add_path(path));
    }

    fn close(&self, _: &mut Tally) {}
}
