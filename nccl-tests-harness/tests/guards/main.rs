//! Deadlines, deaths, access, life cycle, settings and scale, through the built library's tables.

mod access;
mod blame;
mod deadlines;
mod departures;
mod forks;
mod in_flight;
mod interfaces;
mod interruptions;
mod life_cycle;
mod packets;
mod ports;
mod scale;
#[path = "../tables/support.rs"]
#[allow(dead_code, reason = "these scenarios need only some of it")]
mod scenarios;
mod settings;
mod shortages;
mod sockets;
mod support;
mod usage;
