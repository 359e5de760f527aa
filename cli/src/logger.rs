//! Logs to standard error: warnings always, and more with `NCCL_DEBUG=INFO`, as under NCCL.

use std::sync::atomic::{AtomicBool, Ordering};

use genever_telemetry::logging::{self, Line};
use genever_transport::Variables;

static IS_VERBOSE: AtomicBool = AtomicBool::new(false);
static IS_SILENCED: AtomicBool = AtomicBool::new(false);

pub fn install() {
    let level = Variables::read().get("NCCL_DEBUG").unwrap_or_default().to_ascii_uppercase();
    IS_VERBOSE.store(matches!(&*level, "INFO" | "TRACE"), Ordering::Relaxed);
    logging::install(print);
}

/// Drops all further lines.
pub fn silence() {
    IS_SILENCED.store(true, Ordering::Relaxed);
}

fn print(line: &Line) {
    let is_wanted = line.is_warning || IS_VERBOSE.load(Ordering::Relaxed);
    if is_wanted && !IS_SILENCED.load(Ordering::Relaxed) {
        // One write, so that the lines of several ranks do not mix.
        let text = format!("genever: {}\n", line.text);
        eprint!("{text}");
    }
}
