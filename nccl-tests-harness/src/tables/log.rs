//! The logger that the library is given, and the lines that it has recorded in this rank.

use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::sync::Mutex;

use genever_gin_abi::nccl::{LOG_WARN, Logger};

static LINES: Mutex<Vec<(c_int, String)>> = Mutex::new(Vec::new());

unsafe extern "C" fn record(
    level: c_int,
    _subsystems: c_ulong,
    _file: *const c_char,
    _line: c_int,
    format: *const c_char,
    text: *const c_char,
) {
    // SAFETY: the format is a C string.
    assert_eq!(unsafe { CStr::from_ptr(format) }, c"Genever: %s");
    // SAFETY: that format takes one C string.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned();
    let level_name = if level == LOG_WARN { "WARN" } else { "INFO" };
    super::rank::report(&format!("{level_name} {text}"));
    LINES.lock().unwrap().push((level, text));
}

/// The logger that every `init` is passed.
pub fn logger() -> Option<Logger> {
    // SAFETY: Linux on x86-64 and AArch64 passes variadic pointers as it passes fixed ones.
    Some(unsafe { std::mem::transmute::<*const (), Logger>(record as *const ()) })
}

fn take(wanted: impl Fn(c_int, &str) -> bool) -> Vec<String> {
    let mut lines = LINES.lock().unwrap();
    lines.extract_if(.., |(level, text)| wanted(*level, text)).map(|(_, text)| text).collect()
}

/// Removes and returns the warnings so far. Any that is left when a rank ends fails the job.
pub fn take_warnings() -> Vec<String> {
    take(|level, _| level == LOG_WARN)
}

/// Removes and returns the lines so far that are not warnings.
pub fn take_notes() -> Vec<String> {
    take(|level, _| level != LOG_WARN)
}

/// Removes the warnings so far, of which one must hold all of `parts`.
#[track_caller]
pub fn expect_warning(parts: &[&str]) {
    let warnings = take_warnings();
    let fits = |warning: &String| parts.iter().all(|part| warning.contains(part));
    assert!(warnings.iter().any(fits), "no warning holds {parts:?}: there are {warnings:#?}");
}

/// Returns the ranks that a warning finds fault with. The ranks that only report it are left out.
pub fn blamed_ranks(warning: &str) -> Vec<usize> {
    let text = warning.rsplit_once(" [communicator").map_or(warning, |(text, _)| text);
    let mentions = ["rank ", "peer "].into_iter().flat_map(|word| text.split(word).skip(1));
    let blamed = |mention: &str| {
        let rest = mention.trim_start_matches(|letter: char| letter.is_ascii_digit());
        let is_reporter = rest == ": " || rest.starts_with(", peer") || rest.starts_with(" lost");
        mention[..mention.len() - rest.len()].parse().ok().filter(|_| !is_reporter)
    };
    mentions.filter_map(blamed).collect()
}

/// Asserts that the first of `warnings` blames `culprit`, and no other rank.
#[track_caller]
pub fn expect_blame(warnings: &[String], culprit: usize) {
    let blamed = warnings.first().map_or(Vec::new(), |first| blamed_ranks(first));
    assert!(
        !blamed.is_empty() && blamed.iter().all(|&rank| rank == culprit),
        "the first warning should blame rank {culprit} alone: {warnings:#?}"
    );
}

/// Removes the lines that say "`verb` N things and B bytes over `link`", and sums N and B.
/// The lines of `mlx5` have no B.
pub(super) fn take_traffic(verb: &str, link: &str) -> (u64, u64) {
    let (verb, link) = (format!("{verb} "), format!(" over {link}"));
    let number = |text: Option<&str>| text.unwrap().parse::<u64>().unwrap();
    let lines = take(|_, text| text.contains(&verb) && text.contains(&link));
    lines.iter().fold((0, 0), |(things, bytes), line| {
        let counts = line.split_once(&verb).unwrap().1.split_once(&link).unwrap().0;
        let carried = counts.strip_suffix(" bytes").map_or(0, |it| number(it.rsplit(' ').next()));
        (things + number(counts.split(' ').next()), bytes + carried)
    })
}
