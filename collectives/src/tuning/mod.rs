//! Tables of Genever's times beside NCCL's, from which `GENEVER_COLLECTIVES=auto` decides.
//!
//! A measurement holds only for the kind of job that it was made on: ranks that share a GPU say nothing
//! of NVLink or a network.

mod cache;
mod calibration;
mod gains;
mod job;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

pub use cache::Cache;
pub use calibration::{Reference, Verdict, calibrate_once};
pub use gains::Gains;
use genever_transport::{Error, Result};
// `Route` is the name that `DataPath` had in release 0.1.0, which programs may still use.
pub use job::{DataPath, DataPath as Route, Placement, links};
use serde::{Deserialize, Serialize};

use crate::Collective;

/// The format that this release writes, and the latest that it reads.
const VERSION: u32 = 1;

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
    /// The table at `path`, or without one an empty table.
    pub fn in_force(path: Option<&Path>) -> Result<Self> {
        path.map_or_else(|| Ok(Self::default()), Self::load)
    }

    /// Writes a file, which is replaced whole or not at all.
    pub fn store(&self, path: &Path) -> std::io::Result<()> {
        let beside = beside(path);
        let stored = std::fs::write(&beside, self.to_json());
        stored.and_then(|()| std::fs::rename(&beside, path)).inspect_err(|_| {
            let _ = std::fs::remove_file(&beside);
        })
    }

    /// Fails if [`Table::store`] could not create its file.
    pub fn check_storing(path: &Path) -> std::io::Result<()> {
        let beside = beside(path);
        std::fs::File::create_new(&beside).and_then(|_| std::fs::remove_file(&beside))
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
        Gains::of(placement.ranks, self.fitting(placement, route), false)
    }

    fn fitting(&self, placement: &Placement, route: &DataPath) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|it| it.placement == *placement && it.route.is_like(route))
    }
}

/// Returns a new name in the folder of `path`. It is random, since processes in containers may have equal pids.
fn beside(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(format!(".{:016x}", fastrand::u64(..)));
    name.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Call, Datatype};

    /// Version 1, as users have stored it.
    const STORED: &str = r#"{"version": 1, "entries": [{
        "collective": "all-gather", "ranks": 4, "hosts": 2, "gpus": 4, "gpu": "A", "mps": false,
        "link": "local+tcp", "mapped": false, "lanes": 8, "scratch_bytes": 1024, "samples": [
            {"bytes": 16, "genever_us": 10, "nccl_us": 20}, {"bytes": 64, "genever_us": 10, "nccl_us": 12},
            {"bytes": 256, "genever_us": 10, "nccl_us": 11}, {"bytes": 1024, "genever_us": 1, "nccl_us": 2}]}]}"#;

    pub fn stored() -> (Table, Entry) {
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
    fn a_calibration_reaches_beyond_its_samples_only_where_they_show_the_trend() {
        let extended = |times: &[(f64, f64)]| {
            let sample = |(at, &(genever_us, nccl_us)): (usize, _)| Sample {
                bytes: 1024usize << (2 * at),
                genever_us,
                nccl_us,
            };
            let entry =
                Entry { samples: times.iter().enumerate().map(sample).collect(), ..stored().1 };
            Gains::of(4, [&entry].into_iter(), true)
                .map(|gains| gains.to_string())
                .unwrap_or_default()
        };
        assert_eq!(extended(&[(5.0, 10.0), (20.0, 40.0)]), "all-gather of any size");
        assert_eq!(extended(&[(9.0, 10.0), (20.0, 40.0)]), "all-gather from 4 KiB");
        // NCCL is catching up, and then its time is still all latency.
        assert_eq!(extended(&[(30.0, 70.0), (100.0, 145.0)]), "all-gather up to 4 KiB");
        assert_eq!(extended(&[(5.0, 10.0), (5.0, 12.0)]), "all-gather up to 4 KiB");
        assert_eq!(
            extended(&[(9.0, 9.0), (5.0, 9.0), (5.0, 9.0), (99.0, 99.0)]),
            "all-gather from 4 KiB to 16 KiB"
        );
        assert_eq!(extended(&[(9.0, 10.0)]), "");
        // A draw between two gains is served, and a loss is not.
        let between = |genever_us| extended(&[(5.0, 10.0), (genever_us, 20.0), (20.0, 80.0)]);
        assert_eq!(between(19.0), "all-gather of any size");
        assert_eq!(between(21.0), "all-gather up to 1 KiB, all-gather from 16 KiB");
    }

    #[test]
    fn a_measurement_says_nothing_of_another_kind_of_job() {
        let (table, Entry { placement, route, .. }) = stored();
        assert_eq!(table.gains(&Placement { hosts: 1, ..placement.clone() }, &route), None);
        assert_eq!(table.gains(&placement, &DataPath { link: "verbs".to_owned(), ..route }), None);
    }

    #[test]
    fn the_scratch_memory_and_channels_that_a_release_stored_still_match() {
        let released = STORED.replace("\"scratch_bytes\": 1024", "\"scratch_bytes\": 134216704");
        let released = Table::from_json(&released).unwrap();
        let Entry { placement, route, .. } = &released.entries[0];
        let with =
            |scratch_bytes| released.gains(placement, &DataPath { scratch_bytes, ..route.clone() });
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
