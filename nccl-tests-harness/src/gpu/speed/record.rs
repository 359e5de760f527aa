//! What the benchmarks found, kept in `speed.json` beside their logs.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::gpu::output::Output;
use crate::gpu::run::Site;

/// One side's medians over the sizes of a sweep.
#[derive(Serialize)]
pub struct Curve {
    pub name: &'static str,
    /// The cores that the busiest rank used, in its busiest quarter of a second.
    pub cores: f64,
    pub points: Vec<Point>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Point {
    pub bytes: u64,
    pub time_us: f64,
    pub busbw_gb_s: f64,
}

/// One benchmark's results.
#[derive(Default, Serialize)]
pub struct Record {
    /// The figures by name. A name ends in its unit.
    pub figures: BTreeMap<String, f64>,
    pub curves: Vec<Curve>,
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

impl Record {
    /// Takes a program's lines `measured: NAME = VALUE`. Of several with one name, the median counts.
    pub fn add_measured(&mut self, output: &Output) -> Result<()> {
        self.add_measured_as("", output)
    }

    /// Like [`Self::add_measured`], with `prefix` before each name.
    pub fn add_measured_as(&mut self, prefix: &str, output: &Output) -> Result<()> {
        let mut all = BTreeMap::<_, Vec<f64>>::new();
        for line in output.labelled("measured: ") {
            let (name, value) =
                line.split_once(" = ").with_context(|| format!("cannot read {line:?}"))?;
            all.entry(format!("{prefix}{name}")).or_default().push(value.parse()?);
        }
        self.figures.extend(all.into_iter().map(|(name, values)| (name, median(values))));
        Ok(())
    }

    /// Takes the most memory that any rank of one of our jobs has logged.
    pub fn add_memory(&mut self, output: &Output) {
        let lines = || output.logs.iter().chain([&output.text]).flat_map(|log| log.lines());
        for (kind, name) in
            [(" MiB of pinned", "pinned memory, MiB"), (" MiB of GPU", "GPU memory, MiB")]
        {
            let amount = |line: &str| line.split_once(kind)?.0.rsplit(' ').next()?.parse().ok();
            self.figures.extend(
                lines().filter_map(amount).reduce(f64::max).map(|most| (name.to_owned(), most)),
            );
        }
    }

    /// Writes the record and its plots, and returns its figures in one line.
    pub fn keep(self, site: &Site, name: &str) -> Result<String> {
        let folder = &site.options.logs;
        if !self.curves.is_empty() {
            super::plot::draw(
                &folder.join(format!("{}.svg", name.replace(' ', "-"))),
                name,
                &self.curves,
            )?;
        }
        let path = folder.join("speed.json");
        let mut all: serde_json::Map<_, _> = match std::fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes)
                .with_context(|| format!("reading {}", path.display()))?,
            Err(_) => Default::default(),
        };
        all.insert(name.to_owned(), serde_json::to_value(&self)?);
        std::fs::write(path, serde_json::to_vec_pretty(&all)?)?;
        let figures: Vec<_> =
            self.figures.iter().map(|(name, value)| format!("{name}: {value:.2}")).collect();
        Ok(figures.join("; "))
    }
}
