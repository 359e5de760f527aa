//! Real libibverbs and the kernel's driver, in `ci/soft-roce --pair`.

mod connecting;
mod memory;
mod outages;

use std::fs;
use std::process::Command;
use std::sync::Arc;

use genever_rdma::{Nic, discover};

use crate::support::{nic, settings, wait};

/// The guest's network, which is put back as it was when this is dropped.
struct Network;

impl Network {
    /// Fails outside the guest, where there is no `reset-links`.
    fn new() -> Self {
        assert!(Command::new("reset-links").status().expect("not in the guest").success());
        wait(|| (discover(&settings("")).nics.len() == 2).then_some(Self))
    }

    /// Runs `ip` commands, one a line.
    fn ip(&self, commands: &str) {
        let script = std::env::temp_dir().join("ip-commands");
        fs::write(&script, commands).unwrap();
        assert!(Command::new("ip").arg("-batch").arg(script).status().unwrap().success());
    }

    /// Takes the link from a device's port, until [`Network::new`] restores it.
    fn unplug(&self, device: u8) {
        assert!(Command::new("unplug").arg(device.to_string()).status().unwrap().success());
    }

    /// Both ports stay up, but what rxe0 sends is thrown away on arrival.
    fn drop_packets_from_rxe0(&self) {
        self.ip("neighbour replace 10.99.0.2 dev roce0 lladdr 02:00:00:00:00:99");
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        std::mem::forget(Self::new());
    }
}

fn nics(assignments: &str) -> (Arc<Nic>, Arc<Nic>) {
    (nic("rxe0", assignments), nic("rxe1", assignments))
}

/// A file of the kernel's own description of a device.
fn sysfs(path: &str) -> String {
    fs::read_to_string(format!("/sys/class/infiniband/{path}")).unwrap_or_default().trim().into()
}
