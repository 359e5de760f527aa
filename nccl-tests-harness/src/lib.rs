//! Checks the built library from outside.

mod skip;
pub mod tables;

pub use skip::{skip, skip_outside_ci};
