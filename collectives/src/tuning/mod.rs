//! Tables of Genever's times beside NCCL's, from which `GENEVER_COLLECTIVES=auto` decides.
//!
//! A measurement holds only for the kind of job that it was made on: ranks that share a GPU say nothing
//! of NVLink or a network.

mod job;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;
use std::path::Path;

use genever_transport::{Error, Result};
// `Route` is the name that `DataPath` had in release 0.1.0, which programs may still use.
pub use job::{DataPath, DataPath as Route, Placement, links};
use serde::{Deserialize, Serialize};

use crate::{Call, Collective, Datatype, Operation};

/// The format that this release writes, and the latest that it reads.
const VERSION: u32 = 1;
/// The speed-up over NCCL from which a size counts as a gain. A smaller one could be noise, because
/// short calls vary by a tenth from one job to the next.
const MARGIN: f64 = 1.15;

/// The times of one call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// The length of the longer buffer.
    pub bytes: usize,
    /// Genever's time.
    pub genever_us: f64,
    /// NCCL's time.
    pub nccl_us: f64,
}

/// One collective on one kind of job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// What was measured, on `f32` and with sums.
    pub collective: Collective,
    /// Where the ranks ran.
    #[serde(flatten)]
    pub placement: Placement,
    /// How the communicator moved its data.
    #[serde(flatten)]
    pub route: DataPath,
    /// The measurements, by ascending size.
    pub samples: Vec<Sample>,
}

impl Entry {
    /// The ranges of sizes in which every sample is a gain.
    fn gains(&self) -> impl Iterator<Item = RangeInclusive<usize>> {
        let runs = self.samples.split(|sample| sample.genever_us * MARGIN > sample.nccl_us);
        runs.filter_map(|run| Some(run.first()?.bytes..=run.last()?.bytes))
    }
}

/// What `genever tune` writes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    version: u32,
    entries: Vec<Entry>,
}

impl Default for Table {
    fn default() -> Self {
        Self { version: VERSION, entries: Vec::new() }
    }
}

impl Table {
    /// The table at `path`, or without one the built-in table.
    pub fn in_force(path: Option<&Path>) -> Result<Self> {
        match path {
            Some(path) => Self::load(path),
            None => Self::from_json(include_str!("built_in.json")).map_err(Error::Internal),
        }
    }

    /// Reads a file.
    pub fn load(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).map_err(|error| error.to_string());
        text.and_then(|text| Self::from_json(&text)).map_err(|why| {
            Error::Usage(format!("the tuning table {} cannot be used: {why}", path.display()))
        })
    }

    fn from_json(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }
        let text = text.trim_start_matches('\u{feff}');
        let Head { version } = serde_json::from_str(text).map_err(|error| error.to_string())?;
        if version != VERSION {
            return Err(format!(
                "it has version {version}, and this Genever reads version {VERSION}"
            ));
        }
        let mut table: Self = serde_json::from_str(text).map_err(|error| error.to_string())?;
        table.entries.iter_mut().for_each(|entry| entry.samples.sort_by_key(|sample| sample.bytes));
        Ok(table)
    }

    /// JSON, with one entry on each line.
    pub fn to_json(&self) -> String {
        let line =
            |entry| serde_json::to_string(entry).expect("an entry holds only numbers and text");
        let lines: Vec<_> = self.entries.iter().map(line).collect();
        format!("{{\"version\": {}, \"entries\": [\n{}\n]}}\n", self.version, lines.join(",\n"))
    }

    /// Tells this table from others, within one build of the library.
    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.to_json().hash(&mut hasher);
        hasher.finish()
    }

    /// Adds an entry, in place of one for the same collective and kind of job.
    pub fn insert(&mut self, new: Entry) {
        self.entries.retain(|old| {
            (old.collective, &old.placement) != (new.collective, &new.placement)
                || !old.route.is_like(&new.route)
        });
        self.entries.push(new);
    }

    /// Returns true if the table has a gain for any placement that `fits` accepts.
    pub fn has_gains(&self, fits: impl Fn(&Placement) -> bool) -> bool {
        self.entries.iter().any(|entry| fits(&entry.placement) && entry.gains().next().is_some())
    }

    /// The calls that such a job gains from, if there are any.
    pub fn gains(&self, placement: &Placement, route: &DataPath) -> Option<Gains> {
        let fitting = self
            .entries
            .iter()
            .filter(|entry| entry.placement == *placement && entry.route.is_like(route));
        let sizes: Vec<_> = fitting
            .flat_map(|entry| entry.gains().map(|sizes| (entry.collective, sizes)))
            .collect();
        (!sizes.is_empty()).then_some(Gains { ranks: placement.ranks, sizes })
    }
}

