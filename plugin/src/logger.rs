//! Sends our log to NCCL's logger, so that `NCCL_DEBUG` and `NCCL_DEBUG_FILE` govern it.

use std::ffi::{CString, c_int, c_ulong};
use std::io::Write;

use genever_gin_abi::nccl::{LOG_INFO, LOG_WARN, Logger, SUBSYSTEM_INIT, SUBSYSTEM_NET};
use genever_transport::Variables;
use log::{Level, LevelFilter, Log, Metadata, Record};
use parking_lot::RwLock;

struct NcclLog(RwLock<Option<Logger>>);

static LOG: NcclLog = NcclLog(RwLock::new(None));

/// Takes the logger that an `init` was given.
pub fn install(logger: Option<Logger>) {
    if logger.is_some() {
        *LOG.0.write() = logger;
    }
    if log::set_logger(&LOG).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

/// For a program that preloads the library or calls its C API, until NCCL brings a logger.
fn to_standard_error(record: &Record) {
    let verbose = |level: &str| matches!(&*level.to_ascii_uppercase(), "INFO" | "TRACE");
    if record.level() <= Level::Warn || Variables::read().get("NCCL_DEBUG").is_some_and(verbose) {
        // One write, so that the lines of several ranks do not mix.
        let _ = std::io::stderr().write_all(format!("Genever: {}\n", record.args()).as_bytes());
    }
}

/// By default NCCL prints nothing, and a job must not fail or ignore a setting in silence.
fn nccl_is_mute() -> bool {
    let level = std::env::var("NCCL_DEBUG").unwrap_or_default();
    level.is_empty() || level.eq_ignore_ascii_case("VERSION")
}

impl Log for NcclLog {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= Level::Info
    }

    fn log(&self, record: &Record) {
        let Some(logger) = *self.0.read() else { return to_standard_error(record) };
        if record.level() <= Level::Warn && nccl_is_mute() {
            to_standard_error(record);
        }
        let text = |text: String| CString::new(text.replace('\0', " ")).unwrap_or_default();
        let (level, subsystems) = if record.level() <= Level::Warn {
            (LOG_WARN, c_ulong::MAX)
        } else {
            (LOG_INFO, SUBSYSTEM_INIT | SUBSYSTEM_NET)
        };
        let (file, line) = (
            text(record.file().unwrap_or_default().to_owned()),
            record.line().unwrap_or(0) as c_int,
        );
        let message = text(record.args().to_string());
        // SAFETY: the format takes exactly one C string. Our text is never the format.
        unsafe {
            logger(
                level,
                subsystems,
                file.as_ptr(),
                line,
                c"Genever: %s".as_ptr(),
                message.as_ptr(),
            )
        };
    }

    fn flush(&self) {}
}
