//! Checks of the `mlx5` and `verbs` links on the virtual ConnectX, with all buffers in GPU memory.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};

use super::card::{NicRecords, on_virtual_connectx};
use super::collective_checks::{preloaded, require_served, train};
use super::device_checks::{DEVICE_PROGRAMS, device_program, file_name};
use super::output::Output;
use super::run::{Job, Site};
use super::{Body, Check, RELEASE, Sharing};

const RANKS: usize = 2;
/// The 13 sizes from 1 KiB to 4 MiB.
const SIZES: &str = "-b 1K -e 4M -f 2 -w 1 -n 3";
/// What both ranks' buffers hold in all calls: for each size a warm-up and then, out of place and in
/// place, a first call, three timed ones and a checked one.
const PAYLOAD: u64 = RANKS as u64 * (1 + 2 * (1 + 3 + 1)) * ((8 << 20) - (1 << 10));
/// Room for the probes with which connections begin.
const PROBES: u64 = 1 << 20;

/// A link, a doorbell, and the card that they are tried on.
#[derive(Clone, Copy)]
pub(super) struct Setup {
    name: &'static str,
    pub(super) link: &'static str,
    doorbell: &'static str,
    network: &'static str,
    without: &'static str,
    /// What each rank must say that it uses.
    logged: &'static str,
}

pub(super) const GPU: Setup = Setup {
    name: "gpu",
    link: "mlx5",
    doorbell: "gpu",
    network: "infiniband",
    without: "no-dbr",
    logged: "uses mlx5 with the gpu doorbell and rings in GPU memory",
};
const NO_DOORBELL_RECORD: Setup = Setup {
    name: "recordless",
    doorbell: "auto",
    without: "",
    logged: "uses mlx5 with the gpu doorbell, no record and rings in GPU memory",
    ..GPU
};
const CPU: Setup = Setup {
    name: "cpu",
    doorbell: "cpu",
    network: "roce",
    logged: "uses mlx5 with the cpu doorbell and rings in GPU memory",
    ..GPU
};
const BLUE_FLAME: Setup = Setup {
    name: "blueflame",
    doorbell: "blueflame",
    logged: "uses mlx5 with the blueflame doorbell and rings in GPU memory",
    ..GPU
};
pub(super) const VERBS: Setup = Setup {
    name: "roce",
    link: "verbs",
    network: "roce",
    logged: "on GPU memory: verbs to",
    ..GPU
};

pub fn all() -> Vec<Check> {
    let mut checks = Vec::new();
    let mut add = |what: &str, setup: Setup, body: Body| {
        let name = format!("{} {what} {}", setup.link, setup.name);
        checks.push(Check { name, sharing: Sharing::Together, body });
    };
    for setup in [GPU, VERBS] {
        add("pytorch", setup, Box::new(move |site| training(site, setup)));
        add("all-reduce", setup, Box::new(move |site| all_reduce(site, setup)));
        add("put-signal", setup, Box::new(move |site| put_signal(site, setup)));
    }
    add("net table", VERBS, Box::new(net_table));
    for (release, setup) in
        [("2.30.7", GPU), (RELEASE, CPU), (RELEASE, NO_DOORBELL_RECORD), (RELEASE, VERBS)]
    {
        add(
            &format!("alltoall {release}"),
            setup,
            Box::new(move |site| all_to_all(site, release, setup)),
        );
    }
    for setup in [GPU, NO_DOORBELL_RECORD, CPU] {
        add("operations", setup, Box::new(move |site| operations(site, setup)));
    }
    for setup in [BLUE_FLAME, GPU, NO_DOORBELL_RECORD, CPU, VERBS] {
        add("device api", setup, Box::new(move |site| device_api(site, setup)));
    }
    add("broken queue", GPU, Box::new(broken_queue));
    add("host rings", CPU, Box::new(host_rings));
    checks
}