/// The calls that one job gains from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gains {
    ranks: usize,
    sizes: Vec<(Collective, RangeInclusive<usize>)>,
}

impl Gains {
    /// Returns true if Genever is faster than NCCL for `call`. A reduction counts only if it runs
    /// the code that was measured, which is a sum of 16-bit or 32-bit floats.
    pub fn covers(&self, call: &Call) -> bool {
        let is_float_sum = call.operation == Operation::Sum
            && matches!(call.datatype, Datatype::F32 | Datatype::F16 | Datatype::BF16);
        let bytes = call.size(self.ranks) as usize;
        (is_float_sum || !call.collective.reduces())
            && self
                .sizes
                .iter()
                .any(|(collective, sizes)| *collective == call.collective && sizes.contains(&bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Version 1, as users have stored it.
    const STORED: &str = r#"{"version": 1, "entries": [{
        "collective": "all-gather", "ranks": 4, "hosts": 2, "gpus": 4, "gpu": "A", "mps": false,
        "link": "local+tcp", "mapped": false, "lanes": 8, "scratch_bytes": 1024, "samples": [
            {"bytes": 16, "genever_us": 10, "nccl_us": 20}, {"bytes": 64, "genever_us": 10, "nccl_us": 12},
            {"bytes": 256, "genever_us": 10, "nccl_us": 11}, {"bytes": 1024, "genever_us": 1, "nccl_us": 2}]}]}"#;

    fn stored() -> (Table, Entry) {
        let table = Table::from_json(STORED).unwrap();
        (table.clone(), table.entries[0].clone())
    }

    #[test]
    fn only_sizes_between_clear_gains_are_covered() {
        let (table, Entry { placement, route, .. }) = stored();
        let gains = table.gains(&placement, &route).unwrap();
        let covers =
            |collective, count| gains.covers(&Call::new(collective, 0, 0, count, Datatype::U8));
        let covered: Vec<_> =
            (1..2000).filter(|&count| covers(Collective::AllGather, count)).collect();
        assert_eq!(covered, (4..=16).chain([256]).collect::<Vec<_>>());
        assert!(!covers(Collective::AllToAll, 8));
    }

    #[test]
    fn a_measurement_says_nothing_of_another_kind_of_job() {
        let (table, Entry { placement, route, .. }) = stored();
        assert_eq!(table.gains(&Placement { hosts: 1, ..placement.clone() }, &route), None);
        assert_eq!(table.gains(&placement, &DataPath { link: "verbs".to_owned(), ..route }), None);
        let built_in = Table::in_force(None).unwrap();
        assert!(built_in.has_gains(|it| it.gpus == 1));
        assert!(!built_in.has_gains(|it| it.gpus > 1 || it.hosts > 1));
    }

    #[test]
    fn the_scratch_memory_and_channels_that_a_release_stored_still_match() {
        let built_in = Table::in_force(None).unwrap();
        let Entry { placement, route, .. } = &built_in.entries[0];
        assert_eq!(route.scratch_bytes, 134_213_632);
        let with =
            |scratch_bytes| built_in.gains(placement, &DataPath { scratch_bytes, ..route.clone() });
        assert!(with(128 << 20).is_some() && with(127 << 20).is_none());
        let (table, Entry { placement, route, .. }) = stored();
        let with = |lanes| table.gains(&placement, &DataPath { lanes, ..route.clone() });
        assert!(with(16).is_some() && with(4).is_none());
    }

    #[test]
    fn a_new_measurement_replaces_only_its_like() {
        let (mut table, entry) = stored();
        table.insert(Entry { collective: Collective::Broadcast, ..entry.clone() });
        table.insert(Entry { samples: Vec::new(), ..entry });
        let read = Table::from_json(&table.to_json()).unwrap();
        let held: Vec<_> =
            read.entries.iter().map(|it| (it.collective, it.samples.len())).collect();
        assert_eq!(held, [(Collective::Broadcast, 4), (Collective::AllGather, 0)]);
    }

    #[test]
    fn a_table_that_windows_saved_is_the_same_table() {
        let saved = format!("\u{feff}{}", STORED.replace('\n', "\r\n"));
        assert_eq!(Table::from_json(&saved).unwrap().digest(), stored().0.digest());
    }

    #[test]
    fn a_later_version_and_a_damaged_table_are_refused_by_name() {
        let later = Table::from_json(r#"{"version": 2, "entries": 7}"#).unwrap_err();
        assert_eq!(later, "it has version 2, and this Genever reads version 1");
        let damaged = Table::from_json(&STORED.replace("\"hosts\": 2,", "")).unwrap_err();
        assert!(damaged.contains("missing field `hosts`"), "{damaged}");
    }
}
