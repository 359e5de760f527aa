//! Reporting that a test did not run.
//!
//! libtest counts a test that returns early as passed. `ci/run-tests` therefore names a file in
//! `HARNESS_SKIP_LOG`, and counts the tests that are listed there as skipped.

use std::io::Write;

/// Reports that the current test, or one of its jobs, cannot run here. Call it on the test's thread.
pub fn skip(reason: &str) {
    let thread = std::thread::current();
    let test = thread.name().expect("a test's thread has its name");
    let line = format!("SKIPPED: {test}: {}\n", reason.trim().replace('\n', " "));
    let written = match std::env::var_os("HARNESS_SKIP_LOG") {
        Some(path) => {
            std::fs::File::options().append(true).open(path).unwrap().write_all(line.as_bytes())
        }
        // libtest would capture and hide what `eprintln!` prints.
        None => std::io::stderr().write_all(line.as_bytes()),
    };
    written.unwrap();
}

/// Like [`skip`], but fails the test under `CI=true`, where the machine must be able to run it.
pub fn skip_outside_ci(reason: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{reason}");
    skip(reason);
}
