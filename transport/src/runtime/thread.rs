//! Background threads, and what their errors and panics become.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;

use super::is_forked;
use crate::error::{During, Error, Fault, Result};

/// The text of a caught panic.
pub fn panic_message(payload: &(dyn Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    owned.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// Runs `work`, and turns its panic into an error that names `thread`.
pub(super) fn contain_panic<T>(thread: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        Err(Error::Internal(format!("thread {thread} panicked: {}", panic_message(&*payload))))
    })
}

/// A thread that is joined when dropped. Its owner tells it to stop first.
#[derive(Debug)]
pub(crate) struct Thread(Option<JoinHandle<()>>);

impl Thread {
    /// Starts `work`. Its error or its panic is raised as `fault`.
    pub fn spawn(
        name: &'static str,
        fault: Arc<Fault>,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let guarded = move || contain_panic(name, work).unwrap_or_else(|error| fault.raise(error));
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(guarded);
        Ok(Self(Some(thread.during(format_args!("starting thread {name}"))?)))
    }

    pub fn unpark(&self) {
        if let Some(handle) = &self.0 {
            handle.thread().unpark();
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        if is_forked() {
            return std::mem::forget(self.0.take());
        }
        self.unpark();
        if let Some(handle) = self.0.take() {
            // The thread catches its own panics.
            let _ = handle.join();
        }
    }
}
