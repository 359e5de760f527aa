//! The bootstrap of a benchmark: exchanging the ranks' handles, over a child's standard streams or
//! over TCP.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The limit on one line of JSON, far above what the handles of the largest job need.
const MAX_LINE_BYTES: u64 = 4 << 20;
/// How long a [`Hello`] may take once its first byte has arrived.
const HELLO_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(20);

/// A connection to another rank that carries lines of JSON.
pub struct JsonStream(BufReader<Box<dyn Read>>, Box<dyn Write>);

impl JsonStream {
    pub fn new(input: impl Read + 'static, output: impl Write + 'static) -> Self {
        Self(BufReader::new(Box::new(input)), Box::new(output))
    }

    fn over(stream: TcpStream, timeout: Duration) -> Result<Self> {
        stream.set_read_timeout(Some(timeout))?;
        Ok(Self::new(stream.try_clone()?, stream))
    }

    /// Waits for the other end's [`Hello`].
    pub fn read_hello(mut self) -> Result<(Self, Hello)> {
        let hello = self.receive().context("a rank did not introduce itself")?;
        Ok((self, hello))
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

/// A rank's first message to rank 0: its rank, the number of ranks that it expects, and its handle.
pub type Hello = (usize, usize, Vec<u8>);

/// Listens at `root`, and yields each rank that connects until `timeout` has passed. Any other
/// connection, such as a port check, is ignored.
///
/// A host name may resolve to loopback here and to another address elsewhere, so in that case this
/// listens on all interfaces. With `has_remote_ranks`, it does so for any loopback address.
pub fn accept(
    root: &str,
    has_remote_ranks: bool,
    timeout: Duration,
) -> Result<impl Iterator<Item = Result<(JsonStream, Hello)>>> {
    let is_host_name = root.parse::<SocketAddr>().is_err() && !root.starts_with("localhost:");
    let has_remote_ranks = has_remote_ranks || is_host_name;
    let widen = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) if has_remote_ranks && ip.is_loopback() => {
            (Ipv4Addr::UNSPECIFIED, address.port()).into()
        }
        _ => address,
    };
    let addresses = root.to_socket_addrs().map(|all| all.map(widen).collect::<Vec<_>>());
    let listener = addresses.and_then(|addresses| TcpListener::bind(&addresses[..]));
    let listener = listener.with_context(|| format!("listening on --root {root}"))?;
    listener.set_nonblocking(true)?;
    let start = Instant::now();
    let mut pending = Vec::new();
    Ok(std::iter::from_fn(move || {
        while start.elapsed() < timeout {
            pending.extend(listener.accept().map(|(stream, _)| stream));
            let Some(place) = pending.iter().position(is_readable) else {
                std::thread::sleep(RETRY);
                continue;
            };
            let stream = JsonStream::over(pending.swap_remove(place), HELLO_TIMEOUT);
            match stream.and_then(JsonStream::read_hello) {
                Ok(connection) => return Some(Ok(connection)),
                Err(error) => tracing::info!("a connection to --root is passed over: {error:#}"),
            }
        }
        None
    }))
}

/// Returns true if a read would not block.
fn is_readable(stream: &TcpStream) -> bool {
    let peeked = rustix::net::recv(stream, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
    peeked != Err(Errno::AGAIN)
}

pub fn connect(root: &str, timeout: Duration) -> Result<JsonStream> {
    let start = Instant::now();
    loop {
        match TcpStream::connect(root) {
            Ok(stream) => return JsonStream::over(stream, timeout),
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
pub fn exchange_as_root(
    own: Vec<u8>,
    ranks: usize,
    mut connections: impl Iterator<Item = Result<(JsonStream, Hello)>>,
) -> Result<Vec<Vec<u8>>> {
    let mut handles = vec![Vec::new(); ranks];
    handles[0] = own;
    let mut streams = Vec::new();
    while let Some(missing) = handles.iter().position(Vec::is_empty) {
        let (stream, (rank, their_ranks, handle)) = connections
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
        streams.push(stream);
    }
    streams.iter_mut().try_for_each(|stream| stream.send(&handles))?;
    Ok(handles)
}

/// Any other rank's side: sends its handle to rank 0, and returns all handles.
pub fn exchange_with_root(mut stream: JsonStream, hello: Hello) -> Result<Vec<Vec<u8>>> {
    stream.send(&hello)?;
    stream.receive().context("rank 0 did not send the other ranks' addresses")
}
