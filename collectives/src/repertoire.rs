//! One rank's programs for all the schedules of its communicator, and what follows from them.

use std::collections::{BTreeSet, HashMap};

use genever_transport::Result;

use crate::Call;
use crate::choice::Topology;
use crate::geometry::{Geometry, Scratch};
use crate::schedule::{Program, Schedule};

/// A rank's queues. Each context has one to every peer, so with many peers the channels share contexts.
const MAX_QUEUES: usize = 64;

#[derive(Debug)]
pub struct Repertoire {
    pub topology: Topology,
    pub scratch: Scratch,
    pub programs: HashMap<Schedule, Program>,
}

impl Repertoire {
    /// `windows` are the bytes for slots in the main window of scratch memory and in any pinned one.
    pub fn new(
        topology: Topology,
        rank: u32,
        windows: (usize, Option<usize>),
        max_channels: usize,
    ) -> Result<Self> {
        let build = |schedule: Schedule| (schedule, schedule.program(&topology.cluster, rank));
        let programs: HashMap<_, _> = topology.schedules().into_iter().map(build).collect();
        let channels = topology.max_channels().min(max_channels);
        let scratch =
            Scratch::new(windows, channels, programs.values().map(|program| program.outline))?;
        Ok(Self { topology, scratch, programs })
    }

    /// The ranks that this one sends to or fetches from in any schedule.
    pub fn peers(&self) -> BTreeSet<u32> {
        self.programs.values().flat_map(Program::peers).collect()
    }

    /// How many contexts a rank may have, if the one with the most has queues to `peers` other ranks. Each
    /// context also has a queue to the rank itself.
    pub fn contexts(&self, peers: usize) -> usize {
        if peers == 0 { 1 } else { (MAX_QUEUES / (peers + 1)).clamp(1, self.scratch.channels) }
    }

    /// Returns the program of a schedule that the topology has chosen, and its sizes for `call`.
    pub fn fit(&self, schedule: Schedule, call: &Call) -> (&Program, Geometry) {
        let program = &self.programs[&schedule];
        let pieces = self.topology.min_piece_bytes()..=self.topology.max_piece_bytes();
        (program, Geometry::new(call, program, &self.scratch, pieces))
    }
}
