//! NCCL's variables that say which ranks share a host, and which GPUs may access each other.
//!
//! They are read as NCCL reads them, so that both come to the same answer. No value is an error.

use std::ffi::{CString, c_int};

use genever_kernels::Distance;

use super::{Settings, Variable};

const HOST_ID: &str = "NCCL_HOSTID";
const P2P_DISABLE: &str = "NCCL_P2P_DISABLE";
const P2P_LEVEL: &str = "NCCL_P2P_LEVEL";

/// NCCL's path types. One that no two GPUs can have stands for the next shorter one.
const LEVEL_NAMES: [(&str, Distance); 10] = [
    ("LOC", Distance::Loc),
    ("NVL", Distance::Nvl),
    ("NVB", Distance::Nvl),
    ("C2C", Distance::Nvl),
    ("PIX", Distance::Pix),
    ("PXB", Distance::Pxb),
    ("P2C", Distance::Pxb),
    ("PXN", Distance::Pxb),
    ("PHB", Distance::Phb),
    ("SYS", Distance::Sys),
];
/// The levels that NCCL's old numbers stand for. Every higher number is `SYS`.
const LEVEL_NUMBERS: [Distance; 4] = [Distance::Loc, Distance::Pix, Distance::Pxb, Distance::Phb];

pub(super) const VARIABLES: &[Variable] = &[
    Variable {
        name: HOST_ID,
        default: "none",
        meaning: "With `GENEVER_LINK` set to `tcp`, `verbs` or `mlx5`, ranks with the same value \
                  [count as one host](#hosts-and-mapped-memory). `auto` and `local` ignore it.",
        read: |settings, value| keep(settings, HOST_ID, value),
    },
    Variable {
        name: P2P_DISABLE,
        default: "0",
        meaning: "`1` keeps ranks from mapping each other's GPU memory, whatever `NCCL_P2P_LEVEL` says.",
        read: |settings, value| {
            if value != "0" && integer(value) != 1 {
                tracing::warn!("{P2P_DISABLE}={value:?} has no effect, as in NCCL: only 1 does");
            }
            keep(settings, P2P_DISABLE, value)
        },
    },
    Variable {
        name: P2P_LEVEL,
        default: "`PXB`; `SYS` for two GPUs on an AMD CPU",
        meaning: "The longest path over which ranks [map each other's GPU memory](#hosts-and-mapped-memory): \
                  `LOC` (never), `NVL`, `PIX`, `PXB`, `PHB` or `SYS`, in capitals, or one of NCCL's old numbers.",
        read: |settings, value| {
            if level(value).is_none() {
                tracing::warn!(
                    "{P2P_LEVEL}={value:?} has no effect, as in NCCL: \
                     it takes LOC, NVL, PIX, PXB, PHB or SYS, in capitals"
                );
            }
            keep(settings, P2P_LEVEL, value)
        },
    },
];

/// What the user has said about peer access between GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum P2pSetting {
    Default,
    Disabled,
    Level(Distance),
}

impl Settings {
    /// Returns these settings as if `NCCL_HOSTID` were `id`. Ranks that are threads of one process can so
    /// play several hosts. It has an effect only if [`Settings::link`] is `Tcp`, `Verbs` or `Mlx5`.
    #[must_use]
    pub fn with_host_id(mut self, id: impl Into<String>) -> Self {
        self.rdma.insert(HOST_ID.to_owned(), id.into());
        self
    }

    /// `NCCL_HOSTID`, if it is set.
    pub fn host_id(&self) -> Option<&str> {
        self.rdma.get(HOST_ID).map(String::as_str)
    }

    pub(crate) fn p2p(&self) -> P2pSetting {
        if self.rdma.get(P2P_DISABLE).is_some_and(|value| integer(value) == 1) {
            return P2pSetting::Disabled;
        }
        let level = self.rdma.get(P2P_LEVEL).and_then(|value| level(value));
        level.map_or(P2pSetting::Default, P2pSetting::Level)
    }
}

fn keep(settings: &mut Settings, name: &str, value: &str) -> Result<(), String> {
    settings.rdma.insert(name.to_owned(), value.to_owned());
    Ok(())
}

/// Returns the number that `value` starts with, in any of C's bases, or 0.
fn integer(value: &str) -> c_int {
    let value = CString::new(value).unwrap_or_default();
    // SAFETY: the text is a C string, and no end pointer is asked for.
    unsafe { libc::strtol(value.as_ptr(), std::ptr::null_mut(), 0) as c_int }
}

fn level(value: &str) -> Option<Distance> {
    if value.starts_with(|first: char| first.is_ascii_digit()) {
        return Some(*LEVEL_NUMBERS.get(integer(value) as usize).unwrap_or(&Distance::Sys));
    }
    LEVEL_NAMES.iter().find(|(name, _)| *name == value).map(|&(_, level)| level)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)]) -> Settings {
        let owned = pairs.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
        Settings::from_variables(owned).unwrap()
    }

    /// The expected levels are those of NCCL's user guide.
    #[test]
    fn a_level_is_a_name_or_an_old_number() {
        for (values, expected) in [
            (&["LOC", "0", "00"][..], Distance::Loc),
            (&["NVL", "NVB"], Distance::Nvl),
            (&["PIX", "1"], Distance::Pix),
            (&["PXB", "2", "PXN", "0x2"], Distance::Pxb),
            (&["PHB", "3", "3 # one socket"], Distance::Phb),
            (&["SYS", "4", "5", "99"], Distance::Sys),
        ] {
            for value in values {
                let found = read(&[("NCCL_P2P_LEVEL", value)]).p2p();
                assert_eq!(found, P2pSetting::Level(expected), "{value}");
            }
        }
    }

    #[test]
    fn what_nccl_ignores_is_ignored() {
        for value in ["sys", "NET", "-1", "far"] {
            assert_eq!(read(&[("NCCL_P2P_LEVEL", value)]).p2p(), P2pSetting::Default, "{value}");
        }
        for value in ["0", "2", "true"] {
            assert_eq!(read(&[("NCCL_P2P_DISABLE", value)]).p2p(), P2pSetting::Default, "{value}");
        }
    }

    #[test]
    fn disabling_overrides_the_level() {
        let settings = read(&[("NCCL_P2P_DISABLE", "1"), ("NCCL_P2P_LEVEL", "SYS")]);
        assert_eq!(settings.p2p(), P2pSetting::Disabled);
    }

    #[test]
    fn a_host_id_comes_from_the_variable_or_from_the_program() {
        assert_eq!(read(&[("NCCL_HOSTID", "a")]), Settings::default().with_host_id("a"));
        assert_eq!(read(&[("NCCL_HOSTID", "a")]).with_host_id("b").host_id(), Some("b"));
    }
}
