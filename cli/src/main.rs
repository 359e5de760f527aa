//! The `genever` command.

mod bench;
mod logger;
mod run;
mod watch;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use genever_transport::Settings;

/// GPU-initiated networking for NCCL, on any network.
#[derive(Parser)]
#[command(name = "genever", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Measure(bench::Command),
    /// Run a program with Genever as NCCL's network, and preloaded for its collectives
    Run(run::Run),
    #[command(flatten)]
    Watch(watch::Command),
    /// List the environment variables that Genever reads, as a Markdown table
    Settings,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    logger::install();
    let result = match arguments.command {
        Command::Measure(command) => command.run(),
        Command::Run(run) => run.run(),
        Command::Watch(command) => command.run(),
        Command::Settings => {
            write!(std::io::stdout(), "{}", Settings::reference()).map_err(Into::into)
        }
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // Whoever closes the pipe, such as `head`, has seen enough.
    if error
        .downcast_ref::<std::io::Error>()
        .is_none_or(|error| error.kind() != std::io::ErrorKind::BrokenPipe)
    {
        eprintln!("genever: {error:#}");
    }
    ExitCode::FAILURE
}
