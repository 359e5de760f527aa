//! Checks of the `mlx5` and `verbs` links on the virtual ConnectX.

use super::Check;

pub fn all() -> Vec<Check> {
    Vec::new()
}
