//! DeepEP's own tests under `genever run`, from the user's copy.
//!
//! Each rank is started as a node of one process, so DeepEP gives every rank device 0 and its tests
//! need no change. DeepEP learns which ranks share a host from NCCL.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};

use anyhow::{Result, ensure};

use super::mlx5_checks::{self, Setup};
use super::output::Output;
use super::run::{Job, Site};
use super::{Body, Check, RELEASE, Sharing, given};

/// How many cases `test_ep.py` has.
const CASES: usize = 144;
/// The least that a rank puts in a case: five dispatches and two combines of 7,168 values, for the
/// half or more of its 128 tokens that go to another host.
const BYTES_OF_A_CASE: u64 = 7 * 64 * 7168;

/// How the ranks of `test_ep.py` are laid out.
#[derive(Clone, Copy)]
struct Shape {
    name: &'static str,
    hosts: usize,
    ranks_per_host: usize,
    /// In hybrid mode a token crosses to a host once, and is forwarded there.
    hybrid: bool,
}

const TWO_HOSTS: Shape = Shape { name: "2x1", hosts: 2, ranks_per_host: 1, hybrid: true };
const TWO_PAIRS: Shape = Shape { name: "2x2", ranks_per_host: 2, ..TWO_HOSTS };
const DIRECT: Shape = Shape { name: "direct", hosts: 4, ranks_per_host: 1, hybrid: false };

pub fn all() -> Vec<Check> {
    let mut checks = Vec::new();
    let mut add = |name: String, sharing, body: Body| {
        checks.push(Check { name: format!("deepep {name}"), sharing, body });
    };
    // DeepEP's epilogues take every SM, so no other check runs beside them.
    let alone = Sharing::Alone;
    for link in ["local", "tcp"] {
        add(
            format!("first case {link}"),
            alone,
            Box::new(move |site| ep(site, link, TWO_HOSTS, 1)),
        );
        for shape in [TWO_HOSTS, TWO_PAIRS, DIRECT] {
            let body = move |site: &Site| ep(site, link, shape, CASES);
            add(format!("ep {} {link}", shape.name), alone, Box::new(body));
        }
        add(format!("engram {link}"), alone, Box::new(move |site| engram(site, link)));
        // A receive waits on every SM. Under MPS it would shut the sender out.
        add(format!("pp {link}"), Sharing::WithoutMps, Box::new(move |site| pp(site, link)));
    }
    for setup in [mlx5_checks::GPU, mlx5_checks::VERBS] {
        let name = format!("ep {} {}", DIRECT.name, setup.link);
        add(name, alone, Box::new(move |site| ep_on_card(site, setup)));
    }
    checks
}

/// Gives a job what DeepEP needs: its NCCL release in PyTorch too, a port to meet at, and an `ibstat`.
pub(super) fn with_deepep<'a>(site: &Site, job: Job<'a>) -> Result<Job<'a>> {
    given(site.options.deepep.as_ref(), "--deepep")?;
    let (job, release) = (job.on(RELEASE)?, site.options.releases.join(RELEASE));
    // PyTorch loads NCCL twice over: by its own run path, which only a preload overrides, and from the
    // first `nvidia/nccl` on Python's path. DeepEP refuses to start unless both are its release.
    let packages = job.folder().join("packages");
    std::fs::create_dir_all(packages.join("nvidia"))?;
    std::os::unix::fs::symlink(&release, packages.join("nvidia/nccl"))?;
    // NCCL goes behind whatever `genever run` preloads, which is where an installed one would be.
    let preload = ["sh", "-c", r#"LD_PRELOAD="${LD_PRELOAD:+$LD_PRELOAD:}$0" exec "$@""#];
    let preload =
        preload.map(OsString::from).into_iter().chain([release.join("lib/libnccl.so.2").into()]);
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    Ok(job
        .through(preload)
        .spawning()
        .first_on("PYTHONPATH", packages)?
        .first_on("PATH", site.options.programs.join("stand-ins"))?
        .with("EP_NCCL_ROOT_DIR", release)
        .with("MASTER_ADDR", "127.0.0.1")
        .with("MASTER_PORT", port.to_string())
        // Compiling DeepEP's two casts would take longer than all their calls.
        .with("TORCHDYNAMO_DISABLE", "1"))
}

