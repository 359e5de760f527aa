//! `genever bench packets`: datagrams over loopback to a packet port, beside a plain socket.

mod echo;
mod flow;
mod plain;
mod stream;

use std::io::{Write, stdout};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use genever_kernels::{Gpu, gpu_count};
use genever_transport::{Settings, Space};
use serde::Serialize;

use super::report::line;

const LOOPBACK: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
/// How long the benchmark waits for a receiver that does not move.
const STALL_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Packets {
    /// The lengths of the datagrams, with a row for each
    #[arg(long, value_name = "BYTES,...", value_delimiter = ',', default_value = "64,1000,8000",
          value_parser = clap::value_parser!(u16).range(8..=65_507))]
    bytes: Vec<u16>,
    /// The port's queues. Each has a receiving thread and a sending one, and so has the plain socket
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=16))]
    queues: u8,
    /// Send at this rate in all, whether or not the port keeps up [default: as fast as it takes them]
    #[arg(long, value_name = "RATE", value_parser = parse_positive)]
    gbit_s: Option<f64>,
    /// How long each measurement takes
    #[arg(long, default_value = "0.5", value_parser = parse_positive)]
    seconds: f64,
    /// Have Linux hand over each datagram on its own
    #[arg(long)]
    no_gro: bool,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
}

fn parse_positive(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (0.001..=3600.0).contains(number));
    number.ok_or("expected a number from 0.001 to 3600")
}

#[derive(Serialize)]
struct Row {
    bytes: usize,
    sent: u64,
    received: u64,
    dropped: u64,
    /// Datagrams with a wrong length or byte, and those that are missing or repeated without being dropped.
    wrong: u64,
    gbit_s: f64,
    million_per_s: f64,
    plain_million_per_s: f64,
}

#[derive(Serialize)]
struct Report {
    memory: &'static str,
    queues: u8,
    gro: bool,
    rows: Vec<Row>,
    round_trip_us: f64,
    plain_round_trip_us: f64,
}

impl Packets {
    pub fn run(self) -> Result<()> {
        let settings = Settings::from_environment()?;
        let gpu = (!settings.host_memory && gpu_count()? > 0).then(|| Gpu::new(0)).transpose()?;
        let space = gpu.map_or(Ok(Space::host()), Space::gpu)?;
        let print = |text: String| if self.json { Ok(()) } else { writeln!(stdout(), "{text}") };

        print(format!("# UDP datagrams over loopback, queues: {}", self.queues))?;
        print(match gpu {
            Some(gpu) => format!(
                "# Checked by a kernel, on {}. Plain: recv and cudaMemcpyAsync for each, unchecked",
                gpu.name()?
            ),
            None => "# Checked by CPU threads, on host memory. Plain: recv for each".to_owned(),
        })?;
        let names = ["size", "sent", "received", "dropped", "wrong", "payload", "rate", "plain"];
        let units = ["(B)", "", "", "", "", "(Gbit/s)", "(M/s)", "(M/s)"];
        print(format!("#\n{}\n{}", line(true, names), line(true, units)))?;
        let mut rows = Vec::new();
        for &bytes in &self.bytes {
            let row = self.measure(&space, bytes.into())?;
            let counts = [row.bytes as u64, row.sent, row.received, row.dropped, row.wrong];
            let rates = [row.gbit_s, row.million_per_s, row.plain_million_per_s];
            let rates = rates.map(|rate| format!("{rate:.3}"));
            print(line(false, counts.map(|count| count.to_string()).into_iter().chain(rates)))?;
            rows.push(row);
        }

        let round_trip_us = echo::through_port(&space, self.time())?;
        let plain_round_trip_us = echo::through_socket(self.time())?;
        print(format!(
            "# Round trip to an echo: {round_trip_us:.1} us, and {plain_round_trip_us:.1} us to a thread that polls a socket"
        ))?;
        let wrong: u64 = rows.iter().map(|row| row.wrong).sum();
        print(format!("# Wrong datagrams: {wrong} {}", if wrong == 0 { "OK" } else { "FAILED" }))?;
        if self.json {
            let memory = if gpu.is_some() { "gpu" } else { "host" };
            let (queues, gro) = (self.queues, !self.no_gro);
            let report = Report { memory, queues, gro, rows, round_trip_us, plain_round_trip_us };
            writeln!(stdout(), "{}", serde_json::to_string(&report)?)?;
        }
        ensure!(wrong == 0, "{wrong} datagrams were wrong");
        Ok(())
    }

    fn time(&self) -> Duration {
        Duration::from_secs_f64(self.seconds)
    }

    fn measure(&self, space: &Space, bytes: usize) -> Result<Row> {
        let stream::Outcome { sent, received, dropped, wrong, per_second } =
            stream::measure(self, space, bytes)?;
        Ok(Row {
            bytes,
            sent,
            received,
            dropped,
            wrong,
            gbit_s: per_second * bytes as f64 * 8e-9,
            million_per_s: per_second * 1e-6,
            plain_million_per_s: plain::per_second(self, space, bytes)? * 1e-6,
        })
    }
}

/// Runs `work` on each item, in a thread of its own.
fn in_threads<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|it| it.join().map_err(|_| anyhow!("a thread panicked"))?).collect()
    })
}

/// Runs `receiver` in a thread until `sender` has ended, upon which `stop` must end it.
fn side_by_side<R: Send, S>(
    receiver: impl FnOnce() -> Result<R> + Send,
    sender: impl FnOnce() -> Result<S>,
    stop: impl FnOnce(),
) -> Result<(R, S)> {
    std::thread::scope(|scope| {
        let receiver = scope.spawn(receiver);
        let sent = sender();
        stop();
        // A receiver's error explains the sender's.
        Ok((receiver.join().map_err(|_| anyhow!("a thread panicked"))??, sent?))
    })
}
