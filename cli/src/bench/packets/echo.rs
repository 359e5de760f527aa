//! An ordinary UDP client's round trip to an echo.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use genever_kernels::port::traffic::Launcher;
use genever_packets::{Port, PortOptions, Space};

use super::{LOOPBACK, STALL_TIMEOUT, side_by_side};

const BYTES: usize = 64;
/// These first round trips also wait for the echo to start, and do not count.
const WARM_UP: usize = 3;

/// Returns the median round trip in microseconds.
fn client(to: SocketAddr, time: Duration) -> Result<f64> {
    let socket = UdpSocket::bind(LOOPBACK)?;
    socket.connect(to)?;
    socket.set_read_timeout(Some(STALL_TIMEOUT))?;
    let (mut request, mut reply) = ([0; BYTES], [0; BYTES + 1]);
    let mut round_trip = || {
        fastrand::fill(&mut request);
        let start = Instant::now();
        socket.send(&request)?;
        let length = socket.recv(&mut reply).context("waiting for the echo")?;
        let time = start.elapsed();
        ensure!(reply[..length] == request, "the echo differs from what was sent");
        Ok(time)
    };
    (0..WARM_UP).try_for_each(|_| round_trip().map(drop))?;
    let (start, mut times) = (Instant::now(), vec![round_trip()?]);
    while start.elapsed() < time {
        times.push(round_trip()?);
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1e6)
}

/// The echo is a kernel, or on host memory a thread, behind a port.
pub fn through_port(space: &Space, time: Duration) -> Result<f64> {
    let mut options = PortOptions::udp(LOOPBACK);
    options.send_slots = 64;
    // One datagram at a time needs no more, whatever the system's limit is.
    options.socket_bytes = 64 << 10;
    let port = Port::open(space, &options)?;
    let echo = || {
        if let Some(context) = space.context() {
            let launcher = Launcher::new(context)?;
            // SAFETY: the launcher waits for the kernel, and is dropped before the port.
            unsafe { launcher.echo(&port.device_handle()?)? };
            return Ok(launcher.finish()?);
        }
        let queue = port.queue(0)?;
        while let Some(batch) = queue.receive(1, 64, Duration::MAX)? {
            for packet in batch.iter() {
                queue
                    .send_to(packet.source().context("a datagram has a source")?, packet.bytes())?;
            }
        }
        Ok(())
    };
    let address = port.address().context("the port has no address")?;
    let ran = side_by_side(echo, || client(address, time), || port.abort());
    port.check()?;
    Ok(ran?.1)
}

/// The echo is a thread that polls a socket, as a port's does while it is busy.
pub fn through_socket(time: Duration) -> Result<f64> {
    let socket = UdpSocket::bind(LOOPBACK)?;
    socket.set_nonblocking(true)?;
    let has_ended = AtomicBool::new(false);
    let echo = || {
        let mut buffer = [0; BYTES];
        while !has_ended.load(Ordering::Relaxed) {
            match socket.recv_from(&mut buffer) {
                Ok((length, source)) => _ = socket.send_to(&buffer[..length], source)?,
                Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::yield_now(),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    };
    let stop = || has_ended.store(true, Ordering::Relaxed);
    Ok(side_by_side(echo, || client(socket.local_addr()?, time), stop)?.1)
}