fn test(site: &Site, job: Job, name: &str, arguments: &str) -> Result<Output> {
    let script = given(site.options.deepep.as_ref(), "--deepep")?.join("tests/elastic").join(name);
    ensure!(script.exists(), "{} is missing", script.display());
    let arguments = ["--num-processes", "1"].into_iter().chain(arguments.split_whitespace());
    let arguments: Vec<_> =
        [script.into()].into_iter().chain(arguments.map(OsString::from)).collect();
    // With this DeepEP skips its timing loops, which check nothing.
    let job = with_deepep(site, job)?.with("EP_USE_NVIDIA_TOOLS", "1");
    job.each_rank("python3".as_ref(), &arguments)
}

/// Runs the first case of `test_ep.py`, or all of them. A case that finds a difference ends its rank.
fn test_ep(site: &Site, job: Job, shape: Shape, cases: usize) -> Result<Output> {
    let (first_only, seconds) = if cases == 1 { ("--test-first-only", 40) } else { ("", 90) };
    let arguments = format!(
        "--num-sms 16 --num-experts 64 --num-tokens 128 --skip-perf-test --allow-hybrid-mode {} {first_only}",
        u8::from(shape.hybrid)
    );
    let job = job.on_hosts_of(shape.ranks_per_host).within(seconds);
    let output = test(site, job, "test_ep.py", &arguments)?;
    let ranks = shape.hosts * shape.ranks_per_host;
    let (across, within) =
        if shape.hybrid { (shape.hosts, shape.ranks_per_host) } else { (1, ranks) };
    let (layouts, expected) = (output.labelled(" > Ranks: "), format!("{across} x {within}"));
    ensure!(layouts == vec![&expected; ranks], "DeepEP's ranks are {layouts:?}, not {expected}");
    let begun = output.labelled(" > Testing with ").len();
    ensure!(begun == cases * ranks, "{ranks} ranks ran {begun} cases, instead of {cases} each");
    Ok(output)
}

fn ep(site: &Site, link: &str, shape: Shape, cases: usize) -> Result<String> {
    let job = site.genever_run(link, shape.hosts * shape.ranks_per_host);
    let output = test_ep(site, job, shape, cases)?;
    let warning = output.require_queue_traffic_on_any_path(link, cases as u64 * BYTES_OF_A_CASE)?;
    Ok(format!("{cases} of {CASES} cases{warning}"))
}

fn ep_on_card(site: &Site, setup: Setup) -> Result<String> {
    let (job, card) = setup.apply(site, site.genever_run(setup.link, DIRECT.hosts))?;
    let warning =
        test_ep(site, job, DIRECT, CASES)?.require_queue_traffic_on_any_path(setup.link, 0)?;
    let carried =
        card.require_carried(setup.link, (DIRECT.hosts * CASES) as u64 * BYTES_OF_A_CASE)?;
    Ok(format!("{CASES} cases; the card carried {carried} bytes{warning}"))
}

fn pp(site: &Site, link: &str) -> Result<String> {
    const RANKS: usize = 4;
    /// The ranks share 128 sends of 512 tokens of 7,168 BF16 values.
    const SENT: u64 = 128 * 512 * 7168 * 2 / RANKS as u64;
    let job = site.genever_run(link, RANKS).on_hosts_of(1).within(60);
    let output = test(site, job, "test_pp.py", "--num-tokens 512 --num-stress-iterations 1")?;
    let passed = output.labelled(" > All stress tests passed").len();
    ensure!(passed == RANKS, "{passed} of {RANKS} ranks passed the stress tests");
    Ok(format!("128 sends{}", output.require_queue_traffic_on_any_path(link, SENT)?))
}

fn engram(site: &Site, link: &str) -> Result<String> {
    /// A rank gets 24 entries of 256 bytes for each of 512 tokens, about half of them from the other rank.
    const FETCHED: u64 = 512 * 24 * 256 / 3;
    let job = site.genever_run(link, 2).on_hosts_of(1).within(40);
    let output = test(site, job, "test_engram.py", "")?;
    // The test prints this once it has compared the entries.
    let passed = output.labelled("Running performance test").len();
    ensure!(passed == 2, "{passed} of 2 ranks compared their entries");
    Ok(format!("12,288 entries a rank{}", output.require_queue_traffic_on_any_path(link, FETCHED)?))
}
