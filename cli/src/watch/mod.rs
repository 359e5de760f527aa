//! `genever top` and `genever metrics`.

/// The commands that look at running jobs.
#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {}
    }
}
