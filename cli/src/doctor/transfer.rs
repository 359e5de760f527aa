//! Two ranks that connect as any job's would, and sum a vector over the link that they get.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use genever_collectives::{Call, Collective, Communicator, Datatype};
use genever_kernels::{Gpu, Stream};
use genever_transport::{
    Group, Handle, Link, LinkChoice, Listener, Settings, Space, choose_device,
};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use super::finding::{Finding, State};
use super::host_traffic;
use super::probe::Probe;

const ELEMENTS: usize = 1 << 18;

/// One of the two ranks.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Rank {
    rank: usize,
    plan: Plan,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Plan {
    /// If true, each rank treats the other as being on another host.
    pub as_remote: bool,
    /// The ranks' GPUs, or `None` for host memory.
    pub gpus: Option<[usize; 2]>,
    pub limit: Duration,
}

/// The link and device that the ranks chose and moved data over.
#[derive(Serialize, Deserialize)]
pub struct Choice {
    pub link: String,
    /// The doorbell mode, if the link is `mlx5`.
    pub doorbell: Option<String>,
    pub device: String,
    pub memory: String,
    pub why: String,
    pub bytes: usize,
}

impl Plan {
    pub fn try_out(self) -> (Option<Choice>, Finding) {
        let topic = if self.as_remote { "between hosts" } else { "within a host" };
        let (choice, mut warnings) = match self.run() {
            Ok(outcome) => outcome,
            Err(error) => {
                let finding = State::Failed.of(topic, format!("the transfer failed: {error:#}"));
                return (
                    None,
                    finding.remedy("`NCCL_DEBUG=INFO genever bench all-reduce` says more"),
                );
            }
        };
        warnings.retain(|warning| !host_traffic::covers(warning));
        let Choice { link, doorbell, device, memory, why, bytes } = &choice;
        let rung = doorbell.as_ref().map(|way| format!(" with the {way} doorbell"));
        let through = (link != "local").then(|| format!(" through {device}"));
        let detail = format!(
            "{link}{}: {why}. Two ranks on this host summed {} MiB of {memory} memory{}, correctly",
            rung.unwrap_or_default(),
            bytes >> 20,
            through.unwrap_or_default()
        );
        // The group has logged a warning for each fallback, which `why` already covers.
        let others = warnings.iter().filter(|warning| !warning.contains(" does not work: "));
        let detail = others.fold(detail, |detail, warning| format!("{detail}; {warning}"));
        let finding = if warnings.is_empty() {
            State::Ok.of(topic, detail)
        } else {
            State::Warning
                .of(topic, detail)
                .remedy("mend the cause, or settle for this with GENEVER_LINK or GENEVER_DOORBELL")
        };
        (Some(choice), finding)
    }

    fn run(self) -> Result<(Choice, Vec<String>)> {
        let start =
            |rank, end| Probe::Transfer(Rank { rank, plan: self }).start(OwnedFd::from(end));
        let (one_end, other_end) = UnixStream::pair()?;
        let (first, second) = (start(0, one_end)?, start(1, other_end)?);
        match (first.finish(self.limit), second.finish::<Choice>(self.limit)) {
            (Ok(outcome), Ok(_)) => Ok(outcome),
            // Report both errors: one rank may only have noticed that the other has gone.
            (Err(one), Err(other)) if one.to_string() != other.to_string() => {
                Err(other.context(format!("{one:#}; the other rank")))
            }
            (Err(error), _) | (_, Err(error)) => Err(error),
        }
    }
}

impl Rank {
    /// Standard input is a socket to the other rank.
    pub fn run(self, mut settings: Settings) -> Result<Choice> {
        let Self { rank, plan } = self;
        // Each link that does not answer takes this long before the next is tried.
        settings.timeout = settings.timeout.min(plan.limit / 4);
        let space = match plan.gpus {
            Some(gpus) => Space::reserving(Gpu::new(gpus[rank])?, &settings)?,
            None => Space::host(),
        };
        // Both take the first rank's device, since two rails need not reach each other.
        let first_gpu = plan.gpus.map(|gpus| Gpu::new(gpus[0])).transpose()?;
        let device = choose_device(&settings, first_gpu, Some(0))?;
        let listener = Listener::new(&device)?;
        let mut handles = [listener.handle(); 2];
        let theirs = exchange(listener.handle()).context("the other rank did not start")?;
        handles[1 - rank] = if plan.as_remote { theirs.as_if_remote() } else { theirs };
        let group = Group::connect(listener, &handles, rank, &space, &settings, &|| false)?;
        sum(&group)?;
        Ok(Choice {
            link: group.link(1 - rank).to_string(),
            doorbell: group.card_choice().map(|card| card.doorbell.name().to_owned()),
            device: device.name,
            memory: if plan.gpus.is_some() { "GPU" } else { "host" }.to_owned(),
            why: why(&group),
            bytes: ELEMENTS * size_of::<u32>(),
        })
    }
}

fn why(group: &Group) -> String {
    let settings = group.settings();
    let reason = match (settings.link, group.link(1 - group.rank())) {
        (LinkChoice::Auto, Link::Local) => Some("ranks of one host share memory"),
        (LinkChoice::Auto, Link::Mlx5) => Some("the ConnectX executes the queues"),
        (LinkChoice::Auto, _) if !group.step_downs().is_empty() => None,
        (LinkChoice::Auto, _) => Some("there is no usable RDMA port"),
        _ => Some("GENEVER_LINK asks for it"),
    };
    let rings = group.card_choice().map(|card| format!("its rings are in {}", card.rings));
    let steps = group.step_downs().iter().map(ToString::to_string);
    reason.map(str::to_owned).into_iter().chain(rings).chain(steps).collect::<Vec<_>>().join("; ")
}

fn exchange(mine: Handle) -> Result<Handle> {
    let mut socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut bytes = mine.to_bytes();
    socket.write_all(&bytes)?;
    socket.read_exact(&mut bytes)?;
    Ok(Handle::from_bytes(&bytes)?)
}

fn sum(group: &Group) -> Result<()> {
    let terms = |rank: usize| {
        let mut random = fastrand::Rng::with_seed(rank as u64);
        std::iter::repeat_with(move || random.u32(1..1 << 31)).take(ELEMENTS)
    };
    let mut values: Vec<_> = terms(group.rank()).collect();
    let vector =
        group.agree("allocating a vector", group.space().allocate(size_of_val(&*values)))?;
    vector.write(0, values.as_bytes())?;
    let stream = group.space().context().map(Stream::new).transpose()?;
    let mut communicator = Communicator::new(group, group.settings().timeout)?;
    let at = vector.address();
    let call = Call::new(Collective::AllReduce, at, at, ELEMENTS, Datatype::U32);
    // SAFETY: the vector holds that many elements, and is dropped after the communicator.
    unsafe { communicator.enqueue(&call, stream.as_ref().map(Stream::raw).unwrap_or_default())? };
    communicator.wait()?;
    vector.read(0, values.as_mut_bytes())?;
    let sums = terms(0).zip(terms(1)).map(|(one, other)| one + other);
    let wrong = sums.zip(values).filter(|(expected, got)| expected != got).count();
    let wrong: usize = group.all_gather("comparing results", wrong)?.into_iter().sum();
    ensure!(wrong == 0, "{wrong} elements are wrong");
    Ok(())
}
