//! Sends our log to NCCL's logger, so that `NCCL_DEBUG` and `NCCL_DEBUG_FILE` govern it.

use std::ffi::{CString, c_int, c_ulong};
use std::io::Write;

use genever_gin_abi::nccl::{LOG_INFO, LOG_WARN, Logger, SUBSYSTEM_INIT, SUBSYSTEM_NET};
use genever_telemetry::logging::{self, Line};
use genever_transport::Variables;
use parking_lot::RwLock;

static NCCL_LOGGER: RwLock<Option<Logger>> = RwLock::new(None);

/// Installs our log subscriber, and remembers NCCL's logger if `init` was given one.
pub fn install(logger: Option<Logger>) {
    if logger.is_some() {
        *NCCL_LOGGER.write() = logger;
    }
    logging::install(to_nccl);
}

fn to_nccl(line: &Line) {
    let Some(logger) = *NCCL_LOGGER.read() else { return to_standard_error(line) };
    if line.is_warning && nccl_log_is_off() {
        to_standard_error(line);
    }
    let (level, subsystems) = if line.is_warning {
        (LOG_WARN, c_ulong::MAX)
    } else {
        (LOG_INFO, SUBSYSTEM_INIT | SUBSYSTEM_NET)
    };
    let [file, text] = [line.file, line.text]
        .map(|text| CString::new(text.replace('\0', " ")).unwrap_or_default());
    let format = c"Genever: %s".as_ptr();
    // SAFETY: the format takes exactly one C string. Our text is never the format.
    unsafe { logger(level, subsystems, file.as_ptr(), line.line as c_int, format, text.as_ptr()) };
}

/// Prints a line while NCCL has not given us a logger, as in a program that preloads the library or
/// calls its C API.
fn to_standard_error(line: &Line) {
    let verbose = |level: &str| matches!(&*level.to_ascii_uppercase(), "INFO" | "TRACE");
    if line.is_warning || Variables::read().get("NCCL_DEBUG").is_some_and(verbose) {
        // One write, so that the lines of several ranks do not mix.
        let _ = std::io::stderr().write_all(format!("Genever: {}\n", line.text).as_bytes());
    }
}

/// Returns true if NCCL prints no warnings, which is its default. Ours then also go to standard
/// error, so that a job does not fail or ignore a setting silently.
fn nccl_log_is_off() -> bool {
    let level = std::env::var("NCCL_DEBUG").unwrap_or_default();
    level.is_empty() || level.eq_ignore_ascii_case("VERSION")
}
