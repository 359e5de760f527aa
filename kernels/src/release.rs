//! Putting off the calls that wait for the application's kernels: freeing memory and unloading modules.
//!
//! Such a kernel may be a receive, whose sender first waits for the caller.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Context;
use crate::driver::{Result, released};

type Release = (Arc<Context>, Box<dyn FnOnce() -> Result<()> + Send>);

/// How many [`Postponement`]s exist, and what they have put off.
static POSTPONED: Mutex<(usize, Vec<Release>)> = Mutex::new((0, Vec::new()));

/// While one exists, what any thread drops stays allocated, until a later [`release_postponed`].
#[derive(Debug)]
pub struct Postponement(());

impl Postponement {
    /// Starts to put releases off.
    pub fn begin() -> Self {
        POSTPONED.lock().0 += 1;
        Self(())
    }
}

impl Drop for Postponement {
    fn drop(&mut self) {
        POSTPONED.lock().0 -= 1;
    }
}

/// Releases what has been put off, unless a [`Postponement`] still exists. It may wait for every running kernel.
pub fn release_postponed() {
    let releases = match &mut *POSTPONED.lock() {
        (0, releases) => std::mem::take(releases),
        _ => return,
    };
    releases.into_iter().for_each(|(context, free)| released(context.enter(free)));
}

/// Calls `free` with `context` current: now, unless releases are being put off.
pub(crate) fn release(context: &Arc<Context>, free: impl FnOnce() -> Result<()> + Send + 'static) {
    let mut postponed = POSTPONED.lock();
    if postponed.0 > 0 {
        return postponed.1.push((context.clone(), Box::new(free)));
    }
    drop(postponed);
    released(context.enter(free));
}
