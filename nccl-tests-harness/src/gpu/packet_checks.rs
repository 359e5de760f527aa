//! Checks of packet ports and of their examples. Each is one process, which runs without MPS as most users do.

use std::ffi::OsString;

use anyhow::{Result, ensure};

use super::device_checks::{built, device_program};
use super::output::Output;
use super::run::{Job, Site};
use super::{Check, Sharing};

pub fn all() -> [Check; 5] {
    let check = |name: &str, body: fn(&Site, Job) -> Result<Output>| {
        Check::new(format!("packets {name}"), Sharing::WithoutMps, move |site| {
            let output = body(site, site.stock_job("genever", 1).within(60))?;
            ensure!(!output.text.contains("no private context"), "there was no private context");
            output.require_verdicts()
        })
    };
    [
        check("operations", |site, job| operations(site, job, &[])),
        check("held", |site, job| operations(site, job, &["held".into()])),
        check("held on one connection", |site, job| {
            operations(site, job.with("CUDA_DEVICE_MAX_CONNECTIONS", "1"), &["held".into()])
        }),
        check("echo", |site, job| {
            let script = site.options.programs.join("udp_echo.py");
            let echo = built(site, "../../examples/udp_echo")?;
            job.spawning().each_rank("python3".as_ref(), &[script.into(), echo.into()])
        }),
        check("dma", |site, job| device_program(site, job, "../../examples/dma")),
    ]
}

fn operations(site: &Site, job: Job, arguments: &[OsString]) -> Result<Output> {
    job.each_rank(&built(site, "without-nccl/packets")?, arguments)
}
