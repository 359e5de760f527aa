//! The stand-in without any symbol newer than `IBVERBS_1.1`.

use log::{Log, Metadata, Record};
use parking_lot::Mutex;

use crate::stand_in::traced;
use crate::support::*;

/// A program that has a `log` logger and no `tracing` subscriber gets the events there.
struct Recorder(Mutex<String>);

impl Log for Recorder {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        *self.0.lock() += &format!("{}\n", record.args());
    }

    fn flush(&self) {}
}

/// Must be the first to open the library, which its module's name sees to.
#[test]
#[ignore = "needs the old stand-in libibverbs: run ci/test-rdma"]
fn missing_symbols_turn_features_off_with_a_log_line() {
    static LOG: Recorder = Recorder(Mutex::new(String::new()));
    log::set_logger(&LOG).unwrap();
    log::set_max_level(log::LevelFilter::Info);
    let nic = nic("roce", "");
    let lines = ["relaxed ordering is off", "dma-buf registration is off", "read from sysfs"];
    assert_mentions(LOG.0.lock(), &lines);

    assert!(!nic.properties().dma_buf);
    assert_mentions(traced(|| drop(Memory::relaxed(&nic, &[0; 8]))), &["len=8 relaxed=0"]);
    assert_carries_data(&nic, &nic);
}
