//! The lines that events become.

use genever_telemetry::logging::install;
use parking_lot::Mutex;
use tracing::{debug, info, info_span, warn};

static LINES: Mutex<Vec<(bool, String)>> = Mutex::new(Vec::new());

/// Removes and returns the lines that start with `start`.
fn take(start: &str) -> Vec<(bool, String)> {
    LINES.lock().extract_if(.., |(_, text)| text.starts_with(start)).collect()
}

fn record_lines() {
    install(|line| LINES.lock().push((line.is_warning, line.text.to_owned())));
}

#[test]
fn a_line_ends_with_the_fields_of_its_spans() {
    record_lines();
    let group = info_span!("group", communicator = 3, rank = 0);
    let peer = group.in_scope(|| {
        info!("line {}", 1);
        debug!("line that is too detailed");
        info_span!("connection", peer = 5)
    });
    drop(group);
    std::thread::spawn(move || warn!(parent: &peer, "line 2")).join().unwrap();
    info!("line 3");
    let expected = [
        (false, "line 1 [communicator 3, rank 0]"),
        (true, "line 2 [communicator 3, rank 0, peer 5]"),
        (false, "line 3"),
    ];
    assert_eq!(take("line"), expected.map(|(level, text)| (level, text.to_owned())));
}

/// Destructors of pthread keys run after those of Rust's thread-local storage, as exit handlers do.
#[test]
fn a_thread_can_log_after_its_storage_is_destroyed() {
    extern "C" fn last(_: *mut libc::c_void) {
        info_span!("group", rank = 1).in_scope(|| warn!("closing"));
    }
    record_lines();
    let work = || {
        info_span!("group", rank = 0).in_scope(|| info!("opening"));
        let mut key = 0;
        // SAFETY: the key is valid once it is created, and its destructor ignores the value.
        unsafe {
            assert_eq!(libc::pthread_key_create(&mut key, Some(last)), 0);
            assert_eq!(libc::pthread_setspecific(key, std::ptr::dangling()), 0);
        }
    };
    std::thread::spawn(work).join().unwrap();
    assert_eq!(take("closing"), [(true, "closing [rank 1]".to_owned())]);
}
