//! What this host offers, as the links see it.
