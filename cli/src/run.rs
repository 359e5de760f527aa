//! `genever run`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::PossibleValuesParser;
use genever_transport::{DropIn, LinkChoice, Settings};

const LIBRARY: &str = "libnccl_net_genever.so";

#[derive(Args)]
#[command(after_help = "Examples:
  genever run -- torchrun --nproc-per-node 8 train.py
  mpirun -n 16 genever run --collectives always -- all_reduce_perf -b 8 -e 1G -f 2

It sets NCCL_NET_PLUGIN and extends LD_PRELOAD. With a launcher that starts ranks on other hosts, put
`genever run` after the launcher.")]
pub struct Run {
    /// Which NCCL collectives Genever serves [default: GENEVER_COLLECTIVES, else auto]
    #[arg(long, value_name = "WHEN", ignore_case = true, value_parser = names(DropIn::NAMES))]
    collectives: Option<String>,
    /// The link between the ranks [default: GENEVER_LINK, else auto]
    #[arg(long, ignore_case = true, value_parser = names(LinkChoice::NAMES))]
    link: Option<String>,
    /// The library [default: libnccl_net_genever.so beside this program, or in ../lib]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

fn names<T>(choices: &[(&'static str, T)]) -> PossibleValuesParser {
    PossibleValuesParser::new(choices.iter().map(|&(name, _)| name))
}

impl Run {
    /// Becomes the command, so it returns only if that cannot start.
    pub fn run(self) -> Result<()> {
        let library = self.library()?;
        let chosen = [("GENEVER_COLLECTIVES", self.collectives), ("GENEVER_LINK", self.link)];
        let chosen: Vec<_> =
            chosen.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        // A bad setting is reported once, here, and not by every rank.
        let text = |text: OsString| text.to_string_lossy().into_owned();
        let inherited = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Settings::from_variables(
            inherited.filter(|(name, _)| chosen.iter().all(|(set, _)| set != name)),
        )?;

        let mut preload = OsString::from(&library);
        if let Some(others) = std::env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
            // Sanitizers insist on coming first.
            preload = OsString::from_iter([others, ":".into(), preload]);
        }
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).envs(chosen);
        let error = command.env("NCCL_NET_PLUGIN", &library).env("LD_PRELOAD", preload).exec();
        Err(error).with_context(|| format!("{} cannot be run", self.command[0].display()))
    }

    fn library(&self) -> Result<PathBuf> {
        let program = std::env::current_exe().context("finding this program's folder")?;
        let beside = || {
            [LIBRARY.to_owned(), format!("../lib/{LIBRARY}")].map(|at| program.with_file_name(at))
        };
        let places = self.library.clone().map_or_else(|| beside().into(), |named| vec![named]);
        let found = places
            .iter()
            .filter(|place| place.is_file())
            .find_map(|place| place.canonicalize().ok());
        let library = found.with_context(|| {
            let places: Vec<_> = places.iter().map(|place| place.display().to_string()).collect();
            format!("there is no library at {}: name it with --library", places.join(" or "))
        })?;
        ensure!(
            !library.to_string_lossy().contains([' ', ':', ',']),
            "LD_PRELOAD and NCCL_NET_PLUGIN cannot hold {}: move it to a path with no space, colon or comma",
            library.display()
        );
        Ok(library)
    }
}
