//! The variables of NVSHMEM's own IBGDA transport that ours honours.
//!
//! They are read as the transport connects, since DeepEP sets them just before it starts NVSHMEM.

use std::ops::RangeInclusive;

use genever_gin_abi::ibgda::{MAP_TYPES, MAX_DEPTH, MIN_DEPTH};
use genever_transport::{Error, Result};

use super::release::Interface;

/// A warp takes a fetch slot for each of its threads at once.
const MIN_FETCH_SLOTS: usize = 32;
const MAX_FETCH_SLOTS: usize = 32_768;
const MAX_QUEUES_PER_PEER: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub queues_per_peer: usize,
    pub depth: usize,
    pub fetch_slots: usize,
    pub batch: usize,
    pub map_type: u32,
}

impl Options {
    pub fn read(interface: Interface) -> Result<Self> {
        // If a thread's put with a signal spans two registrations, 3.5 picks one queue for the data and the
        // next for the signal, which can then overtake it. All other defaults are NVSHMEM's.
        let queues = if interface == Interface::V3 { 2 } else { 1 };
        let power =
            |name, default, range| number(name, default, range).map(usize::next_power_of_two);
        let depth = power("NVSHMEM_QP_DEPTH", 1024, MIN_DEPTH..=MAX_DEPTH)?;
        Ok(Self {
            // With 0 NVSHMEM would use DC queues alone, which Genever lacks.
            queues_per_peer: number(
                "NVSHMEM_IBGDA_NUM_RC_PER_PE",
                queues,
                0..=MAX_QUEUES_PER_PEER,
            )?
            .max(1),
            depth,
            fetch_slots: power(
                "NVSHMEM_IBGDA_NUM_FETCH_SLOTS_PER_RC",
                1024,
                MIN_FETCH_SLOTS..=MAX_FETCH_SLOTS,
            )?,
            batch: power("NVSHMEM_IBGDA_NUM_REQUESTS_IN_BATCH", 32, 1..=depth)?,
            map_type: map_type("NVSHMEM_IBGDA_RC_MAP_BY")?,
        })
    }
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

fn number(name: &str, default: usize, range: RangeInclusive<usize>) -> Result<usize> {
    let Some(text) = variable(name) else { return Ok(default) };
    text.trim().parse().ok().filter(|value| range.contains(value)).ok_or_else(|| {
        let (least, most) = range.into_inner();
        Error::Usage(format!("{name}={text} is not a number from {least} to {most}"))
    })
}

fn map_type(name: &str) -> Result<u32> {
    let text = variable(name).unwrap_or_else(|| MAP_TYPES[0].0.to_owned());
    let found = MAP_TYPES.iter().find(|(known, _)| known.eq_ignore_ascii_case(text.trim()));
    let refuse = || Error::Usage(format!("{name}={text} is not one of cta, sm and warp"));
    found.map(|&(_, value)| value).ok_or_else(refuse)
}
