//! Benchmarks of whole collectives, in runs that alternate between Genever and NCCL.

use anyhow::{Result, ensure};

use super::record::{Curve, Point, Record, median};
use super::{RELEASE, cores};
use crate::gpu::output::Output;
use crate::gpu::run::{Job, Site};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const TO_256M: &str = "-b 4 -e 256M -f 4";

/// One way to run one of nccl-tests. Genever's sides come first in a list.
struct Side {
    name: &'static str,
    prepare: for<'a> fn(Job<'a>, &Site) -> Job<'a>,
    /// Checks in the log that the intended library did the work.
    verify: fn(&Output) -> Result<()>,
    /// Arguments that only this side has.
    arguments: &'static str,
}

/// Ranks that NCCL knows to share a host and a GPU.
fn on_one_host(job: Job) -> Job {
    job.with("NCCL_HOSTID", "one").with("NCCL_MULTI_RANK_GPU_ENABLE", "1")
}

/// Sets a job up as `genever run` would.
fn preloaded<'a>(job: Job<'a>, site: &Site) -> Job<'a> {
    on_one_host(job).with("LD_PRELOAD", site.library()).with("NCCL_NET_PLUGIN", site.library())
}

const DROP_IN: Side = Side {
    name: "Genever",
    prepare: |job, site| preloaded(job, site).with("GENEVER_COLLECTIVES", "always"),
    verify: |output| output.require_logged("collectives and passed 0 to NCCL"),
    arguments: "",
};
const AUTO: Side = Side {
    name: "Genever, auto",
    prepare: |job, site| on_one_host(job).through(site.launcher()),
    verify: |output| output.require_logged("the drop-in serves "),
    arguments: "",
};
const INTRA_NODE: Side = Side {
    name: "NCCL",
    prepare: |job, _| on_one_host(job),
    verify: |output| output.require_logged(" nNodes 1 "),
    arguments: "",
};
const NET_TABLE: Side = Side {
    name: "Genever",
    prepare: |job, site| job.with("NCCL_NET_PLUGIN", site.library()).with("GENEVER_LINK", "tcp"),
    verify: |output| output.require_net_traffic("tcp", 100 * MIB),
    arguments: "",
};
const SOCKETS: Side = Side {
    name: "NCCL",
    prepare: |job, _| job,
    // On hosts of several ranks, only some ranks use the network.
    verify: |output| {
        output
            .require_logged("Using network Socket")
            .and(output.require_logged_by_any("via NET/Socket"))
    },
    arguments: "",
};
const THREADED_SOCKETS: Side = Side {
    name: "NCCL, 2 threads of 2 sockets",
    prepare: |job, _| job.with("NCCL_SOCKET_NTHREADS", "2").with("NCCL_NSOCKS_PERTHREAD", "2"),
    ..SOCKETS
};

/// The drop-in between hosts.
const DROP_IN_ON_TCP: Side = Side {
    name: "Genever",
    prepare: |job, site| {
        job.with("GENEVER_LINK", "tcp")
            .with("GENEVER_COLLECTIVES", "always")
            .through(site.launcher())
    },
    verify: |output| output.require_queue_traffic("tcp", MIB).and((DROP_IN.verify)(output)),
    arguments: "",
};

/// What a user gets between hosts without any setting, since all ranks are really on one machine.
const AUTO_ON_TCP: Side =
    Side { prepare: |job, site| job.with("GENEVER_LINK", "tcp").through(site.launcher()), ..AUTO };

/// Given windows and a plugin with GIN, NCCL chooses its own GIN kernels.
const QUEUES: Side = Side {
    name: "the plugin alone",
    verify: |output| output.require_queue_traffic_on_any_path("tcp", 16 * MIB).map(drop),
    ..NET_TABLE
};
/// On `tcp`, `genever run` keeps NCCL to its rings.
const RUN: Side = Side {
    name: "genever run",
    prepare: |job, site| job.with("GENEVER_LINK", "tcp").through(site.launcher()),
    ..NET_TABLE
};
/// The GIN kernel of `alltoall_perf`.
const DEVICE_KERNEL: Side = Side { name: "Genever", arguments: "-R 2 -D 3", ..QUEUES };

