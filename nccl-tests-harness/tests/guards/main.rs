//! Deadlines, deaths, access, life cycle, settings and scale, through the built library's tables.

mod departures;
#[path = "../tables/support.rs"]
#[allow(dead_code, reason = "these scenarios need only some of it")]
mod scenarios;
mod sockets;
mod support;
