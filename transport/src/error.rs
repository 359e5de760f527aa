//! The public error type, whose variants map to NCCL's result codes. Code that must tell causes apart uses
//! the typed errors of its own layer, and converts them when it reports them.

use std::sync::{Once, OnceLock};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// Why something failed. The text names the operation, the object and the values.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    /// A setting, an argument or a work request is wrong.
    #[error("{0}")]
    Usage(String),
    /// The operating system refused.
    #[error("{0}")]
    System(String),
    /// The CUDA driver refused.
    #[error("{0}")]
    Cuda(String),
    /// A peer failed, left or never came.
    #[error("{0}")]
    Remote(String),
    /// A fault in Genever.
    #[error("internal error: {0}")]
    Internal(String),
}

impl Error {
    /// Returns the same error, with `what` ahead of its text.
    pub(crate) fn within(mut self, what: impl std::fmt::Display) -> Self {
        let (Self::Usage(text)
        | Self::System(text)
        | Self::Cuda(text)
        | Self::Remote(text)
        | Self::Internal(text)) = &mut self;
        *text = format!("{what}: {text}");
        self
    }
}

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<genever_kernels::Error> for Error {
    fn from(error: genever_kernels::Error) -> Self {
        Self::Cuda(error.to_string())
    }
}

/// Turns a failed system call into an [`Error::System`] that says what it was for.
pub(crate) trait During<T> {
    fn during(self, what: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> During<T> for Result<T, E> {
    fn during(self, what: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let is_full = Errno::from_io_error(&error) == Some(Errno::MFILE);
            let advice = if is_full { "; raise ulimit -n" } else { "" };
            Error::System(format!("{what} failed: {error}{advice}"))
        })
    }
}

fn log(error: &Error) {
    genever_telemetry::trace::mark("fault", error);
    tracing::warn!("{error}");
}

/// Holds the first error of something that works in the background.
#[derive(Debug, Default)]
pub(crate) struct Fault(OnceLock<(Error, Option<Once>)>);

impl Fault {
    /// Logs `error` and keeps it, unless there already is one. The line is in the log before any
    /// thread can see the fault.
    pub fn raise(&self, error: Error) {
        self.0.get_or_init(|| {
            log(&error);
            (error, None)
        });
    }

    /// Logs an error that is to be [noted](Self::note) later, unless there already is one.
    pub fn announce(&self, error: &Error) {
        if self.0.get().is_none() {
            log(error);
        }
    }

    /// Keeps `error` without logging it, for a fault that matters only if someone asks.
    pub fn note(&self, error: Error) {
        self.0.get_or_init(|| (error, None));
    }

    /// Keeps `error`, and logs it when someone first asks.
    pub fn postpone(&self, error: Error) {
        self.0.get_or_init(|| (error, Some(Once::new())));
    }

    pub fn check(&self) -> Result<()> {
        let Some((error, postponed)) = self.0.get() else { return Ok(()) };
        if let Some(once) = postponed {
            once.call_once(|| tracing::warn!("{error}"));
        }
        Err(error.clone())
    }
}