/// A job's ranks.
#[derive(Clone, Copy)]
struct Ranks {
    count: usize,
    /// How many of them NCCL takes for one host, unless the side says otherwise.
    per_host: usize,
}

impl From<usize> for Ranks {
    fn from(count: usize) -> Self {
        Self { count, per_host: 1 }
    }
}

/// NCCL's own kernels take up to 64 SMs each, and wait for ever if their ranks' blocks do not all fit.
fn sharing_job<'a>(site: &'a Site, name: &str, ranks: Ranks) -> Job<'a> {
    let job = site.stock_job(name, ranks.count);
    match ranks {
        Ranks { per_host: 2.., .. } => job.on_hosts_of(ranks.per_host).with("NCCL_MAX_CTAS", "16"),
        Ranks { count: 5.., .. } => job.with("NCCL_MAX_CTAS", "16"),
        Ranks { count: 3.., .. } => {
            job.with("NCCL_MAX_CTAS", "32").with("NCCL_MAX_NCHANNELS", "32")
        }
        _ => job,
    }
}

fn sweep(site: &Site, ranks: impl Into<Ranks>, sides: &[Side], arguments: &str) -> Result<Record> {
    sweep_of("all_reduce_perf", site, ranks.into(), sides, arguments, 90)
}

/// Sweeps up to 2 MiB, and then from 8 MiB with fewer repeats: short calls vary more, and need more than
/// the long ones have time for.
fn sweep_network(site: &Site, ranks: Ranks, sides: &[Side]) -> Result<Record> {
    let mut record = sweep(site, ranks, sides, "-b 8 -e 2M -f 4 -w 20 -n 100")?;
    let long = sweep(site, ranks, sides, "-b 8M -e 128M -f 4 -w 1 -n 4")?;
    for (curve, long) in record.curves.iter_mut().zip(long.curves) {
        curve.cores = long.cores;
        curve.points.extend(long.points);
    }
    Ok(record)
}

/// Each run of `test` may take so many `seconds`.
fn sweep_of(
    test: &str,
    site: &Site,
    ranks: Ranks,
    sides: &[Side],
    arguments: &str,
    seconds: u64,
) -> Result<Record> {
    let (mut record, mut runs) = (Record::default(), vec![Vec::new(); sides.len()]);
    for turn in 0..site.options.runs {
        for (index, (side, runs)) in sides.iter().zip(&mut runs).enumerate() {
            let job = (side.prepare)(
                sharing_job(site, &format!("{turn}-{index}{arguments}").replace(' ', ""), ranks),
                site,
            )
            .on(RELEASE)?
            .within(seconds);
            let arguments = format!("{arguments} {}", side.arguments);
            let (output, cores) = cores::watch(|| job.nccl_test(test, &arguments));
            let output = output?;
            (side.verify)(&output)?;
            record.add_memory(&output);
            runs.push((cores, points(&output)?));
        }
    }
    for (side, runs) in sides.iter().zip(runs) {
        let middle = |row: usize| Point {
            bytes: runs[0].1[row].bytes,
            time_us: median(runs.iter().map(|run| run.1[row].time_us)),
            busbw_gb_s: median(runs.iter().map(|run| run.1[row].busbw_gb_s)),
        };
        let (cores, points) =
            (median(runs.iter().map(|run| run.0)), (0..runs[0].1.len()).map(middle).collect());
        record.curves.push(Curve { name: side.name, cores, points });
    }
    Ok(record)
}

/// The figures out of place, of rows without a wrong element.
fn points(output: &Output) -> Result<Vec<Point>> {
    let point = |row: Vec<&str>| {
        Ok(Point { bytes: row[0].parse()?, time_us: row[5].parse()?, busbw_gb_s: row[7].parse()? })
    };
    let rows = output.checked_rows()?;
    ensure!(!rows.is_empty(), "no rows: {}", output.failure_cause());
    rows.into_iter().map(point).collect()
}

