//! `genever doctor`.

mod environment;
mod finding;
mod gpu_direct;
mod gpus;
mod host_traffic;
mod libraries;
mod network;
mod nic_map;
mod nvshmem;
mod probe;
mod process;
mod roce;
mod system;
mod transfer;

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use finding::{Finding, State};
use genever_kernels::{DriverFacts, GpuFacts};
use genever_transport::survey::{Network, NicMap, RdmaPort};
use genever_transport::{LinkChoice, Settings, Variables};
pub use gpu_direct::gpus_may_ring;
use probe::Probe;
use rustix::process::{Resource, getrlimit};
use serde::Serialize;
pub use system::System;
use transfer::{Choice, Plan};

#[derive(Args)]
#[command(after_help = "Examples:
  genever doctor
  srun --ntasks-per-node 1 --label genever doctor
  genever doctor --json | jq '.findings[] | select(.state != \"ok\")'

Run it where the job will run: in its container, with its variables. It changes nothing and reaches no
other host. The exit status is 1 only if something FAILED: a host with no GPU or no NIC is healthy.")]
pub struct Doctor {
    /// Print one JSON object instead of a list
    #[arg(long)]
    json: bool,
    /// How long one check may take
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..=3600))]
    timeout: u64,
    /// Answer one question, for the doctor that started us
    #[arg(long, hide = true)]
    probe: Option<String>,
}

#[derive(Default, Serialize)]
struct Report {
    version: &'static str,
    findings: Vec<Finding>,
    nic_map: Option<NicMap>,
    within_host: Option<Choice>,
    between_hosts: Option<Choice>,
    /// If true, each finding is printed as text as soon as it is made.
    #[serde(skip)]
    is_text: bool,
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        if let Some(question) = self.probe {
            return Probe::answer(&question);
        }
        let version = env!("CARGO_PKG_VERSION");
        let mut report = Report { version, is_text: !self.json, ..Report::default() };
        report.examine(Duration::from_secs(self.timeout))?;
        if self.json {
            writeln!(std::io::stdout(), "{}", serde_json::to_string_pretty(&report)?)?;
        }
        let failed = report.findings.iter().filter(|finding| finding.state == State::Failed);
        let mut failed: Vec<_> = failed.map(|finding| &*finding.topic).collect();
        failed.dedup();
        ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
        Ok(())
    }
}

impl Report {
    fn add(&mut self, findings: impl IntoIterator<Item = Finding>) -> Result<()> {
        for finding in findings {
            if self.is_text {
                writeln!(std::io::stdout(), "{finding}")?;
            }
            self.findings.push(finding);
        }
        Ok(())
    }

    fn examine(&mut self, limit: Duration) -> Result<()> {
        let variables = Variables::read();
        let system = System("/".into());
        let settings = environment::settings(&variables);
        self.add([libraries::genever(limit)])?;
        self.add(environment::findings(&variables, &settings))?;
        self.add([environment::plugin(&variables, limit)])?;
        self.add([libraries::system_nccl(limit), libraries::pytorch_nccl(limit)])?;

        let driver = Probe::Gpus.ask::<Option<DriverFacts>>(limit);
        let mut found = gpus::findings(&driver, &system);
        if settings.host_memory {
            let failed = found.iter_mut().filter(|finding| finding.state == State::Failed);
            failed.for_each(|finding| finding.state = State::Warning);
        }
        self.add(found)?;
        let gpus = driver.ok().flatten().map(|driver| driver.gpus).unwrap_or_default();

        let ports = self.examine_network(&system, settings.link, limit)?;
        self.add(host_traffic::findings(&variables, settings.link, &ports, limit))?;
        let aside = crate::nvshmem::aside(settings.link, &ports, &system);
        self.add(nvshmem::findings(aside.as_deref(), limit))?;
        self.map_nics(&gpus, limit)?;
        let has_connectx = ports.iter().any(|port| port.device.starts_with("mlx5"));
        let has_gdrapi = libraries::Loaded::ask("libgdrapi.so.2", limit).is_ok();
        self.add([
            gpu_direct::registration(&gpus, &ports, settings.gpu_direct),
            gpu_direct::peer_mapping(has_connectx, &system),
        ])?;
        self.add(gpu_direct::not_needed(has_gdrapi, &system))?;
        self.try_links(&settings, &gpus, limit)
    }

    fn examine_network(
        &mut self,
        system: &System,
        link: LinkChoice,
        limit: Duration,
    ) -> Result<Vec<RdmaPort>> {
        let ports = match Probe::Network.ask::<Network>(limit) {
            Ok(network) => {
                self.add([network::interface(&network)])?;
                self.add(network::left_out(&network, system))?;
                network.ports
            }
            Err(error) => {
                let remedy = "correct the variable or reinstall rdma-core; GENEVER_LINK=tcp does without RDMA";
                let is_unused = matches!(link, LinkChoice::Local | LinkChoice::Tcp);
                let state = if is_unused { State::Warning } else { State::Failed };
                self.add([state.of("RDMA", format!("{error:#}")).remedy(remedy)])?;
                Vec::new()
            }
        };
        for port in &ports {
            self.add([network::port(port)])?;
            let priority = || roce::finding(port, system, |what| roce::dcb(what, limit));
            self.add(port.fabric.is_roce().then(priority))?;
        }
        let locked = getrlimit(Resource::Memlock).current;
        self.add([network::locked_memory(locked, !ports.is_empty(), system)])?;
        Ok(ports)
    }

    fn map_nics(&mut self, gpus: &[GpuFacts], limit: Duration) -> Result<()> {
        let addresses = gpus.iter().map(|gpu| gpu.pci_address.clone()).collect();
        match Probe::NicMap(addresses).ask(limit) {
            Ok(map) => {
                self.add(nic_map::findings(&map))?;
                self.nic_map = Some(map);
                Ok(())
            }
            // The checks of the network and of the links meet the same error, and judge it.
            Err(error) => self.add([State::Note.of("GPU to NIC", format!("unknown: {error:#}"))]),
        }
    }

    fn try_links(&mut self, settings: &Settings, gpus: &[GpuFacts], limit: Duration) -> Result<()> {
        let usable: Vec<_> = (0..gpus.len()).filter(|&at| gpus::is_usable(&gpus[at])).collect();
        let pair = match usable[..] {
            _ if settings.host_memory => None,
            [first, second, ..] => Some([first, second]),
            [only] if !gpus[only].exclusive => Some([only; 2]),
            [_] => {
                let detail = "the GPU admits one process at a time, so these use host memory";
                self.add([State::Note.of("transfers", detail)])?;
                None
            }
            [] => None,
        };
        let try_out = |as_remote| Plan { as_remote, gpus: pair, limit }.try_out();
        let finding;
        (self.within_host, finding) = try_out(false);
        self.add([finding])?;
        let finding;
        (self.between_hosts, finding) = if settings.link == LinkChoice::Local {
            (None, State::Note.of("between hosts", "none: GENEVER_LINK=local keeps to one host"))
        } else {
            try_out(true)
        };
        self.add([finding])
    }
}
