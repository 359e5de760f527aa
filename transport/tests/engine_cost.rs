//! What 8-byte puts cost the CPU's engine, on host memory over `local`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use genever_transport::{Group, LinkChoice, Poster, QueueOptions, Settings, Space};

const CONTEXTS: usize = 64;
/// In a row on one context.
const BURST: usize = 32;
const BYTES: usize = 8 * CONTEXTS * BURST;
const ENGINE: &str = "genever-engine";
const POSTER: &str = "poster";

/// By the engine's thread and the one that posts.
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut name = [0u8; 16];
        // SAFETY: a thread's name has at most 16 bytes.
        unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
        if [ENGINE, POSTER].iter().any(|ours| name.starts_with(ours.as_bytes())) {
            ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// With this, rank 0 puts to a rank for so many rounds.
type Put<'a> = &'a dyn Fn(usize, usize);

/// Plays one of two ranks, which meet over `other`. Rank 0's `work` must put to both.
fn play(rank: usize, mut other: &UnixStream, work: impl Fn(Put)) {
    let settings = Settings { link: LinkChoice::Local, ..Settings::default() };
    let source: Vec<_> = (0..BYTES).map(|at| (at % 251) as u8 + 1).collect();
    let all_gather = |mine: &[u8]| {
        let mut both = [mine.to_vec(), mine.to_vec()];
        other.set_read_timeout(Some(settings.timeout)).unwrap();
        other.write_all(mine).and_then(|()| other.read_exact(&mut both[1 - rank])).unwrap();
        Ok(both.concat())
    };
    let group = Group::join(rank, &Space::host(), &settings, all_gather, &|| false).unwrap();
    let memory = group.allocate_window(2 * BYTES).unwrap();
    memory.memory().write(0, &source).unwrap();
    let poster =
        Poster::new(&group, &QueueOptions { contexts: CONTEXTS, ..Default::default() }).unwrap();
    let at = |offset: usize| memory.window().at(offset as u64);
    work(&|peer, rounds| {
        for slot in (0..rounds).flat_map(|_| 0..CONTEXTS * BURST) {
            poster.put(slot / BURST, peer, (at(8 * slot), at(BYTES + 8 * slot), 8), None).unwrap();
        }
        (0..CONTEXTS)
            .for_each(|context| poster.wait(poster.flush(context, peer).unwrap()).unwrap());
    });
    group.all_gather("ending", ()).unwrap();
    let mut arrived = vec![0; BYTES];
    memory.memory().read(BYTES, &mut arrived).unwrap();
    assert!(arrived == source, "rank {rank} has wrong bytes");
}

/// Both ranks are in this process, and share its engine.
#[test]
fn puts_allocate_nothing() {
    let work = |put: Put| {
        // The first put to a peer opens a connection.
        (0..2).for_each(|peer| put(peer, 1));
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        (0..2).for_each(|peer| put(peer, 20));
        assert!(before > 0);
        assert_eq!(ALLOCATIONS.load(Ordering::Relaxed), before);
    };
    let (first, second) = UnixStream::pair().unwrap();
    std::thread::scope(|scope| {
        let poster = std::thread::Builder::new().name(POSTER.to_owned());
        poster.spawn_scoped(scope, || play(0, &first, work)).unwrap();
        play(1, &second, |_| ());
    });
}

fn engine_nanoseconds(process: u32) -> u64 {
    let read = |task: &std::fs::DirEntry, file| std::fs::read_to_string(task.path().join(file));
    let mut tasks = std::fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten();
    let engine =
        tasks.find(|task| read(task, "comm").is_ok_and(|name| name.trim() == ENGINE)).unwrap();
    read(&engine, "schedstat").unwrap().split(' ').next().unwrap().parse().unwrap()
}

/// Rank 1 is a second process, with an engine of its own.
#[test]
#[ignore = "a benchmark: see docs/performance.md"]
fn figures() {
    const ROUNDS: usize = 200;
    const IS_PEER: &str = "ENGINE_COST_PEER";
    if std::env::var_os(IS_PEER).is_some() {
        let first = std::io::stdin().as_fd().try_clone_to_owned().unwrap();
        return play(1, &first.into(), |_| ());
    }
    let (first, second) = UnixStream::pair().unwrap();
    let mut peer = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "figures", "--ignored", "--nocapture"])
        .env(IS_PEER, "1")
        .stdin(OwnedFd::from(second))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let now = || [std::process::id(), peer.id()].map(engine_nanoseconds);
    play(0, &first, |put| {
        let cases: [&[_]; 2] = [&["to itself"], &["to another rank", "from another rank"]];
        for (target, names) in cases.into_iter().enumerate() {
            let runs = [(); 21].map(|()| (now(), put(target, ROUNDS), now()));
            for (rank, name) in names.iter().enumerate() {
                let mut times = runs.map(|(before, (), after)| after[rank] - before[rank]);
                times.sort();
                let each = times[times.len() / 2] as f64 / (ROUNDS * CONTEXTS * BURST) as f64;
                println!("{name}: {each:.1} ns a put, {:.1} M a second", 1e3 / each);
            }
        }
    });
    assert!(peer.wait().unwrap().success());
}
