//! What a communicator's `ncclConfig_t`, and the variables that override it, ask of its kernels.

use std::ffi::c_int;

use super::nccl::Pointer;

/// `NCCL_CONFIG_UNDEF_INT`.
const UNDEFINED: c_int = c_int::MIN;
/// `NCCL_CTA_POLICY_ZERO`.
const POLICY_ZERO: c_int = 2;

/// A field of `ncclConfig_t`: its offset, and the first release that has it.
struct Field(usize, u32);

const VERSION_OFFSET: usize = 12;
const BLOCKING: Field = Field(16, 21_400);
const MAX_CTAS: Field = Field(28, 21_700);
const CTA_POLICY: Field = Field(60, 22_700);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    pub is_blocking: bool,
    pub max_blocks: u32,
    /// Whether the application wants collectives that take no SM, which only NCCL has.
    pub wants_no_sms: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { is_blocking: true, max_blocks: u32::MAX, wants_no_sms: false }
    }
}

impl Config {
    /// Reads a configuration, or returns `None` for a null pointer.
    ///
    /// # Safety
    /// `config` must be null or point to an `ncclConfig_t` of any release.
    pub unsafe fn read(config: Pointer) -> Option<Self> {
        // SAFETY: every release starts with the structure's size, and each field that is read lies within that.
        let size = *unsafe { config.cast::<usize>().as_ref()? };
        let at = |offset: usize| {
            // SAFETY: as above.
            (offset + 4 <= size).then(|| unsafe { config.byte_add(offset).cast::<c_int>().read() })
        };
        let version = at(VERSION_OFFSET).unwrap_or(0) as u32;
        let field = |Field(offset, since)| {
            at(offset).filter(|&value| version >= since && value != UNDEFINED)
        };
        Some(Self {
            is_blocking: field(BLOCKING) != Some(0),
            max_blocks: field(MAX_CTAS).map_or(u32::MAX, |most| most as u32),
            wants_no_sms: field(CTA_POLICY).is_some_and(|policy| policy & POLICY_ZERO != 0),
        })
    }

    /// Applies NCCL's variables. As in NCCL, they win, and a value that makes no sense is ignored.
    pub fn overridden(mut self, variable: impl Fn(&str) -> Option<String>) -> Self {
        let number = |name| variable(name)?.trim().parse::<u32>().ok();
        if let Some(blocking @ (0 | 1)) = number("NCCL_COMM_BLOCKING") {
            self.is_blocking = blocking == 1;
        }
        self.max_blocks =
            number("NCCL_MAX_CTAS").filter(|&most| most > 0).unwrap_or(self.max_blocks);
        let policy = variable("NCCL_CTA_POLICY").unwrap_or_default().to_uppercase();
        let names = |wanted: &[&str]| policy.split('|').any(|name| wanted.contains(&name.trim()));
        if names(&["ZERO", "2", "DEFAULT", "0", "EFFICIENCY", "1"]) {
            self.wants_no_sms = names(&["ZERO", "2"]);
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The words of an `ncclConfig_t` as `nccl.h` of 2.27 declares it.
    fn read(
        size: c_int,
        version: c_int,
        blocking: c_int,
        max_ctas: c_int,
        policy: c_int,
    ) -> Config {
        #[repr(align(8))]
        struct Words([c_int; 18]);
        let no = UNDEFINED;
        let mut words = Words([
            size, 0, 0, version, blocking, no, no, max_ctas, 0, 0, no, no, 0, 0, no, policy, no, no,
        ]);
        // SAFETY: the words are such a structure.
        unsafe { Config::read(words.0.as_mut_ptr().cast()) }.unwrap()
    }

    #[test]
    fn only_fields_that_the_release_has_and_the_user_has_set_count() {
        assert_eq!(read(72, 22_700, UNDEFINED, UNDEFINED, UNDEFINED), Config::default());
        assert_eq!(
            read(72, 22_700, 0, 4, 2),
            Config { is_blocking: false, max_blocks: 4, wants_no_sms: true }
        );
        assert_eq!(read(48, 22_100, 1, 4, 2), Config { max_blocks: 4, ..Config::default() });
        assert_eq!(read(24, 21_400, 1, 4, 2), Config::default());
    }

    #[test]
    fn variables_win_unless_they_make_no_sense() {
        let set = Config { is_blocking: false, max_blocks: 4, wants_no_sms: true };
        let with = |config: Config, name: &str, value: &str| {
            config.overridden(|it| (it == name).then(|| value.to_owned()))
        };
        assert_eq!(with(set, "NCCL_MAX_CTAS", " 8 ").max_blocks, 8);
        assert!(with(set, "NCCL_COMM_BLOCKING", "1").is_blocking);
        assert!(!with(set, "NCCL_CTA_POLICY", "efficiency").wants_no_sms);
        assert!(with(Config::default(), "NCCL_CTA_POLICY", "Efficiency|zero").wants_no_sms);
        for (name, value) in
            [("NCCL_MAX_CTAS", "0"), ("NCCL_COMM_BLOCKING", "2"), ("NCCL_CTA_POLICY", "none")]
        {
            assert_eq!(with(set, name, value), set);
        }
    }
}