impl Setup {
    pub(super) fn apply<'a>(self, site: &Site, job: Job<'a>) -> Result<(Job<'a>, NicRecords)> {
        let job = job
            .with("GENEVER_LINK", self.link)
            .with("GENEVER_DOORBELL", self.doorbell)
            .with("VIRTUAL_CONNECTX_WITHOUT", self.without);
        on_virtual_connectx(site, job, self.network)
    }

    /// Requires that the job used this set-up without a warning or a leak, and that the card moved so
    /// many bytes straight between the GPU's buffers.
    fn require(
        self,
        output: &Output,
        card: &NicRecords,
        bytes: RangeInclusive<u64>,
    ) -> Result<String> {
        output.require_logged(self.logged)?;
        output.require_queue_traffic(self.link, 0)?;
        card.require_clean()?;
        // A process keeps its ports open to its end.
        let leak = |line: &&str| line.contains("leaked: ") && !line.contains("protection domain");
        if let Some(line) = output.text.lines().find(leak) {
            bail!("{line}");
        }
        let (requests, executed) = match self.link {
            "mlx5" => (card.count("wqes")?, card.count("wqe_bytes")?),
            _ => (card.count("requests")?, card.count("request_bytes")?),
        };
        ensure!(
            bytes.contains(&executed),
            "the card carried {executed} bytes, and the job has {bytes:?}"
        );
        let direct = card.count("gpu_bytes")?;
        ensure!(
            direct >= *bytes.start(),
            "only {direct} of {executed} bytes went straight to GPU memory"
        );
        Ok(format!("{requests} requests carried {executed} bytes for {} of payload", bytes.start()))
    }
}

fn all_to_all(site: &Site, release: &str, setup: Setup) -> Result<String> {
    let (job, card) =
        setup.apply(site, site.job(setup.link, RANKS).on(release)?.with("NCCL_GIN_TYPE", "3"))?;
    let output = job.nccl_test("alltoall_perf", &format!("-R 2 -D 3 {SIZES}"))?;
    output.require_rows(13)?;
    setup.require(&output, &card, PAYLOAD..=PAYLOAD + PROBES)
}

/// Between two ranks, every schedule sends as many bytes as a buffer holds.
fn all_reduce(site: &Site, setup: Setup) -> Result<String> {
    let (job, card) =
        setup.apply(site, preloaded(site, "genever", setup.link, RANKS).on(RELEASE)?)?;
    let output = job.nccl_test("all_reduce_perf", SIZES)?;
    output.require_rows(13)?;
    let served = require_served(&output, false)?;
    Ok(format!("{}; {served}", setup.require(&output, &card, PAYLOAD..=PAYLOAD + PROBES)?))
}

/// The RMA table, around a ring of three ranks.
fn put_signal(site: &Site, setup: Setup) -> Result<String> {
    const LONGEST_PUT: u64 = 16 << 20;
    let (job, card) = setup.apply(site, site.job(setup.link, 3).on(RELEASE)?)?;
    let output = job.program("put_signal", "")?;
    output.require_verdicts()?;
    output.require_queue_traffic(setup.link, 0)?;
    Ok(format!("{} bytes", card.require_carried(setup.link, 3 * LONGEST_PUT)?))
}

/// NCCL's own all-reduce, in which each of two ranks sends as many bytes as a buffer holds.
fn net_table(site: &Site) -> Result<String> {
    /// The three timed calls at the largest size.
    const SENT: u64 = 3 * (4 << 20);
    let (job, card) = VERBS.apply(site, site.job("verbs", RANKS).on(RELEASE)?)?;
    let output = job.nccl_test("all_reduce_perf", SIZES)?;
    output.require_rows(13)?;
    output.require_net_traffic("verbs", SENT)?;
    Ok(format!("{} bytes", card.require_carried("verbs", RANKS as u64 * SENT)?))
}

