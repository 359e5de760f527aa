//! `NCCL_IB_HCA`: `[^][=]name[:port[:rail[:plane]]],...`

/// Which ports the user allows. The default allows all.
#[derive(Clone, Debug, Default)]
pub(crate) struct HcaList {
    exclude: bool,
    whole_names: bool,
    entries: Vec<(String, Option<u8>)>,
}

impl HcaList {
    /// `None` if a port is not a number. Rails and planes do not affect the choice.
    pub fn parse(text: &str) -> Option<Self> {
        let (exclude, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let (whole_names, text) = text.strip_prefix('=').map_or((false, text), |rest| (true, rest));
        let mut entries = Vec::new();
        for entry in text.split(',') {
            let mut fields = entry.trim().split(':');
            let name = fields.next().unwrap_or_default();
            let port = match fields.next() {
                None | Some("" | "-1") => None,
                Some(port) => Some(port.parse().ok()?),
            };
            if !name.is_empty() {
                entries.push((name.to_owned(), port));
            }
        }
        Some(Self { exclude, whole_names, entries })
    }

    pub fn allows(&self, device: &str, port: u8) -> bool {
        let names_it = |(name, wanted): &(String, Option<u8>)| {
            let same = if self.whole_names { device == name } else { device.starts_with(name) };
            same && wanted.is_none_or(|wanted| wanted == port)
        };
        (self.entries.is_empty() || self.entries.iter().any(names_it)) != self.exclude
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed(list: &str) -> String {
        let list = HcaList::parse(list).unwrap();
        let ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("bnxt_re0", 1)];
        let kept = ports.iter().filter(|(device, port)| list.allows(device, *port));
        kept.map(|(device, port)| format!("{device}:{port}")).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn names_are_prefixes_unless_exact() {
        assert_eq!(allowed("mlx5_1"), "mlx5_1:1 mlx5_1:2 mlx5_10:1");
        assert_eq!(allowed("=mlx5_1"), "mlx5_1:1 mlx5_1:2");
        assert_eq!(allowed("=mlx5"), "");
    }

    #[test]
    fn a_caret_excludes() {
        assert_eq!(allowed("^mlx5"), "bnxt_re0:1");
        assert_eq!(allowed("^=mlx5_1:2,bnxt_re0"), "mlx5_1:1 mlx5_10:1");
    }

    #[test]
    fn ports_narrow_and_rails_do_not() {
        assert_eq!(allowed("mlx5:2,,bnxt"), "mlx5_1:2 bnxt_re0:1");
        assert_eq!(allowed("=mlx5_1::0:1"), "mlx5_1:1 mlx5_1:2");
    }
}
