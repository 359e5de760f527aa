//! What NCCL makes of a value. It refuses none: it reads the number that a text starts with, and passes over
//! what it does not understand.

use std::ffi::CString;

use ipnet::IpNet;

/// The values that a variable takes.
#[derive(Clone, Copy)]
pub(super) enum Syntax {
    /// Any text.
    Text,
    /// A number from the first to the second, and what any other counts as.
    Number(i64, i64, Beyond),
    /// `AF_INET` or `AF_INET6`.
    Family,
    /// A network of the family in `NCCL_IB_ADDR_FAMILY`.
    Network,
    /// A list of interfaces.
    Interfaces,
    /// A list of RDMA ports.
    Ports,
}

/// What a number counts as if it is out of range.
#[derive(Clone, Copy)]
pub(super) enum Beyond {
    /// The variable counts as unset.
    Unset,
    /// The nearer end of the range.
    Nearest,
    /// The bits that fit into the NIC's field, whose largest value ends the range.
    LowBits,
    /// 0.
    Zero,
}

pub(super) const ANY_NUMBER: Syntax = Syntax::Number(i64::MIN, i64::MAX, Beyond::Unset);

/// What a value counts as.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Reading {
    /// It is valid, or empty for unset.
    pub value: String,
    /// False if it means something else than was written.
    pub is_faithful: bool,
}

impl Reading {
    /// The value itself if it is valid, and otherwise unset.
    fn if_valid(value: &str, is_valid: bool) -> Self {
        Self { value: if is_valid { value } else { "" }.to_owned(), is_faithful: is_valid }
    }
}

impl Syntax {
    /// Reads a trimmed value that is not empty. `family` is the value of `NCCL_IB_ADDR_FAMILY`.
    pub fn read(self, value: &str, family: &str) -> Reading {
        match self {
            Self::Text => Reading::if_valid(value, true),
            Self::Number(least, most, beyond) => {
                let Some((number, is_whole)) = number(value, 0) else {
                    return Reading::if_valid(value, false);
                };
                let counted = match beyond {
                    _ if (least..=most).contains(&number) => number,
                    Beyond::Unset => return Reading::if_valid(value, false),
                    Beyond::Nearest => number.clamp(least, most),
                    Beyond::LowBits => number & most,
                    Beyond::Zero => 0,
                };
                Reading { value: counted.to_string(), is_faithful: is_whole && counted == number }
            }
            Self::Family => {
                let value = value.to_ascii_uppercase();
                Reading::if_valid(&value, matches!(&*value, "AF_INET" | "AF_INET6"))
            }
            Self::Network => {
                let fits = |network: IpNet| {
                    let is_v4 = network.addr().to_canonical().is_ipv4();
                    !family.eq_ignore_ascii_case(if is_v4 { "AF_INET6" } else { "AF_INET" })
                };
                Reading::if_valid(value, value.parse().is_ok_and(fits))
            }
            Self::Interfaces => Reading::if_valid(value, value.len() > 1),
            Self::Ports => {
                let entries: Vec<_> = value.split(',').map(port_entry).collect();
                let counted = entries.join(",");
                Reading { is_faithful: counted == value.replace(' ', ""), value: counted }
            }
        }
    }
}

/// Returns the number that `text` starts with, or 0, and whether that is all of the text. `base` is 0 for C's
/// prefixes. Returns `None` if the number overflows.
pub(super) fn number(text: &str, base: i32) -> Option<(i64, bool)> {
    let text = CString::new(text).unwrap_or_default();
    let mut end = std::ptr::null_mut();
    // SAFETY: the text is a C string, and `end` is set to a place within it.
    let (number, rest) = unsafe { (libc::strtoll(text.as_ptr(), &mut end, base), *end) };
    (number != i64::MIN && number != i64::MAX).then_some((number, rest == 0))
}

/// Rewrites `name[:port[:rail[:plane]]]` with the numbers that NCCL reads.
fn port_entry(entry: &str) -> String {
    let mut fields = entry.trim().split(':');
    let name = fields.next().unwrap_or_default().to_owned();
    // Port 0 does not exist, and neither does one beyond the range.
    let limits = [(u8::MAX.into(), "0"), (u16::MAX.into(), ""), (u16::MAX.into(), "")];
    let read = |(field, (most, otherwise)): (&str, (i64, &str))| match number(field, 10) {
        _ if field.is_empty() => String::new(),
        Some((number, _)) if (-1..=most).contains(&number) => number.to_string(),
        _ => otherwise.to_owned(),
    };
    fields.zip(limits).map(read).fold(name, |entry, field| entry + ":" + &field)
}
