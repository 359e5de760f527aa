//! What 8-byte puts cost the CPU's engine, on host memory over `local`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Barrier, Mutex};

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

/// Makes two ranks that share one engine. `work` gets a function with which rank 0 puts to a rank for so
/// many rounds, and must use it toward both.
fn with_puts(work: impl Fn(&dyn Fn(usize, usize)) + Sync) {
    let (handles, both) = (Mutex::new([Vec::new(), Vec::new()]), Barrier::new(2));
    let settings = Settings { link: LinkChoice::Local, ..Settings::default() };
    let source: Vec<_> = (0..BYTES).map(|at| (at % 251) as u8 + 1).collect();
    let play = |rank: usize| {
        let all_gather = |mine: &[u8]| {
            handles.lock().unwrap()[rank] = mine.to_vec();
            both.wait();
            Ok(handles.lock().unwrap().concat())
        };
        let group = Group::join(rank, &Space::host(), &settings, all_gather, &|| false).unwrap();
        let memory = group.allocate_window(2 * BYTES).unwrap();
        memory.memory().write(0, &source).unwrap();
        let poster =
            Poster::new(&group, &QueueOptions { contexts: CONTEXTS, ..Default::default() })
                .unwrap();
        let at = |offset: usize| memory.window().at(offset as u64);
        let put = |peer: usize, rounds: usize| {
            for slot in (0..rounds).flat_map(|_| 0..CONTEXTS * BURST) {
                poster
                    .put(slot / BURST, peer, (at(8 * slot), at(BYTES + 8 * slot), 8), None)
                    .unwrap();
            }
            (0..CONTEXTS)
                .for_each(|context| poster.wait(poster.flush(context, peer).unwrap()).unwrap());
        };
        if rank == 0 {
            work(&put);
        }
        group.all_gather("ending", ()).unwrap();
        let mut arrived = vec![0; BYTES];
        memory.memory().read(BYTES, &mut arrived).unwrap();
        assert!(arrived == source, "rank {rank} has wrong bytes");
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new()
            .name(POSTER.to_owned())
            .spawn_scoped(scope, || play(0))
            .unwrap();
        play(1);
    });
}

#[test]
fn puts_allocate_nothing() {
    with_puts(|put| {
        // The first put to a peer opens a connection.
        (0..2).for_each(|peer| put(peer, 1));
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        (0..2).for_each(|peer| put(peer, 20));
        assert!(before > 0);
        assert_eq!(ALLOCATIONS.load(Ordering::Relaxed), before);
    });
}

fn engine_nanoseconds() -> u64 {
    let read = |task: &std::fs::DirEntry, file| std::fs::read_to_string(task.path().join(file));
    let mut tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let engine =
        tasks.find(|task| read(task, "comm").is_ok_and(|name| name.trim() == ENGINE)).unwrap();
    read(&engine, "schedstat").unwrap().split(' ').next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "a benchmark: see docs/performance.md"]
fn figures() {
    const ROUNDS: usize = 200;
    with_puts(|put| {
        for (peer, name) in ["itself", "another rank"].into_iter().enumerate() {
            let mut times = [0; 21].map(|_| {
                let before = engine_nanoseconds();
                put(peer, ROUNDS);
                engine_nanoseconds() - before
            });
            times.sort();
            let each = times[times.len() / 2] as f64 / (ROUNDS * CONTEXTS * BURST) as f64;
            println!("to {name}: {each:.1} ns a put, {:.1} M a second", 1e3 / each);
        }
    });
}