/// Adds our least speed-up over each other side, among `sizes`.
fn compare(record: &mut Record, label: &str, sizes: std::ops::RangeInclusive<u64>) {
    let (ours, others) = record.curves.split_at(1);
    for theirs in others {
        let pairs = ours[0]
            .points
            .iter()
            .zip(&theirs.points)
            .filter(|(ours, _)| sizes.contains(&ours.bytes));
        let least =
            pairs.map(|(ours, theirs)| theirs.time_us / ours.time_us).fold(f64::NAN, f64::min);
        record.figures.insert(format!("least speed-up {label}, over {}", theirs.name), least);
    }
}

pub fn drop_in(site: &Site, ranks: usize) -> Result<String> {
    let mut record = sweep(site, ranks, &[DROP_IN, INTRA_NODE], &format!("{TO_256M} -w 10 -n 50"))?;
    compare(&mut record, "up to 256 KiB", 0..=256 * KIB);
    compare(&mut record, "at 256 MiB", 256 * MIB..=u64::MAX);
    record.keep(site, &format!("drop-in on local {ranks} ranks"))
}

pub fn windows(site: &Site, ranks: usize) -> Result<String> {
    let mut record =
        sweep(site, ranks, &[DROP_IN, INTRA_NODE], &format!("{TO_256M} -w 10 -n 50 -R 2"))?;
    compare(&mut record, "at 256 MiB", 256 * MIB..=u64::MAX);
    record.keep(site, &format!("windows on local {ranks} ranks"))
}

pub fn auto(site: &Site, test: &str, link: &str) -> Result<String> {
    let (sides, sizes) = match link {
        "tcp" => ([AUTO_ON_TCP, SOCKETS], "-b 32 -e 32M -f 16 -w 5 -n 20"),
        _ => ([AUTO, INTRA_NODE], "-b 64 -e 256M -f 4 -w 10 -n 50"),
    };
    let mut record = sweep_of(&format!("{test}_perf"), site, 2.into(), &sides, sizes, 30)?;
    compare(&mut record, "at any size", 0..=u64::MAX);
    record.keep(site, &format!("auto {test} on {link} 2 ranks"))
}

/// Runs a script under `auto` and then without Genever, and keeps what each measures.
fn script_beside_nccl(
    site: &Site,
    ranks: Ranks,
    sides: [Side; 2],
    command: (&str, &str),
) -> Result<Record> {
    let mut record = Record::default();
    for side in sides {
        let job = (side.prepare)(sharing_job(site, side.name, ranks), site).on(RELEASE)?;
        let job = job.with("CUDA_DEVICE_MAX_CONNECTIONS", "1");
        // PyTorch's own NCCL is too old to let ranks of one host share a GPU.
        let job = job
            .first_on("LD_PRELOAD", site.options.releases.join(RELEASE).join("lib/libnccl.so.2"))?;
        let output = job.python(command.0, command.1)?;
        (side.verify)(&output)?;
        record.add_measured_as(&format!("{}: ", side.name), &output)?;
    }
    Ok(record)
}

/// A step of a small Llama on four ranks, whose tensors are shared within each host.
pub fn llama(site: &Site, per_host: usize) -> Result<String> {
    let (ranks, width) = (Ranks { count: 4, per_host }, per_host.to_string());
    let record = script_beside_nccl(site, ranks, [AUTO_ON_TCP, SOCKETS], ("llama.py", &width))?;
    record.keep(site, &format!("llama on tcp {}x{per_host}", 4 / per_host))
}

pub fn communicators(site: &Site) -> Result<String> {
    let record =
        script_beside_nccl(site, 2.into(), [AUTO, INTRA_NODE], ("auto.py", "memory-on-nccl"))?;
    record.keep(site, "communicators on local 2 ranks")
}

