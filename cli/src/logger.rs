//! Logs to standard error: warnings always, and more with `NCCL_DEBUG=INFO`, as under NCCL.

use genever_transport::Variables;
use log::{LevelFilter, Log, Metadata, Record};

struct StandardError;

pub fn install() {
    let level = Variables::read().get("NCCL_DEBUG").unwrap_or_default().to_ascii_uppercase();
    log::set_max_level(if matches!(&*level, "INFO" | "TRACE") {
        LevelFilter::Info
    } else {
        LevelFilter::Warn
    });
    let _ = log::set_logger(&StandardError);
}

impl Log for StandardError {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        // One write, so that the lines of several ranks do not mix.
        let line = format!("genever: {}\n", record.args());
        eprint!("{line}");
    }

    fn flush(&self) {}
}
