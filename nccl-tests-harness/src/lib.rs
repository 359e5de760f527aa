//! Checks the built library from outside.

pub mod tables;
