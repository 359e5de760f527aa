//! Exchanging the ranks' handles: over a child's standard streams, or at a TCP address.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Far above the handles of the most ranks.
const MAX_LINE_BYTES: u64 = 4 << 20;
/// How long a greeting that has begun may take.
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(20);

/// A way to exchange lines of JSON with another rank.
pub struct Line(BufReader<Box<dyn Read>>, Box<dyn Write>);

impl Line {
    pub fn new(input: impl Read + 'static, output: impl Write + 'static) -> Self {
        Self(BufReader::new(Box::new(input)), Box::new(output))
    }

    fn over(stream: TcpStream, timeout: Duration) -> Result<Self> {
        stream.set_read_timeout(Some(timeout))?;
        Ok(Self::new(stream.try_clone()?, stream))
    }

    /// Waits for the other end's greeting.
    pub fn greeted(mut self) -> Result<(Self, Greeting)> {
        let greeting = self.receive().context("a rank did not introduce itself")?;
        Ok((self, greeting))
    }

    fn send(&mut self, value: &impl Serialize) -> Result<()> {
        writeln!(self.1, "{}", serde_json::to_string(value)?)?;
        Ok(self.1.flush()?)
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        ensure!((&mut self.0).take(MAX_LINE_BYTES).read_line(&mut line)? > 0, "it has ended");
        Ok(serde_json::from_str(&line)?)
    }
}

/// What a rank tells rank 0: its rank, its idea of the number of ranks, and its handle.
pub type Greeting = (usize, usize, Vec<u8>);

/// The ranks that come to `root`, until the time is up. Whatever else connects, such as a port check, is
/// passed over.
///
/// This host's name may mean loopback here and another address elsewhere, so any interface will do instead.
/// With `from_afar`, that holds for any loopback address.
pub fn accept(
    root: &str,
    from_afar: bool,
    timeout: Duration,
) -> Result<impl Iterator<Item = Result<(Line, Greeting)>>> {
    let is_host_name = root.parse::<SocketAddr>().is_err() && !root.starts_with("localhost:");
    let from_afar = from_afar || is_host_name;
    let widen = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) if from_afar && ip.is_loopback() => {
            (Ipv4Addr::UNSPECIFIED, address.port()).into()
        }
        _ => address,
    };
    let addresses = root.to_socket_addrs().map(|all| all.map(widen).collect::<Vec<_>>());
    let listener = addresses.and_then(|addresses| TcpListener::bind(&addresses[..]));
    let listener = listener.with_context(|| format!("listening on --root {root}"))?;
    listener.set_nonblocking(true)?;
    let (start, mut silent) = (Instant::now(), Vec::new());
    Ok(std::iter::from_fn(move || {
        while start.elapsed() < timeout {
            silent.extend(listener.accept().map(|(stream, _)| stream));
            let Some(place) = silent.iter().position(has_spoken) else {
                std::thread::sleep(RETRY);
                continue;
            };
            let line = Line::over(silent.swap_remove(place), GREETING_TIMEOUT);
            match line.and_then(Line::greeted) {
                Ok(arrival) => return Some(Ok(arrival)),
                Err(error) => tracing::info!("a connection to --root is passed over: {error:#}"),
            }
        }
        None
    }))
}

/// Whether reading would not wait.
fn has_spoken(stream: &TcpStream) -> bool {
    let peeked = rustix::net::recv(stream, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
    peeked != Err(Errno::AGAIN)
}

pub fn dial(root: &str, timeout: Duration) -> Result<Line> {
    let start = Instant::now();
    loop {
        match TcpStream::connect(root) {
            Ok(stream) => return Line::over(stream, timeout),
            Err(error)
                if error.kind() == std::io::ErrorKind::ConnectionRefused
                    && start.elapsed() < timeout =>
            {
                std::thread::sleep(RETRY);
            }
            Err(error) => bail!("rank 0 cannot be reached at --root {root}: {error}"),
        }
    }
}

/// Rank 0's side: gathers all handles, and sends them to everyone.
pub fn collect(
    own: Vec<u8>,
    ranks: usize,
    mut arrivals: impl Iterator<Item = Result<(Line, Greeting)>>,
) -> Result<Vec<Vec<u8>>> {
    let mut handles = vec![Vec::new(); ranks];
    handles[0] = own;
    let mut lines = Vec::new();
    while let Some(missing) = handles.iter().position(Vec::is_empty) {
        let (line, (rank, their_ranks, handle)) = arrivals
            .next()
            .ok_or_else(|| anyhow!("rank {missing} did not arrive in time (GENEVER_TIMEOUT)"))??;
        ensure!(
            their_ranks == ranks,
            "rank {rank} has --ranks {their_ranks}, and rank 0 has --ranks {ranks}"
        );
        *handles
            .get_mut(rank)
            .filter(|place| place.is_empty())
            .ok_or_else(|| anyhow!("rank {rank} came twice"))? = handle;
        lines.push(line);
    }
    lines.iter_mut().try_for_each(|line| line.send(&handles))?;
    Ok(handles)
}

pub fn join(mut line: Line, greeting: Greeting) -> Result<Vec<Vec<u8>>> {
    line.send(&greeting)?;
    line.receive().context("rank 0 did not send the other ranks' addresses")
}