fn training(site: &Site, setup: Setup) -> Result<String> {
    /// The model's parameters, as floats.
    const MODEL: u64 = 4 * 1_612_352;
    /// The parameters of the model's two transformer blocks.
    const BLOCKS: u64 = 4 * 2 * 789_760;
    /// DDP broadcasts the model once. In each of 50 steps the two ranks together send it twice for DDP's
    /// all-reduce, once each for FSDP's reduce-scatter and all-gather, and the blocks again for the way back.
    const SENT: u64 = MODEL + 50 * (4 * MODEL + BLOCKS);
    let (job, card) = setup.apply(site, preloaded(site, "genever", setup.link, RANKS))?;
    let (output, note) = train(site, job, RANKS)?;
    Ok(format!("{}; {note}", setup.require(&output, &card, SENT..=SENT + PROBES)?))
}

fn operations(site: &Site, setup: Setup) -> Result<String> {
    let (job, card) =
        setup.apply(site, site.job(setup.link, RANKS).on(RELEASE)?.with("NCCL_GIN_TYPE", "3"))?;
    let output = job.program("operations", "")?;
    output.require_verdicts()?;
    // Each rank's longest put has over 1 GiB.
    setup.require(&output, &card, (RANKS as u64) << 30..=u64::MAX)
}

fn device_api(site: &Site, setup: Setup) -> Result<String> {
    let (carried, counter) = match setup.link {
        "mlx5" => (" work requests over mlx5", "wqes"),
        _ => (" bytes over verbs", "requests"),
    };
    let (mut requests, mut whole) = (0, 0);
    for (source, ranks) in DEVICE_PROGRAMS {
        let (job, card) = setup.apply(site, site.stock_job(file_name(source), ranks))?;
        let output = device_program(site, job, source)?;
        output.require_verdicts()?;
        // Without NCCL the log is on standard error.
        for text in [setup.logged, carried] {
            let count = output.text.matches(text).count();
            ensure!(count == ranks, "{source}: {count} of {ranks} ranks logged {text:?}");
        }
        card.require_clean()?;
        requests += card.count(counter)?;
        whole += card.count("blueflames")?;
    }
    ensure!(requests > 0, "the virtual ConnectX executed nothing");
    ensure!(
        (whole > 0) == (setup.doorbell == "blueflame"),
        "{whole} WQEs were written to a register"
    );
    Ok(format!("{requests} requests, and {whole} seen whole in a register"))
}

/// A queue pair fails while kernels and the application keep waiting. The host must read the cause from
/// GPU memory.
fn broken_queue(site: &Site) -> Result<String> {
    let (source, ranks) = DEVICE_PROGRAMS[0];
    let (job, _) = GPU.apply(site, site.stock_job("genever", ranks))?;
    let job = job.with("VIRTUAL_CONNECTX_BREAK", "303").with("GENEVER_TIMEOUT", "6").may_fail();
    let output = device_program(site, job, source)?;
    ensure!(
        output.endings.iter().all(|(status, _)| status.code() == Some(1)),
        "the ranks ended with {:?}",
        output.endings
    );
    // The probes have five WQEs.
    let parts = ["(mlx5), context 0, queue", "WQE 297 (", "retries exceeded"];
    let report = output.text.lines().find(|line| parts.iter().all(|part| line.contains(part)));
    Ok(report.with_context(|| format!("no line holds {parts:?}"))?.to_owned())
}

fn host_rings(site: &Site) -> Result<String> {
    let (source, ranks) = DEVICE_PROGRAMS[2];
    let (job, card) = CPU.apply(site, site.stock_job("genever", ranks))?;
    let output = device_program(
        site,
        job.with("VIRTUAL_CONNECTX_REFUSE", "mlx5dv_devx_umem_reg:1"),
        source,
    )?;
    output.require_verdicts()?;
    card.require_clean()?;
    let warnings = output.text.matches("rings in host memory, since ").count();
    ensure!(warnings == ranks, "{warnings} of {ranks} ranks stepped down");
    Ok(format!("{} WQEs", card.count("wqes")?))
}
