//! What needs a host of its own: sending frames, interfaces that go down, the MTU, wildcards and idling.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use genever_harness::tables::wait_for;
use genever_packets::{Port, PortOptions};

use crate::support::{
    PATIENCE, assert_holds, bytes, client, counts_once, ip, on_two_hosts, open, refusal, take, udp,
};
use crate::watch::own_queue;

/// What `tcpdump -ddd 'ether proto 0x88b5'` prints. That type is set aside for experiments.
const EXPERIMENTAL: &str = "4,40 0 0 12,21 0 1 34997,6 0 0 262144,6 0 0 0";

fn frame(length: usize) -> Vec<u8> {
    [&[2, 0, 0, 0, 0, 3, 2, 0, 0, 0, 0, 4, 0x88, 0xb5][..], &bytes(length, length - 14)].concat()
}

fn frames_on(interface: &str, max_bytes: u32) -> Port {
    let mut options = PortOptions::frames(interface);
    options.filter = Some(EXPERIMENTAL.to_owned());
    (options.send_slots, options.max_bytes, options.promiscuous) = (4, max_bytes, true);
    open(&options)
}

/// Sets an interface up, and waits until it sends.
fn set_up(interface: &str) {
    ip(&format!("link set {interface} up"));
    let has_carrier = || {
        let shown =
            std::process::Command::new("ip").args(["link", "show", "type", "veth"]).output();
        let shown = String::from_utf8(shown.unwrap().stdout).unwrap();
        (shown.matches("state UP").count() == 3).then_some(())
    };
    wait_for("a carrier", has_carrier);
}

/// The times that the ports' threads have slept, and the nanoseconds that they have run.
fn port_threads() -> [u64; 2] {
    let mut sums = [0; 2];
    for task in std::fs::read_dir("/proc/self/task").unwrap() {
        let read =
            |name| std::fs::read_to_string(task.as_ref().unwrap().path().join(name)).unwrap();
        if read("comm") == "genever-port\n" {
            let number =
                |text: &str| text.split_whitespace().next().unwrap().parse::<u64>().unwrap();
            sums[0] += number(read("status").split_once("\nvoluntary_ctxt_switches:").unwrap().1);
            // This is the user time and the system time, in hundredths of a second.
            let stat = read("stat");
            sums[1] += stat.split(' ').skip(13).take(2).map(number).sum::<u64>() * 10_000_000;
        }
    }
    assert!(sums[0] > 0, "no port's thread has slept");
    sums
}

/// Requires the ports' threads to sleep, and returns how often they wake in a second.
fn wakeups_per_second() -> f64 {
    std::thread::sleep(Duration::from_millis(300));
    let (start, before) = (Instant::now(), port_threads());
    std::thread::sleep(Duration::from_millis(500));
    let (after, time) = (port_threads(), start.elapsed());
    assert!(Duration::from_nanos(after[1] - before[1]) < time / 10, "{before:?}, then {after:?}");
    (after[0] - before[0]) as f64 / time.as_secs_f64()
}

#[test]
fn frames_are_sent_whole_and_flagged_if_cut_and_an_outage_passes() {
    on_two_hosts(|_| {
        ip("link add near up type veth peer name far");
        assert_holds(&refusal(&PortOptions::frames("far")), "binding far failed: Network is down");
        set_up("far");
        let mut bad_jump = PortOptions::frames("far");
        bad_jump.filter = Some("1,5 0 0 9".to_owned());
        assert_holds(&refusal(&bad_jump), "Linux refuses the filter");

        let (sender, beside) = (frames_on("near", 2048), frames_on("near", 2048));
        let receiver = frames_on("far", 1000);
        let send = |bytes: &[u8]| assert!(sender.queue(0).unwrap().send_frame(bytes).unwrap());
        // The second is shorter than a header, and the third exceeds the MTU.
        [frame(60), vec![1; 5], frame(2000), frame(1000), frame(1514)]
            .iter()
            .for_each(|it| send(it));
        let batch = receiver.queue(0).unwrap().receive(3, 3, PATIENCE).unwrap().unwrap();
        let found: Vec<_> =
            batch.iter().map(|it| (it.bytes().to_vec(), it.full_length())).collect();
        let cut = frame(1514)[..1000].to_vec();
        assert_eq!(found, [(frame(60), 60), (frame(1000), 1000), (cut, 1514)]);
        drop(batch);
        assert_eq!(counts_once(&sender, |it| it.sent == 3).send_errors, 2);
        assert_eq!(beside.counts().received, 0);

        ip("link set far down");
        let error = || own_queue("far")["last_error"].as_str().unwrap().to_owned();
        wait_for("the error", || error().contains("Network is down").then_some(()));
        wakeups_per_second();
        set_up("far");
        send(&frame(61));
        assert_eq!(take(&receiver, 1), [frame(61)]);
    });
}

#[test]
fn datagrams_above_the_mtu_are_sent_singly() {
    on_two_hosts(|_| {
        ip("link set lo mtu 1500");
        let mut options = udp("[::1]:0");
        options.send_slots = 32;
        let (sender, receiver) = (open(&options), open(&options));
        let all: Vec<_> = (0..20).map(|number| bytes(number, 2000)).collect();
        for bytes in &all {
            assert!(sender.queue(0).unwrap().send_to(receiver.address().unwrap(), bytes).unwrap());
        }
        assert_eq!(take(&receiver, 20), all);
    });
}

#[test]
fn a_port_binds_only_its_address() {
    on_two_hosts(|_| {
        let _ports = [open(&udp("[::]:5000")), open(&udp("127.0.0.1:5001"))];
        for free in ["0.0.0.0:5000", "192.0.2.1:5001", "[::1]:5001"] {
            UdpSocket::bind(free).unwrap();
        }
        assert_holds(&refusal(&udp("192.0.2.2:5000")), "`ip address` lists");
        assert_holds(&refusal(&udp("239.1.2.3:5000")), "name an interface");
    });
}

#[test]
fn an_idle_port_sleeps() {
    on_two_hosts(|_| {
        let mut options = udp("127.0.0.1:0");
        for (send_slots, most) in [(0, 0.0), (4, 260.0)] {
            options.send_slots = send_slots;
            let port = open(&options);
            client(&port).send(b"wake").unwrap();
            assert_eq!(take(&port, 1), [b"wake"]);
            counts_once(&port, |it| it.released == 1);
            let wakeups = wakeups_per_second();
            assert!(wakeups <= most, "{wakeups} a second with {send_slots} send slots");
        }
    });
}
