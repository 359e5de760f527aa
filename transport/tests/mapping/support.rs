//! Connecting a rank, storing to its peers, and reading its log.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use genever_harness::tables::{Job, Rank};
use genever_transport::{Buffer, Group, Handle, Listener, Settings, Space, Window, devices};

pub const NOBODY: [usize; 0] = [];

/// The log's lines, each with whether it is a warning.
static LINES: Mutex<Vec<(bool, String)>> = Mutex::new(Vec::new());

pub fn job(ranks: usize) -> Job {
    Job::new(ranks).env("GENEVER_ADDS", "auto").env("GENEVER_TIMEOUT", "60")
}

/// Returns the settings of the environment, with the letter of `hosts` at this rank as the host id.
pub fn on_host(rank: &Rank, hosts: &str) -> Settings {
    Settings::from_environment().unwrap().with_host_id(&hosts[rank.me..=rank.me])
}

pub fn connect(rank: &Rank, settings: &Settings) -> Group {
    connect_across(rank, settings, |_| 0)
}

/// Connects as if each rank were on the `machine` that the function returns.
pub fn connect_across(rank: &Rank, settings: &Settings, machine: fn(usize) -> usize) -> Group {
    genever_telemetry::logging::install(|line| {
        eprintln!("{}", line.text);
        LINES.lock().unwrap().push((line.is_warning, line.text.to_owned()));
    });
    let listener = Listener::new(&devices(settings).unwrap()[0]).unwrap();
    let read = |(peer, bytes): (usize, &Vec<u8>)| {
        let handle = Handle::from_bytes(bytes).unwrap();
        if machine(peer) == machine(rank.me) { handle } else { handle.as_if_remote() }
    };
    let all = rank.all_gather(&listener.handle().to_bytes());
    let handles: Vec<_> = all.iter().enumerate().map(read).collect();
    let space = Space::current(settings).unwrap();
    Group::connect(listener, &handles, rank.me, &space, settings, &|| false).unwrap()
}

pub fn hosts(group: &Group) -> Vec<usize> {
    group.locations().iter().map(|location| location.host).collect()
}

pub fn barrier(group: &Group) {
    group.all_gather("a barrier of the test", ()).unwrap();
}

/// Returns the other ranks for which `is_listed` holds.
pub fn others(group: &Group, is_listed: impl Fn(usize) -> bool) -> Vec<usize> {
    (0..group.ranks()).filter(|&peer| peer != group.rank() && is_listed(peer)).collect()
}

pub fn mapped(group: &Group, window: &Window) -> Vec<usize> {
    others(group, |peer| group.store_address(window, peer).is_some())
}

pub fn word(memory: &Buffer, index: usize) -> u64 {
    let mut bytes = [0; 8];
    memory.read(8 * index, &mut bytes).unwrap();
    u64::from_ne_bytes(bytes)
}

/// Maps a new window, and stores to every other rank that has an address. Checks that the stores of exactly
/// those ranks arrive here, and returns them.
pub fn exchange_stores(group: &Group) -> Vec<usize> {
    let (rank, owned) = (group.rank(), group.allocate_window(8 * group.ranks()).unwrap());
    let (window, memory) = (owned.window(), owned.memory());
    assert_eq!(mapped(group, window), NOBODY);
    group.map_window(window).unwrap();
    assert_eq!(group.store_address(window, rank), Some(memory.address()));
    let (peers, value) = (mapped(group, window), |from, to| (1000 + 100 * from + to) as u64);
    for &peer in &peers {
        let address = group.store_address(window, peer).unwrap() + 8 * rank as u64;
        // SAFETY: the word lies in the peer's part, and the CPU can reach the emulated GPU's memory.
        unsafe { AtomicU64::from_ptr(address as *mut u64) }
            .store(value(rank, peer), Ordering::Release);
    }
    barrier(group);
    for peer in 0..group.ranks() {
        let expected = if peers.contains(&peer) { value(peer, rank) } else { 0 };
        assert_eq!(word(memory, peer), expected, "the word of rank {peer}");
    }
    peers
}

pub fn warnings() -> Vec<String> {
    let lines = LINES.lock().unwrap();
    // An emulated kernel is a thread, which starts late on a busy host.
    let counts =
        |(is_warning, text): &&(bool, String)| *is_warning && !text.contains("cannot start");
    lines.iter().filter(counts).map(|(_, text)| text.clone()).collect()
}

/// Asserts that the log gives `cause` as a reason why `peer` is not mapped.
#[track_caller]
pub fn expect_unmapped(peer: usize, cause: &str) {
    let (lines, start) = (LINES.lock().unwrap(), format!("memory of rank {peer} is not mapped"));
    let fits = |(is_warning, text): &(bool, String)| {
        !is_warning && text.starts_with(&start) && text.contains(cause)
    };
    assert!(lines.iter().any(fits), "no line about rank {peer} holds {cause:?}");
}

/// Sets a variable of the emulated GPU in this rank alone.
pub fn set_variable(name: &str, value: &str) {
    // SAFETY: a rank calls this before it connects, while no other thread reads the environment.
    unsafe { std::env::set_var(name, value) };
}