pub fn net_table(site: &Site, ranks: usize) -> Result<String> {
    let mut record = sweep_network(site, ranks.into(), &[NET_TABLE, SOCKETS, THREADED_SOCKETS])?;
    compare(&mut record, "below 8 MiB", 0..=8 * MIB - 1);
    compare(&mut record, "from 8 MiB", 8 * MIB..=u64::MAX);
    record.keep(site, &format!("net table on tcp {ranks} ranks"))
}

/// The drop-in on two hosts of `per_host` ranks.
pub fn cluster(site: &Site, per_host: usize) -> Result<String> {
    let ranks = Ranks { count: 2 * per_host, per_host };
    let mut record = sweep_network(site, ranks, &[DROP_IN_ON_TCP, SOCKETS])?;
    compare(&mut record, "from 2 to 512 KiB", 2 * KIB..=512 * KIB);
    compare(&mut record, "from 8 MiB", 8 * MIB..=u64::MAX);
    record.keep(site, &format!("drop-in on tcp 2x{per_host}"))
}

/// Adds each side's time at each size.
fn add_times(record: &mut Record) {
    for curve in &record.curves {
        for point in &curve.points {
            let name = format!("{:>5} KiB, {}, us", point.bytes / KIB, curve.name);
            record.figures.insert(name, point.time_us);
        }
    }
}

pub fn reduce_scatter(site: &Site) -> Result<String> {
    let arguments = "-R 2 -b 256K -e 64M -f 4 -w 2 -n 8";
    let mut record =
        sweep_of("reduce_scatter_perf", site, 2.into(), &[RUN, SOCKETS, QUEUES], arguments, 20)?;
    add_times(&mut record);
    compare(&mut record, "from 256 KiB", 0..=u64::MAX);
    record.keep(site, "reduce-scatter on tcp 2 ranks")
}

pub fn all_to_all(site: &Site) -> Result<String> {
    let arguments = "-b 4K -e 16M -f 64 -w 5 -n 20";
    let mut record =
        sweep_of("alltoall_perf", site, 4.into(), &[DEVICE_KERNEL, SOCKETS], arguments, 20)?;
    add_times(&mut record);
    compare(&mut record, "at 4 KiB", 0..=4 * KIB);
    compare(&mut record, "at 16 MiB", 16 * MIB..=u64::MAX);
    record.keep(site, "alltoall on tcp 4 ranks")
}

/// Short all-reduces under PyTorch, on one host.
pub fn short(site: &Site, ranks: usize) -> Result<String> {
    let mut record = Record::default();
    // PyTorch's own NCCL is too old to let ranks of one host share a GPU.
    let nccl = site.options.releases.join(RELEASE).join("lib/libnccl.so.2");
    for side in [DROP_IN, INTRA_NODE] {
        let job = (side.prepare)(sharing_job(site, side.name, ranks.into()), site)
            .first_on("LD_PRELOAD", nccl.clone())?;
        let job = if side.name == DROP_IN.name {
            job.first_on("LD_PRELOAD", site.library())?
        } else {
            job
        };
        let output = job
            .with("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
            .python("short_speed.py", "")?;
        (side.verify)(&output).and(output.require_verdicts())?;
        record.add_measured_as(&format!("{}: ", side.name), &output)?;
    }
    record.keep(site, &format!("short on local {ranks} ranks"))
}

/// One job has a process group on each network.
pub fn ddp(site: &Site) -> Result<String> {
    let (job, runs) = (site.job("tcp", 2), site.options.runs);
    let (output, cores) = cores::watch(|| job.python("ddp_speed.py", &runs.to_string()));
    let (output, mut record) = (output?, Record::default());
    output.require_net_traffic("tcp", 400 * MIB * u64::from(runs))?;
    output.require_logged("via NET/Socket")?;
    output.require_verdicts()?;
    record.add_measured(&output)?;
    ensure!(record.figures.len() == 2, "the job measured {:?}", record.figures);
    record.figures.insert("cores".to_owned(), cores);
    record.keep(site, "ddp on tcp")
}
