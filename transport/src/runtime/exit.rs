//! Exit hooks, for a process that calls `exit` with groups still open.
//!
//! Nothing is closed, since the exit handlers that run after ours may still use a group.

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::is_forked;

type Hook = dyn Fn(i32) + Send + Sync;

static ALL: Mutex<Vec<Weak<Hook>>> = Mutex::new(Vec::new());

unsafe extern "C" {
    /// As `atexit`, with the status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// A function that is called with the exit status, unless this has been dropped by then. Hooks run in the
/// reverse order of their creation.
pub(crate) struct ExitHook(#[expect(dead_code, reason = "only held")] Arc<Hook>);

impl ExitHook {
    pub fn new(hook: impl Fn(i32) + Send + Sync + 'static) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler ignores its argument, and the library is never unmapped.
        HANDLER.call_once(|| _ = unsafe { on_exit(run_hooks, std::ptr::null_mut()) });
        let hook: Arc<Hook> = Arc::new(hook);
        let mut all = ALL.lock();
        all.retain(|hook| hook.strong_count() > 0);
        all.push(Arc::downgrade(&hook));
        Self(hook)
    }
}

extern "C" fn run_hooks(status: c_int, _: *mut c_void) {
    if is_forked() {
        return;
    }
    // A signal handler may exit while its thread holds the lock.
    let all = ALL.try_lock_for(Duration::from_secs(1)).map(|mut all| std::mem::take(&mut *all));
    for hook in all.iter().flatten().rev().filter_map(Weak::upgrade) {
        let _ = catch_unwind(AssertUnwindSafe(|| hook(status & 0xff)));
    }
}
