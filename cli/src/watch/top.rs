//! `genever top`.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::Result;
use genever_telemetry::status::{Process, Silent, VERSION};

use super::{Selection, print, table};

#[derive(clap::Args)]
pub struct Top {
    /// Print one table, with the rates of one interval, and exit
    #[arg(long)]
    once: bool,
    /// Print the totals as one JSON object, and exit
    #[arg(long)]
    json: bool,
    /// The time between updates
    #[arg(long, short = 'd', value_name = "SECONDS", default_value = "1", value_parser = parse_interval)]
    interval: Duration,
    #[command(flatten)]
    selection: Selection,
}

#[derive(serde::Serialize)]
struct Report {
    version: u32,
    processes: Vec<Process>,
    silent: Vec<Silent>,
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().trim_end_matches('s').parse().ok();
    let seconds = seconds.filter(|seconds| (0.1..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0.1 to 3600")
}

impl Top {
    pub fn run(self) -> Result<()> {
        let mut due = Instant::now();
        let (mut before, mut now) = (Vec::new(), self.selection.survey()?);
        if self.json {
            let report = Report { version: VERSION, processes: now.processes, silent: now.silent };
            return print(&(serde_json::to_string(&report)? + "\n"));
        }
        let has_screen = std::io::stdout().is_terminal()
            && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
        let is_live = has_screen && !self.once;
        if is_live {
            // Scrolls what is on the screen away, instead of drawing over it.
            print(&"\n".repeat(screen_size().0))?;
        }
        for is_first in std::iter::once(true).chain(std::iter::repeat(false)) {
            let lines = table::render(&before, &now);
            if is_live {
                print(&frame(lines, screen_size()))?;
            } else if !is_first || now.processes.is_empty() {
                print(&(lines.join("\n") + if self.once { "\n" } else { "\n\n" }))?;
                if self.once {
                    break;
                }
            }
            due = Instant::now().max(due + self.interval);
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            before = std::mem::replace(&mut now, self.selection.survey()?).processes;
        }
        Ok(())
    }
}

/// Rows and columns.
fn screen_size() -> (usize, usize) {
    let size = rustix::termios::tcgetwinsize(std::io::stdout()).ok();
    let size = size.filter(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or((24, 132), |size| (size.ws_row.into(), size.ws_col.into()))
}

/// Draws over the last frame. It sets no mode of the terminal, so nothing needs restoring however
/// the program ends.
fn frame(mut lines: Vec<String>, (rows, columns): (usize, usize)) -> String {
    const HOME: &str = "\x1b[H";
    const ERASE_LINE: &str = "\x1b[K";
    const ERASE_BELOW: &str = "\x1b[J";
    let room = rows.saturating_sub(2);
    let hidden = lines.len().saturating_sub(room);
    lines.truncate(room);
    lines.push(match hidden {
        0 => "Ctrl-C quits.".to_owned(),
        _ => format!("Ctrl-C quits. {hidden} more lines: see --once, --job and --pid."),
    });
    let draw = |line: &String| format!("{line:.*}{ERASE_LINE}\n", columns - 1);
    format!("{HOME}{}{ERASE_BELOW}", lines.iter().map(draw).collect::<String>())
}
