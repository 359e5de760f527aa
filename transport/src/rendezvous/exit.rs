//! Last words, for a process that calls `exit` with groups still open.
//!
//! Nothing is closed, since the exit handlers that run after ours may still use a group.

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::is_forked;

type Words = dyn Fn(i32) + Send + Sync;

static ALL: Mutex<Vec<Weak<Words>>> = Mutex::new(Vec::new());

unsafe extern "C" {
    /// As `atexit`, with the status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Something to do with the exit status, unless this has been dropped by then. Later ones go first.
pub(crate) struct LastWords(#[expect(dead_code, reason = "only held")] Arc<Words>);

impl LastWords {
    pub fn new(words: impl Fn(i32) + Send + Sync + 'static) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler ignores its argument, and the library is never unmapped.
        HANDLER.call_once(|| _ = unsafe { on_exit(speak, std::ptr::null_mut()) });
        let (words, mut all): (Arc<Words>, _) = (Arc::new(words), ALL.lock());
        all.retain(|words| words.strong_count() > 0);
        all.push(Arc::downgrade(&words));
        Self(words)
    }
}

extern "C" fn speak(status: c_int, _: *mut c_void) {
    if is_forked() {
        return;
    }
    // A signal handler may exit while its thread holds the lock.
    let all = ALL.try_lock_for(Duration::from_secs(1)).map(|mut all| std::mem::take(&mut *all));
    for words in all.iter().flatten().rev().filter_map(Weak::upgrade) {
        let _ = catch_unwind(AssertUnwindSafe(|| words(status & 0xff)));
    }
}
