//! What must hold on every device.

mod allocation;
mod handshake;
mod net;
mod one_sided;
mod pipe;
mod region;

use std::sync::Arc;

use genever_rdma::Nic;

use crate::support::nic;

/// Two NICs that reach each other.
fn nics(assignments: &str) -> (Arc<Nic>, Arc<Nic>) {
    let stand_in = std::env::var_os("STAND_IN_ROOT").is_some();
    let (first, second) = if stand_in { ("roce", "gids_gaps") } else { ("rxe0", "rxe1") };
    (nic(first, assignments), nic(second, assignments))
}
