//! The `genever` command.

mod bench;
mod doctor;
mod library;
mod logger;
mod nvshmem;
mod run;
mod watch;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use genever_transport::Settings;

/// GPU-initiated networking for NCCL, on any network.
#[derive(Parser)]
#[command(name = "genever", version)]
#[command(after_help = "Examples:
  genever doctor                                          see what this host offers and lacks
  genever bench all-reduce                                measure and check, on this host
  genever run -- torchrun --nproc-per-node 8 train.py     train with Genever as NCCL's network

The exit status is 0 for success, 1 for a failure or a wrong result, and 2 for bad arguments.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Check this host, say which link jobs would get, and try it
    Doctor(doctor::Doctor),
    #[command(flatten)]
    Measure(bench::Command),
    /// Run a program with Genever as NCCL's network, and preloaded for its collectives
    Run(run::Run),
    /// Print the exports with which a job script makes NCCL use Genever
    Env(run::Env),
    #[command(flatten)]
    Watch(watch::Command),
    /// List the environment variables that Genever reads, as a Markdown table
    #[command(after_help = "Example:\n  genever settings | grep GENEVER_LINK")]
    Settings {
        /// List NCCL's variables for sockets, InfiniBand and GIN, and what Genever does with each
        #[arg(long)]
        nccl: bool,
    },
    /// Print the script with which a shell completes genever's arguments
    #[command(after_help = "Examples:
  source <(genever completions bash)
  genever completions zsh > ~/.zfunc/_genever
  genever completions fish > ~/.config/fish/completions/genever.fish")]
    Completions {
        #[arg(ignore_case = true)]
        shell: Shell,
    },
}

fn print_completions(shell: Shell) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "genever", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

/// Returns true if the output's reader, such as `head`, has closed the pipe. That needs no message.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|it| it.kind() == std::io::ErrorKind::BrokenPipe)
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    logger::install();
    let result = match arguments.command {
        Command::Doctor(doctor) => doctor.run(),
        Command::Measure(command) => command.run(),
        Command::Run(run) => run.run(),
        Command::Env(env) => env.run(),
        Command::Completions { shell } => print_completions(shell),
        Command::Watch(command) => command.run(),
        Command::Settings { nccl } => {
            let table = if nccl { Settings::nccl_reference() } else { Settings::reference() };
            write!(std::io::stdout(), "{table}").map_err(Into::into)
        }
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    if !is_closed_pipe(&error) {
        eprintln!("genever: {error:#}");
    }
    error.downcast_ref::<run::NotRun>().map_or(ExitCode::FAILURE, |error| error.status().into())
}
