//! Errors, sorted by who can mend them.

use std::sync::OnceLock;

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
        self.map_err(|error| Error::System(format!("{what} failed: {}", error.into())))
    }
}

/// Holds the first error of something that works in the background.
#[derive(Debug, Default)]
pub(crate) struct Fault(OnceLock<Error>);

impl Fault {
    /// Logs `error` and keeps it, unless there already is one. Whoever then sees the fault can rely
    /// on its being in the log.
    pub fn raise(&self, error: Error) {
        self.0.get_or_init(|| {
            log::warn!("{error}");
            error
        });
    }

    /// Keeps `error` without logging it, for a fault that matters only if someone asks.
    pub fn note(&self, error: Error) {
        self.0.get_or_init(|| error);
    }

    pub fn check(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |error| Err(error.clone()))
    }
}
