//! What messages and puts cost on the wire: packets and connections.

use std::os::fd::AsRawFd;
use std::time::Duration;

use genever_harness::tables::{
    Contexts, Group, Job, Kind, Net, NetTable, Table, Wqe, log, pattern,
};

use crate::scenarios::pass_message;
use crate::sockets;

/// The segments without data that this process has sent.
fn bare_acks() -> u32 {
    let count = |socket: socket2::Socket| {
        // SAFETY: any bytes make a `tcp_info`, and the room has the stated size.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (room, mut size) = ((&raw mut info).cast(), size_of_val(&info) as _);
            let (socket, level) = (socket.as_raw_fd(), libc::IPPROTO_TCP);
            assert_eq!(libc::getsockopt(socket, level, libc::TCP_INFO, room, &mut size), 0);
            info
        };
        info.tcpi_segs_out - info.tcpi_data_segs_out
    };
    sockets::connections().into_iter().map(count).sum()
}

#[test]
fn short_net_messages_share_acks_from_the_start_and_after_a_pause() {
    const BATCH: u32 = 16;
    Job::new(1).on("tcp").run(|rank| {
        let net = Net::new(rank, NetTable::V12);
        let ring = net.ring();
        let pass = || pass_message(rank, &ring, Kind::Heap, 8);
        let batch = |_| {
            let before = bare_acks();
            (0..BATCH).for_each(|_| pass());
            bare_acks() - before
        };
        for _ in 0..3 {
            // A busy host lets delayed ACKs fall due, so the best batch counts.
            let fewest = (0..20).map(batch).min().unwrap();
            assert!((1..=BATCH * 3 / 4).contains(&fewest), "{fewest} ACKs for {BATCH} messages");
            // An odd number of messages leaves a delayed ACK pending, which the sleep lets expire.
            pass();
            std::thread::sleep(Duration::from_millis(250));
        }
    });
}

/// The rank is bound to one core, as `mpirun` would bind it.
#[test]
fn a_rank_on_one_core_stripes_net_messages_only_if_told() {
    for (setting, streams) in [("", 1), ("3", 3)] {
        Job::new(1).on("tcp").env("GENEVER_TCP_STREAMS", setting).run(|rank| {
            // SAFETY: no bits are a valid set, which has the stated size.
            unsafe {
                let mut cores: libc::cpu_set_t = std::mem::zeroed();
                libc::CPU_SET(libc::sched_getcpu() as usize, &mut cores);
                assert_eq!(libc::sched_setaffinity(0, size_of_val(&cores), &cores), 0);
            }
            let (net, unrelated) = (Net::new(rank, NetTable::V12), sockets::connections().len());
            let ring = net.ring();
            pass_message(rank, &ring, Kind::Heap, 600_000);
            assert_eq!(sockets::connections().len() - unrelated, 2 * streams);
            let explains = |note: &String| note.contains("1 of 4 streams, for lack of cores");
            assert_eq!(log::take_notes().iter().any(explains), setting.is_empty());
        });
    }
}

#[test]
fn a_long_put_is_striped_over_two_connections_unless_told() {
    const LENGTH: usize = 4 << 20;
    for (setting, streams) in [("", 2), ("5", 5)] {
        Job::new(2).on("tcp").env("GENEVER_TCP_STREAMS", setting).run(|rank| {
            let group = Group::connect(rank, Table::LATEST);
            let (contexts, window) = (Contexts::small(&group), group.window_in(Kind::Heap, LENGTH));
            let (gin, unrelated) = (contexts.gin(0), sockets::connections().len());
            rank.barrier();
            if rank.me == 0 {
                window.write(0, &pattern(&[], LENGTH));
                let put = Wqe::write(window.local(0), window.remote(1, 0), LENGTH);
                gin.queue(1).post(&[put, gin.signal_add(1, 0, 1)]);
                gin.flush();
            } else {
                gin.wait_signal(0, 1);
                window.expect(0, &pattern(&[], LENGTH));
            }
            // The signal has a connection of its own.
            assert_eq!(sockets::connections().len() - unrelated, streams + 1);
            rank.barrier();
        });
    }
}
