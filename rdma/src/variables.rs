//! Reading values as NCCL does, and noting those that the user cannot have meant.

use std::fmt;
use std::ops::RangeInclusive;

use crate::Error;

/// A value that is malformed or out of range. It prints as a warning.
pub(crate) struct Flaw {
    pub error: Error,
    /// What a job makes of the value.
    reading: String,
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.error, self.reading)
    }
}

pub(crate) struct Variables<'a> {
    lookup: &'a dyn Fn(&str) -> Option<String>,
    pub flaws: Vec<Flaw>,
}

impl<'a> Variables<'a> {
    pub fn new(lookup: &'a dyn Fn(&str) -> Option<String>) -> Self {
        Self { lookup, flaws: Vec::new() }
    }

    /// Returns a variable's value, unless it is unset or empty.
    pub fn text(&self, name: &str) -> Option<String> {
        Some((self.lookup)(name)?.trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub fn report(&mut self, name: &'static str, value: &str, expected: &str, reading: &str) {
        let error = Error::Setting { name, value: value.into(), expected: expected.into() };
        self.flaws.push(Flaw { error, reading: reading.into() });
    }

    /// Reads a value that is ignored if `parse` refuses it.
    pub fn parsed<T>(
        &mut self,
        name: &'static str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Option<T> {
        let text = self.text(name)?;
        let parsed = parse(&text);
        if parsed.is_none() {
            self.report(name, &text, expected, "it is ignored");
        }
        parsed
    }

    /// Reads a number that is ignored if it is outside `range`.
    pub fn number<T>(&mut self, name: &'static str, range: RangeInclusive<T>) -> Option<T>
    where
        T: TryFrom<i64> + PartialOrd + fmt::Display,
    {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.integer(name, &expected, |value| {
            T::try_from(value).ok().filter(|value| range.contains(value))
        })
    }

    /// Reads a variable in which any number but 0 means yes.
    pub fn switch(&mut self, name: &'static str, default: bool) -> bool {
        self.integer(name, "a number", |value| Some(value != 0)).unwrap_or(default)
    }

    /// Reads a variable in which -1 means unset.
    pub fn byte_or_unset(&mut self, name: &'static str, max: u8) -> Option<u8> {
        self.number(name, -1..=i16::from(max)).and_then(|value| value.try_into().ok())
    }

    fn integer<T>(
        &mut self,
        name: &'static str,
        expected: &str,
        convert: impl FnOnce(i64) -> Option<T>,
    ) -> Option<T> {
        let text = self.text(name)?;
        let (value, is_whole) = c_integer(&text);
        let converted = convert(value);
        if converted.is_none() {
            self.report(name, &text, expected, "it is ignored");
        } else if !is_whole {
            self.report(name, &text, expected, &format!("it counts as {value}, as in NCCL"));
        }
        converted
    }
}

/// Returns the decimal, hexadecimal or octal number that `text` starts with, or else 0, as `strtoll`
/// does. Also returns whether that is all of the text.
fn c_integer(text: &str) -> (i64, bool) {
    let (sign, digits) = split_sign(text);
    let (value, is_whole) = match digits.strip_prefix("0x").or_else(|| digits.strip_prefix("0X")) {
        Some(digits) => leading_digits(digits, 16),
        None => leading_digits(digits, if digits.starts_with('0') { 8 } else { 10 }),
    };
    (sign * value, is_whole)
}

/// As [`c_integer`], but always decimal, as `atoi` is.
pub(crate) fn c_decimal(text: &str) -> (i64, bool) {
    let (sign, digits) = split_sign(text.trim());
    let (value, is_whole) = leading_digits(digits, 10);
    (sign * value, is_whole)
}

fn split_sign(text: &str) -> (i64, &str) {
    match text.strip_prefix('-') {
        Some(digits) => (-1, digits),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    }
}

fn leading_digits(text: &str, radix: u32) -> (i64, bool) {
    let digits = text.chars().map_while(|character| character.to_digit(radix));
    let append = |value: i64, digit| value.saturating_mul(radix.into()).saturating_add(digit);
    let value = digits.clone().map(i64::from).fold(0, append);
    (value, !text.is_empty() && digits.count() == text.len())
}
