//! How NCCL's own transport describes a port to NCCL's topology search.
//!
//! The search takes devices with equal GUID and port for one cable, places them by their PCI path, and
//! merges those that share a path. Sites write their topology files for these values.

use std::path::{Path, PathBuf};

use genever_verbs::DeviceIdentity;

use crate::{Properties, Settings};

/// Marks the plane of a merged NIC, whose lower bits are a set of its ports' planes.
const MERGED_PLANE: i16 = 1 << 14;
/// The bit of the last plane that NCCL can tell apart.
const LAST_PLANE_BIT: usize = 13;

/// A port or a merged NIC, as NCCL's own transport reports it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Identity {
    /// The system image GUID, which the functions of a card share.
    pub guid: u64,
    /// The port's number on its device, plus the number of usable ports that precede it on its card.
    pub port: u32,
    /// The sysfs folder of the card's first function.
    pub pci_path: Option<PathBuf>,
    /// The rail that `NCCL_IB_HCA` gives it.
    pub rail: Option<i16>,
    /// The plane that `NCCL_IB_HCA` gives it.
    pub plane: Option<i16>,
    /// The most queue pairs that its device can have.
    pub max_queue_pairs: u32,
    /// Its plane's bit in the plane of a merged NIC. Bit 0 stands for no plane.
    plane_bit: usize,
}

impl Identity {
    /// Describes a port as if it were the only one. [`number`] completes that.
    pub(crate) fn new(device: DeviceIdentity, port: &Properties, settings: &Settings) -> Self {
        // NCCL keeps rails and planes in 16 signed bits.
        let id = |written: Option<u16>| written.map(|id| id as i16);
        let card = |path: &Path| card_path(path, settings.merges_functions);
        Self {
            guid: device.system_image_guid,
            port: port.port.into(),
            pci_path: port.pci_path.as_deref().map(card),
            rail: id(settings.ports.written_rail(&port.name, port.port)),
            plane: id(settings.ports.plane(&port.name, port.port)),
            max_queue_pairs: device.max_queue_pairs,
            plane_bit: 0,
        }
    }

    /// Describes the NIC that merges `first` and `rest`.
    pub(crate) fn merged<'a>(first: &Self, rest: impl Iterator<Item = &'a Self>) -> Self {
        let mut merged = first.clone();
        let mut planes = MERGED_PLANE | 1 << first.plane_bit;
        for port in rest {
            merged.rail.take_if(|rail| Some(*rail) != port.rail);
            planes |= 1 << port.plane_bit;
        }
        Self { plane: Some(planes), ..merged }
    }
}

/// Numbers the ports of each card and the planes, given all usable ports in order.
pub(crate) fn number<'a>(ports: impl Iterator<Item = &'a mut Identity>) {
    let mut cards = Vec::new();
    let mut planes = vec![None];
    for port in ports {
        if let Some(card) = &port.pci_path {
            port.port += cards.iter().filter(|&earlier| earlier == card).count() as u32;
            cards.push(card.clone());
        }
        if !planes.contains(&port.plane) {
            planes.push(port.plane);
        }
        let position = planes.iter().take_while(|&&plane| plane != port.plane).count();
        port.plane_bit = position.min(LAST_PLANE_BIT);
    }
}

/// Returns the folder of function 0 beside `function`. Virtual functions also spill into further device
/// numbers, so with `merges_functions` that number becomes 0 too.
fn card_path(function: &Path, merges_functions: bool) -> PathBuf {
    let address = function.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let parts = address.rsplit_once(':').and_then(|(bus, rest)| Some((bus, rest.split_once('.')?)));
    let Some((bus, (device, _))) = parts else { return function.to_owned() };
    let device = if merges_functions { "00" } else { device };
    function.with_file_name(format!("{bus}:{device}.0"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_functions_of_a_card_have_one_path() {
        let function = Path::new("/sys/devices/pci0000:15/0000:15:01.0/0000:1a:03.7");
        let name = |merges| card_path(function, merges).file_name().unwrap().to_owned();
        assert_eq!([true, false].map(name), ["0000:1a:00.0", "0000:1a:03.0"]);
        let elsewhere = Path::new("/sys/devices/platform/hns.1");
        assert_eq!(card_path(elsewhere, true), elsewhere);
    }
}
