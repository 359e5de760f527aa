//! Checks of NCCL's own backend on the virtual ConnectX.

use super::Check;

pub fn all() -> Vec<Check> {
    Vec::new()
}
