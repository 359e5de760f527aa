//! Checks the built library from outside.
