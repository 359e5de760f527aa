//! Starting a benchmark's ranks and connecting them.
//!
//! Ranks need each other's handles. By default rank 0 starts the others and exchanges handles with
//! them over their standard streams. Ranks that a launcher or a user starts connect to rank 0 at a
//! TCP address instead.

use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::TypedValueParser;
use genever_kernels::{Gpu, gpu_count};
use genever_transport::{
    Group, Handle, LinkChoice, Listener, Settings, Space, choose_device, launcher_local_rank,
};

use super::bootstrap::{JsonStream, accept, connect, exchange_as_root, exchange_with_root};
use super::hosts::{Hosts, Seat};
use super::launcher::Launch;
use super::named;

/// The sums of the benchmark's inputs are exact for up to this many ranks.
const MAX_RANKS: u64 = 4096;
/// A request for more processes than this on one host is taken to be a typing mistake.
const MAX_LOCAL_RANKS: usize = 256;

#[derive(Args)]
pub struct JobOptions {
    /// The number of ranks, each a process [default: that of mpirun, srun or torchrun, else 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=MAX_RANKS).map(|n| n as usize))]
    ranks: Option<usize>,
    /// The link between them [default: GENEVER_LINK, else auto]
    #[arg(long, ignore_case = true, value_parser = named(LinkChoice::NAMES, |it| it.0).map(|it| it.1))]
    link: Option<LinkChoice>,
    /// Be this rank only, instead of starting all ranks on this host
    #[arg(long, value_name = "R", requires = "root")]
    rank: Option<usize>,
    /// Where ranks that this command does not start meet. Rank 0 listens there, and trusts whoever comes
    /// [default under a launcher: rank 0's host, if the launcher names it, and a port from the job's id]
    #[arg(long, value_name = "HOST:PORT")]
    root: Option<String>,
    /// Be this rank, of a job whose rank 0 started us
    #[arg(long, hide = true, conflicts_with = "rank")]
    child: Option<usize>,
}

/// This process's place in the job.
struct RankInfo {
    rank: usize,
    ranks: usize,
    /// Selects the rank's GPU and network device. A rank that was started by hand may not know it.
    local_rank: Option<usize>,
    /// The address at which rank 0 listens. `None` if rank 0 starts the others itself.
    root: Option<String>,
    spans_hosts: bool,
}

impl JobOptions {
    fn rank_info(&self, default_ranks: usize) -> Result<RankInfo> {
        let explicit_rank = self.rank.or(self.child);
        let launch = if explicit_rank.is_some() {
            None
        } else {
            Launch::find(|name| std::env::var(name).ok())?
        };
        let Some(Launch { launcher, rank, ranks, local_rank, spans_hosts, root }) = launch else {
            let rank = explicit_rank.unwrap_or(0);
            let ranks = self.ranks.unwrap_or(default_ranks);
            let root = self.root.clone();
            ensure!(
                root.is_none() || self.rank.is_some(),
                "--root needs --rank, or a launcher that has started several ranks"
            );
            ensure!(rank < ranks, "--rank {rank} is not one of {ranks} ranks: give --ranks too");
            return Ok(RankInfo {
                rank,
                ranks,
                local_rank: if root.is_some() { launcher_local_rank() } else { Some(rank) },
                spans_hosts: root.is_some(),
                root,
            });
        };
        ensure!(
            self.ranks.is_none_or(|asked| asked == ranks),
            "{launcher} has started {ranks} ranks: leave out --ranks"
        );
        ensure!(
            rank < ranks && ranks as u64 <= MAX_RANKS,
            "{launcher} has started rank {rank} of {ranks}; there can be {MAX_RANKS} ranks"
        );
        let root = self.root.clone().or(root);
        ensure!(root.is_some(), "{launcher} does not say where rank 0 runs: give --root HOST:PORT");
        Ok(RankInfo { rank, ranks, local_rank, root, spans_hosts })
    }
}

/// This process's part in a job.
pub struct Job {
    group: Group,
    children: Children,
}

/// The other ranks, if this process started them. They are killed unless they have been waited for.
#[derive(Default)]
struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        // Killing fails only for a child that has already exited.
        self.0.iter_mut().for_each(|child| _ = child.kill());
        self.0.iter_mut().for_each(|child| _ = child.wait());
    }
}

