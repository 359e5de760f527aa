//! Reading values as people type them. An error says what is allowed.

use std::ops::RangeInclusive;
use std::time::Duration;

/// What shells, YAML files and word processors leave around a value.
pub(super) fn is_wrapping(character: char) -> bool {
    character.is_whitespace()
        || "\"'`\u{2018}\u{2019}\u{201c}\u{201d}\u{200b}\u{feff}".contains(character)
}

pub(super) fn choice<T: Copy>(value: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
    found.map(|&(_, choice)| choice).ok_or_else(|| {
        format!("one of {}", choices.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", "))
    })
}

pub(super) fn number(value: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    let number = value.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("a whole number from {} to {}", range.start(), range.end()))
}

pub(super) fn timeout(value: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(7 * 24 * 3600);
    duration(value).filter(|time| !time.is_zero() && *time <= LONGEST).ok_or_else(|| {
        "a time above zero and up to a week, such as 120, 90s, 500ms or 10min".to_owned()
    })
}

/// A time of less than seconds. It needs a unit unless it is 0, since nobody would mean seconds.
pub(super) fn short_time(value: &str, longest: Duration) -> Result<Duration, String> {
    let has_unit = value.contains(char::is_alphabetic);
    let time = duration(value).filter(|time| *time <= longest && (has_unit || time.is_zero()));
    time.ok_or_else(|| {
        format!("0, or a time of up to {longest:?} with its unit, such as 500us or 20ms")
    })
}

fn duration(value: &str) -> Option<Duration> {
    let (number, unit) =
        value.split_at(value.find(|c: char| c.is_alphabetic()).unwrap_or(value.len()));
    let units = [
        ("", 1.0),
        ("us", 1e-6),
        ("\u{b5}s", 1e-6),
        ("\u{3bc}s", 1e-6),
        ("ms", 1e-3),
        ("s", 1.0),
        ("sec", 1.0),
        ("secs", 1.0),
        ("second", 1.0),
        ("seconds", 1.0),
        ("m", 60.0),
        ("min", 60.0),
        ("mins", 60.0),
        ("minute", 60.0),
        ("minutes", 60.0),
        ("h", 3600.0),
        ("hour", 3600.0),
        ("hours", 3600.0),
    ];
    let seconds =
        number.trim().parse::<f64>().ok().zip(choice(unit, &units).ok()).map(|(n, unit)| n * unit);
    Duration::try_from_secs_f64(seconds?).ok()
}
