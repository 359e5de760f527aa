//! The figures of `docs/paths.md`. Only a failed operation fails it.

use std::time::{Duration, Instant};

use genever_harness::tables::{
    Contexts, Group, Kind, Net, NetTable, Rank, Request, Table, Wqe, log,
};

use crate::fabric::{Wire, join, new_job, on_a_fabric};

const MBPS: u32 = 1000;
const LONG: usize = 4 << 20;
const SHORT: usize = 4 << 10;
const DURATION: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug)]
enum Transfer {
    Put,
    Get,
    Message,
}

/// Gives `work` a function that moves `length` bytes between the two ranks. It returns false at both ranks once
/// rank 0 has passed it false.
fn with_transfers(
    rank: &Rank,
    transfer: Transfer,
    length: usize,
    work: impl FnOnce(&mut dyn FnMut(bool) -> bool),
) {
    if let Transfer::Message = transfer {
        let net = Net::new(rank, NetTable::V12);
        net.expect_faults();
        let (sender, receiver) = net.ring();
        let (there, back) = if rank.me == 0 { (&sender, &receiver) } else { (&receiver, &sender) };
        let (payload, answer) =
            (there.buffer(Kind::Heap, &vec![0; length]), back.buffer(Kind::Heap, &[0]));
        let last = (rank.me == 0).then(|| there.buffer(Kind::Heap, &[0]));
        return work(&mut |goes_on| match &last {
            Some(last) => {
                let sent = there.send(if goes_on { &payload } else { last }, 0);
                Request::wait_all([sent, back.receive(&answer)]);
                goes_on
            }
            None => {
                let sizes = there.receive(&payload).wait().unwrap();
                back.send(&answer, 0).wait().unwrap();
                sizes == [length]
            }
        });
    }
    let group = Group::connect(rank, Table::LATEST);
    group.expect_faults();
    let (contexts, window) = (Contexts::small(&group), group.window(length));
    let gin = contexts.gin(0);
    let wqe = if let Transfer::Get = transfer { Wqe::read } else { Wqe::write };
    work(&mut |goes_on| {
        if rank.me == 0 && goes_on {
            gin.queue(1).post(&[wqe(window.local(0), window.remote(1, 0), length)]);
            gin.flush();
            return true;
        }
        rank.barrier();
        false
    });
}

/// `rates` are those of the wires in Mb/s. The time counts from the first transfer, before any measurement.
fn bandwidth<const N: usize>(transfer: Transfer, rates: [u32; N]) {
    on_a_fabric(new_job(2), |rank| {
        let wires = join(rank, std::array::from_fn::<_, N, _>(|index| index));
        wires.iter().zip(rates).for_each(|(wire, rate)| wire.shape(rate));
        with_transfers(rank, transfer, LONG, |step| {
            let (start, mut count) = (Instant::now(), 0);
            while step(start.elapsed() < DURATION) {
                count += 1;
            }
            let mbps = (8 * LONG * count) as f64 / start.elapsed().as_secs_f64() / 1e6;
            rank.announce(&format!("{transfer:?} over {rates:?} Mb/s: {mbps:.0} Mb/s"));
        });
        log::take_warnings();
    });
}

/// Prints the longest wait for a short transfer, while `actor` cuts and restores its first wire a few times.
fn resumption(transfer: Transfer, actor: usize, (fault, cut): (&str, fn(&Wire))) {
    on_a_fabric(new_job(2), |rank| {
        let wires = join(rank, [0, 1]);
        with_transfers(rank, transfer, SHORT, |step| {
            std::thread::scope(|scope| {
                // The pauses outlast the time for which a path that has failed is left alone.
                let faults = scope.spawn(|| {
                    for pause in [700, 3100, 4200] {
                        std::thread::sleep(Duration::from_millis(pause));
                        if rank.me == actor {
                            cut(&wires[0]);
                        }
                        std::thread::sleep(Duration::from_secs(2));
                        if rank.me == actor {
                            wires[0].restore();
                        }
                    }
                });
                let (mut last, mut waits) = (Instant::now(), Vec::new());
                while step(!faults.is_finished()) {
                    waits.push(std::mem::replace(&mut last, Instant::now()).elapsed().as_millis());
                }
                waits.sort_unstable_by(|a, b| b.cmp(a));
                waits.truncate(3);
                rank.announce(&format!(
                    "{transfer:?}, 3 x {fault} at rank {actor}: longest waits {waits:?} ms"
                ));
            });
        });
        log::take_warnings();
    });
}

#[test]
#[ignore = "it is a benchmark"]
fn bandwidths() {
    for transfer in [Transfer::Put, Transfer::Get, Transfer::Message] {
        bandwidth(transfer, [MBPS]);
        for rates in [[MBPS, MBPS], [MBPS, MBPS / 50], [MBPS / 50, MBPS]] {
            bandwidth(transfer, rates);
        }
    }
}

#[test]
#[ignore = "it is a benchmark"]
fn resume_times() {
    for transfer in [Transfer::Put, Transfer::Message] {
        resumption(transfer, 0, ("lost carrier", Wire::unplug));
        resumption(transfer, 1, ("lost carrier", Wire::unplug));
        resumption(transfer, 1, ("silent loss", Wire::silence));
    }
}