impl Job {
    pub fn start(options: &JobOptions, hosts: Option<&Hosts>) -> Result<Self> {
        let JobOptions { link, child, .. } = *options;
        let RankInfo { rank, ranks, local_rank, ref root, spans_hosts } =
            options.rank_info(hosts.map_or(2, Hosts::default_ranks))?;
        let mut settings = Settings::from_environment()?;
        settings.link = link.unwrap_or(settings.link);
        let mut rank_in_host = local_rank;
        if let Some(hosts) = hosts {
            let Seat { host, local_rank } = hosts.seat(rank, ranks)?;
            ensure!(
                settings.link != LinkChoice::Local,
                "--hosts needs a link between hosts, and local is none: give --link tcp, verbs or mlx5"
            );
            // The library takes host ids for hosts only on a named link.
            if settings.link == LinkChoice::Auto {
                settings.link = LinkChoice::Tcp;
            }
            settings = settings.with_host_id(format!("host{host}"));
            rank_in_host = Some(local_rank);
        }
        if !spans_hosts {
            settings.interfaces.get_or_insert_with(|| "=lo".to_owned());
        }
        if child.is_some() {
            rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        }
        let gpus = if settings.host_memory {
            0
        } else {
            gpu_count().context("set GENEVER_MEMORY=host to do without the GPU")?
        };
        let gpu = choose_gpu(&settings, gpus, rank, local_rank)?;
        let listener = Listener::new(&choose_device(&settings, gpu, rank_in_host)?)?;
        let handle = listener.handle().to_bytes().to_vec();

        let mut children = Children::default();
        let handles = match (rank, root) {
            (0, None) => exchange_as_root(
                handle,
                ranks,
                spawn(ranks, &mut children)?.into_iter().map(JsonStream::read_hello),
            )?,
            (0, Some(root)) => exchange_as_root(
                handle,
                ranks,
                accept(root, options.root.is_none() && spans_hosts, settings.timeout)?,
            )?,
            (_, None) => exchange_with_root(
                JsonStream::new(std::io::stdin(), std::io::stdout()),
                (rank, ranks, handle),
            )?,
            (_, Some(root)) => {
                exchange_with_root(connect(root, settings.timeout)?, (rank, ranks, handle))?
            }
        };
        let handles =
            handles.iter().map(|bytes| Handle::from_bytes(bytes)).collect::<Result<Vec<_>, _>>()?;
        let space = match gpu {
            Some(gpu) => Space::reserving(gpu, &settings)?,
            None => Space::host(),
        };
        Ok(Self {
            group: Group::connect(listener, &handles, rank, &space, &settings, &|| false)?,
            children,
        })
    }

    /// Does `work`, closes the group, and waits for the ranks that this process started.
    pub fn run<T>(self, work: impl FnOnce(&Group) -> Result<T>) -> Result<T> {
        let Self { group, mut children } = self;
        let outcome = work(&group);
        if outcome.as_ref().is_err_and(crate::is_closed_pipe) {
            // The output's reader has gone. End quietly, before any rank reports the loss of a
            // peer.
            crate::logger::silence();
            drop(std::mem::take(&mut children));
        }
        drop(group);
        let outcome = outcome?;
        for (index, child) in children.0.iter_mut().enumerate() {
            // A rank that exits with 1 has said why; if elements were wrong, the report says so too.
            let status = child.wait()?;
            ensure!(matches!(status.code(), Some(0 | 1)), "rank {} ended with {status}", index + 1);
        }
        Ok(outcome)
    }
}

/// Returns a rank's GPU among the `gpus` that are visible, if there are any.
fn choose_gpu(
    settings: &Settings,
    gpus: usize,
    rank: usize,
    local_rank: Option<usize>,
) -> Result<Option<Gpu>> {
    if gpus == 0 {
        return Ok(None);
    }
    let index = match local_rank {
        Some(local_rank) => local_rank,
        // The rank may be the only one of its host, and must then be on the same rail as the others.
        None if gpus > 1 && !choose_device(settings, None, None)?.crosses_rails() => 0,
        None => rank,
    };
    Ok(Some(Gpu::new(index % gpus)?))
}

/// Starts ranks 1 and up with this process's own arguments.
fn spawn(ranks: usize, children: &mut Children) -> Result<Vec<JsonStream>> {
    ensure!(
        ranks <= MAX_LOCAL_RANKS,
        "at most {MAX_LOCAL_RANKS} ranks are started on one host, not {ranks}"
    );
    let start = |rank: usize| {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(std::env::args_os().skip(1)).arg(format!("--child={rank}"));
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("starting rank {rank}"))?;
        let streams = child.stdout.take().zip(child.stdin.take());
        children.0.push(child);
        streams
            .map(|(input, output)| JsonStream::new(input, output))
            .context("a child has no pipes")
    };
    (1..ranks).map(start).collect()
}
