//! The GPU checks: scheduling them, and the summary.

mod card;
mod collective_checks;
mod connectx_checks;
mod device_checks;
mod fault_checks;
mod mlx5_checks;
mod mps;
mod output;
mod plugin_checks;
mod run;
mod speed;

use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mps::Mps;
use run::Site;

use crate::Options;

/// How a check shares the GPU. Checks run in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sharing {
    /// Under MPS, with nothing beside it, since it measures.
    Alone,
    /// Under MPS, beside other checks.
    Together,
    /// Without MPS, as most users run, and alone.
    WithoutMps,
}

/// Returns a few words for the summary.
type Body = Box<dyn Fn(&Site) -> Result<String> + Send + Sync>;

struct Check {
    name: String,
    sharing: Sharing,
    body: Body,
}

impl Check {
    fn new(
        name: String,
        sharing: Sharing,
        body: impl Fn(&Site) -> Result<String> + Send + Sync + 'static,
    ) -> Self {
        Self { name, sharing, body: Box::new(body) }
    }
}

/// Runs the chosen checks, and returns whether all passed.
pub fn run(mut options: Options) -> Result<bool> {
    let mut checks = plugin_checks::all();
    checks.extend(collective_checks::all());
    checks.extend(device_checks::all());
    checks.extend(connectx_checks::all());
    checks.extend(mlx5_checks::all());
    checks.extend(fault_checks::all());
    checks.extend(speed::all());
    checks.retain(|check| {
        options.only.is_empty() || options.only.iter().any(|text| check.name.contains(text))
    });
    ensure!(!checks.is_empty(), "no check's name contains any of {:?}", options.only);
    if options.list {
        checks.iter().for_each(|check| println!("{}", check.name));
        return Ok(true);
    }
    std::fs::create_dir_all(&options.logs)?;
    for path in
        [&mut options.releases, &mut options.build, &mut options.programs, &mut options.logs]
    {
        *path = path.canonicalize().with_context(|| format!("opening {}", path.display()))?;
    }
    let gpu = std::process::Command::new("nvidia-smi")
        .args(["--id=0", "--format=csv,noheader", "--query-gpu=name,driver_version"])
        .output();
    println!(
        "GPU and driver: {}",
        String::from_utf8_lossy(&gpu.context("running nvidia-smi")?.stdout).trim()
    );

    let mut failed = 0;
    for sharing in [Sharing::Alone, Sharing::Together, Sharing::WithoutMps] {
        let group: Vec<_> = checks.iter().filter(|check| check.sharing == sharing).collect();
        if !group.is_empty() {
            let mps = Mps::new(&options.logs, sharing != Sharing::WithoutMps)?;
            failed += run_group(
                &group,
                if sharing == Sharing::Together { options.jobs } else { 1 },
                &options,
                &mps,
            );
        }
    }
    println!("{} passed, {failed} failed", checks.len() - failed);
    Ok(failed == 0)
}

/// Prints each check's line as it ends, and returns how many failed.
fn run_group(checks: &[&Check], jobs: u8, options: &Options, mps: &Mps) -> usize {
    let waiting = Mutex::new(checks.iter());
    let fails = |check: &Check| {
        let start = Instant::now();
        let result = Site::new(options, mps, &check.name).and_then(|site| (check.body)(&site));
        let (verdict, text) = match &result {
            Ok(note) => ("PASS", note.clone()),
            Err(error) => ("FAIL", format!("{error:#}")),
        };
        println!("{verdict} {:<40} {:>3} s  {text}", check.name, start.elapsed().as_secs());
        result.is_err()
    };
    let work =
        || std::iter::from_fn(|| waiting.lock().ok()?.next()).filter(|check| fails(check)).count();
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
        workers.into_iter().map(|worker| worker.join().unwrap_or(1)).sum()
    })
}
