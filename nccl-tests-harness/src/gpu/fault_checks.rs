//! Checks of ordering, death and stalls.

use super::Check;

pub fn all() -> Vec<Check> {
    Vec::new()
}
