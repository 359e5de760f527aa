//! A stream of datagrams to a port, whose every byte a kernel or a CPU thread checks.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use genever_kernels::port::traffic::{Launcher, PacketCheck};
use genever_packets::{Port, PortOptions, Space};
use zerocopy::IntoBytes;

use super::flow::{Flow, Pace, STEP, Totals, wait_for};
use super::{LOOPBACK, Packets, in_threads, side_by_side};

/// Linux hashes flows to queues, so this many are tried to find one for each.
const MAX_FLOWS: usize = 512;

pub struct Outcome {
    pub sent: u64,
    pub received: u64,
    pub dropped: u64,
    pub wrong: u64,
    pub per_second: f64,
}

pub fn measure(bench: &Packets, space: &Space, bytes: usize) -> Result<Outcome> {
    let mut options = PortOptions::udp(LOOPBACK);
    options.queues = bench.queues.into();
    options.max_bytes = bytes as u32;
    options.gro = !bench.no_gro;
    let port = Port::open(space, &options)?;
    let mut pace = Pace::lossless(bytes, port.socket_bytes(), options.slots);
    pace.per_second = bench.gbit_s.map(|rate| rate / 8e-9 / bytes as f64 / f64::from(bench.queues));
    // With GRO, Linux counts a dropped train as one. All trains here have the same length.
    let per_drop = if options.gro { pace.train } else { 1 };
    let stream = Stream { port: &port, queues: options.queues, bytes, pace, per_drop };

    let check = || match space.context() {
        Some(_) => stream.check_in_kernel(space),
        None => stream.check_in_threads(),
    };
    let ran = side_by_side(check, || stream.send(bench.time()), || port.abort());
    port.check()?;
    let (found, (sent, per_second)) = ran?;

    let counts = port.counts();
    let dropped = counts.dropped_ring + counts.dropped_socket * per_drop;
    let unexplained = sent.packets.abs_diff(found.packets + dropped);
    let is_mixed_up = dropped + unexplained + found.wrong == 0 && found.tags != sent.tags;
    let wrong = found.wrong + unexplained + u64::from(is_mixed_up);
    Ok(Outcome { sent: sent.packets, received: found.packets, dropped, wrong, per_second })
}

struct Stream<'a> {
    port: &'a Port,
    queues: u32,
    bytes: usize,
    pace: Pace,
    per_drop: u64,
}

impl Stream<'_> {
    fn check_in_kernel(&self, space: &Space) -> Result<Totals> {
        let mut words = [0u64; 3];
        let totals = space.allocate_private(size_of_val(&words))?;
        let launcher = Launcher::new(space.context().context("there is no GPU")?)?;
        let check = PacketCheck {
            port: self.port.device_handle()?,
            totals: totals.address(),
            step: STEP,
            bytes: self.bytes as u32,
            unused: 0,
        };
        // SAFETY: the launcher waits for the kernel, and is dropped before the totals and the port.
        unsafe { launcher.check(&check)? };
        launcher.finish()?;
        totals.read(0, words.as_mut_bytes())?;
        let [packets, wrong, tags] = words;
        Ok(Totals { packets, wrong, tags })
    }

    fn check_in_threads(&self) -> Result<Totals> {
        let all = in_threads(0..self.queues, |number| {
            let (queue, mut totals) = (self.port.queue(number)?, Totals::default());
            while let Some(batch) = queue.receive(1, 256, Duration::MAX)? {
                for packet in batch.iter() {
                    // A truncated datagram has the right length in its slot, and must count as wrong.
                    totals.check(
                        if packet.is_truncated() { &[] } else { packet.bytes() },
                        self.bytes,
                    );
                }
            }
            Ok(totals)
        })?;
        Ok(all.into_iter().fold(Totals::default(), Totals::plus))
    }

    /// The datagrams that a queue has checked or dropped.
    fn done(&self, queue: u32) -> u64 {
        let counts = self.port.queue_counts(queue).unwrap_or_default();
        counts.released + counts.dropped_ring + counts.dropped_socket * self.per_drop
    }

    /// Returns all that was sent, and how many datagrams a second were checked.
    fn send(&self, time: Duration) -> Result<(Totals, f64)> {
        let (flows, probes) = self.find_flows()?;
        let before = self.port.counts().released;
        let start = Instant::now();
        let sent = in_threads(flows.into_iter().zip(0..), |(mut flow, queue)| {
            let earlier = self.done(queue);
            flow.run(self.pace, time, || self.done(queue) - earlier)?;
            Ok(flow.sent)
        })?;
        let checked = self.port.counts().released - before;
        let per_second = checked as f64 / start.elapsed().as_secs_f64();
        Ok((sent.into_iter().fold(probes, Totals::plus), per_second))
    }

    /// Sends one datagram on each of several flows, and sees which queue checks it. Returns a flow for each
    /// queue, and what the other flows have sent.
    fn find_flows(&self) -> Result<(Vec<Flow>, Totals)> {
        let address = self.port.address().context("the port has no address")?;
        let mut chosen: Vec<_> = (0..self.queues).map(|_| None).collect();
        let mut others = Totals::default();
        let done = || (0..self.queues).map(|queue| self.done(queue)).collect::<Vec<_>>();
        for id in 0.. {
            if chosen.iter().all(Option::is_some) {
                break;
            }
            ensure!(id < MAX_FLOWS, "{MAX_FLOWS} flows have not reached every queue");
            let (mut flow, before) = (Flow::new(id, address, self.bytes)?, done());
            flow.send(1)?;
            wait_for(id as u64 + 1, || self.port.counts().released)?;
            let queue = done().iter().zip(before).position(|(&now, before)| now > before);
            if let Some(other) = chosen[queue.context("no queue has the datagram")?].replace(flow) {
                others = others.plus(other.sent);
            }
        }
        Ok((chosen.into_iter().flatten().collect(), others))
    }
}
