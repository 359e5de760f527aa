//! `NCCL_IB_HCA`: `[^][=]name[:port[:rail[:plane]]],...`

use crate::variables::c_decimal;

/// Which ports the user allows, and how they are cabled. The default allows all.
#[derive(Clone, Debug, Default)]
pub(crate) struct HcaList {
    exclude: bool,
    whole_names: bool,
    entries: Vec<Entry>,
}

#[derive(Clone, Debug)]
struct Entry {
    name: String,
    port: Option<i64>,
    rail: Option<u16>,
    plane: Option<u16>,
}

impl HcaList {
    /// Reads any text, as NCCL does. Also returns whether each port, rail and plane is a number that
    /// fits. A field that is missing, empty or -1 is unset.
    pub fn parse(text: &str) -> (Self, bool) {
        let (exclude, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let (whole_names, text) = text.strip_prefix('=').map_or((false, text), |rest| (true, rest));
        let mut entries = Vec::new();
        let mut is_well_formed = true;
        for entry in text.split(',') {
            let mut fields = entry.trim().split(':');
            let name = fields.next().unwrap_or_default().to_owned();
            let mut number = || {
                let (value, is_whole) = c_decimal(fields.next().filter(|it| !it.is_empty())?);
                is_well_formed &= is_whole && (-1..=u16::MAX.into()).contains(&value);
                Some(value).filter(|&value| value != -1)
            };
            let (port, rail, plane) = (number(), number(), number());
            let id = |value: Option<i64>| value?.try_into().ok();
            if !name.is_empty() {
                entries.push(Entry { name, port, rail: id(rail), plane: id(plane) });
            }
        }
        (Self { exclude, whole_names, entries }, is_well_formed)
    }

    /// Returns the first entry that names the port.
    fn find(&self, device: &str, port: u8) -> Option<&Entry> {
        self.entries.iter().find(|Entry { name, port: wanted, .. }| {
            let same = if self.whole_names { device == name } else { device.starts_with(name) };
            same && wanted.is_none_or(|wanted| wanted == port.into())
        })
    }

    pub fn allows(&self, device: &str, port: u8) -> bool {
        (self.entries.is_empty() || self.find(device, port).is_some()) != self.exclude
    }

    /// Returns the plane that the list gives a port.
    pub fn plane(&self, device: &str, port: u8) -> Option<u16> {
        self.find(device, port)?.plane
    }

    /// Returns the rail that the list gives a port, as it is written there.
    pub fn written_rail(&self, device: &str, port: u8) -> Option<u16> {
        self.find(device, port)?.rail
    }

    /// Returns the rail that the list gives a port. Planes never meet, so each plane of a rail gets
    /// a number of its own.
    pub fn rail(&self, device: &str, port: u8) -> Option<usize> {
        let Entry { rail, plane, .. } = *self.find(device, port)?;
        let last_plane = self.entries.iter().filter_map(|entry| entry.plane).max().unwrap_or(0);
        Some(usize::from(rail?) * (usize::from(last_plane) + 1) + usize::from(plane.unwrap_or(0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed(list: &str) -> String {
        let list = HcaList::parse(list).0;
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

    #[test]
    fn each_plane_of_a_rail_has_its_own_number() {
        let rails = |list: &str| {
            let list = HcaList::parse(list).0;
            ["a", "b", "c", "d"].map(|device| list.rail(device, 1))
        };
        assert_eq!(rails("=a::3,b:1:0,c::-1,d:2:1"), [Some(3), Some(0), None, None]);
        assert_eq!(rails("=a::0:0,b::0:1,c::1:0,d::1:1"), [0, 1, 2, 3].map(Some));
    }
}
