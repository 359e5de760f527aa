//! The same stream without a port: a `recv` for each datagram, and on a GPU a `cudaMemcpyAsync`.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use genever_kernels::Stream;
use genever_packets::{PortOptions, Space};
use genever_telemetry::Counter;
use rustix::net::sockopt;

use super::flow::{Flow, Pace, Totals, wait_for};
use super::{LOOPBACK, Packets, in_threads, side_by_side};

/// A socket and its thread's count, on a cache line of its own.
#[repr(align(128))]
struct Receiver {
    socket: UdpSocket,
    received: Counter,
}

/// Returns how many datagrams a second as many threads take as the port has queues. Each has a port's socket
/// buffer and number of slots.
pub fn per_second(bench: &Packets, space: &Space, bytes: usize) -> Result<f64> {
    let PortOptions { socket_bytes, slots, .. } = PortOptions::default();
    let receivers = (0..bench.queues).map(|_| Receiver::new(socket_bytes));
    let receivers = receivers.collect::<Result<Vec<_>>>()?;
    let granted = sockopt::socket_recv_buffer_size(&receivers[0].socket)? / 2;
    let pace = Pace::lossless(bytes, granted, slots);
    let has_ended = AtomicBool::new(false);

    let receive = |receiver: &Receiver| match space.context() {
        Some(context) => {
            receiver.upload(space, &Stream::new(context)?, bytes, slots as usize, &has_ended)
        }
        None => receiver.check(bytes, &has_ended),
    };
    let send = || {
        // The first datagram shows that a receiver has its memory.
        let flows = in_threads(receivers.iter().enumerate(), |(id, receiver)| {
            let mut flow = Flow::new(id, receiver.socket.local_addr()?, bytes)?;
            flow.send(1)?;
            wait_for(1, || receiver.received.get())?;
            Ok(flow)
        })?;
        let start = Instant::now();
        let sent = in_threads(flows.into_iter().zip(&receivers), |(mut flow, receiver)| {
            flow.run(pace, bench.time(), || receiver.received.get() - 1)?;
            Ok(flow.sent.packets - 1)
        })?;
        Ok(sent.iter().sum::<u64>() as f64 / start.elapsed().as_secs_f64())
    };
    let stop = || has_ended.store(true, Ordering::Relaxed);
    Ok(side_by_side(|| in_threads(&receivers, receive), send, stop)?.1)
}

impl Receiver {
    fn new(socket_bytes: usize) -> Result<Self> {
        let socket = UdpSocket::bind(LOOPBACK)?;
        socket.set_read_timeout(Some(Duration::from_millis(20)))?;
        sockopt::set_socket_recv_buffer_size_force(&socket, socket_bytes)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, socket_bytes))?;
        Ok(Self { socket, received: Counter::default() })
    }

    /// Returns the next datagram's length, or `None` after the end. A receiver that fails ends early, which its
    /// sender then reports.
    fn next(&self, buffer: &mut [u8], has_ended: &AtomicBool) -> Option<usize> {
        while !has_ended.load(Ordering::Relaxed) {
            match self.socket.recv(buffer).map_err(|error| error.kind()) {
                Ok(length) => {
                    self.received.add(1);
                    return Some(length);
                }
                Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(_) => break,
            }
        }
        None
    }

    fn check(&self, bytes: usize, has_ended: &AtomicBool) -> Result<()> {
        let (mut buffer, mut totals) = (vec![0; bytes + 1], Totals::default());
        while let Some(length) = self.next(&mut buffer, has_ended) {
            totals.check(&buffer[..length], bytes);
        }
        ensure!(totals.wrong == 0, "a plain socket received {} wrong datagrams", totals.wrong);
        Ok(())
    }

    /// Receives into a pinned ring, and waits for the copies once in each lap.
    fn upload(
        &self,
        space: &Space,
        stream: &Stream,
        bytes: usize,
        slots: usize,
        has_ended: &AtomicBool,
    ) -> Result<()> {
        let stride = bytes.next_multiple_of(64);
        let pinned = space.allocate_pinned(slots * stride)?;
        let on_gpu = space.allocate_private(slots * stride)?;
        while !has_ended.load(Ordering::Relaxed) {
            let lap = (0..slots).map_while(|slot| {
                let offset = (slot * stride) as u64;
                let source = pinned.address() + offset;
                // SAFETY: the slot lies in the pinned buffer, and its last copy has ended.
                let buffer = unsafe { std::slice::from_raw_parts_mut(source as *mut u8, bytes) };
                Some((source, on_gpu.address() + offset, self.next(buffer, has_ended)?))
            });
            // SAFETY: the slots lie in the buffers, and the stream is waited for before those are dropped.
            let started = unsafe { stream.start_copies(lap) };
            stream.wait().and(started)?;
        }
        Ok(())
    }
}
