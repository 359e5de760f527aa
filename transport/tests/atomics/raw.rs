//! The WQEs of NVSHMEM, on raw queues.

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use genever_harness::tables::{Hold, Job, Rank, linger, pattern, wait_until};
use genever_kernels::engine;
use genever_transport::{Buffer, Group, RawOptions, RawQueues, Window};

use crate::connect;
use crate::groups::{barrier, word};
use crate::ibgda::{Amo, At, Queue, Wqe};

const HEAP_BYTES: usize = 8192;

/// A window that starts at another offset of its memory on each rank, and short queues.
struct Heap {
    queues: RawQueues,
    window: Window,
    memory: Buffer,
    start: usize,
    /// By rank, as they have told each other.
    addresses: Vec<u64>,
    group: Group,
}

impl Heap {
    fn new(rank: &Rank, contexts: usize) -> Self {
        let group = connect(rank);
        let (memory, start) =
            (group.space().allocate(2 * HEAP_BYTES).unwrap(), 512 * (1 + rank.me));
        let address = memory.address() + start as u64;
        // SAFETY: the memory is dropped after the window.
        let window = unsafe { group.register(address, HEAP_BYTES as u64, memory.kind()) }.unwrap();
        let addresses = group.all_gather("addresses", address).unwrap();
        assert!((0..rank.count).all(|peer| window.origin(peer) == Some(addresses[peer])));
        let mut options = RawOptions::default();
        (options.contexts, options.depth, options.result_bytes) = (contexts, 16, 512);
        let queues = RawQueues::new(&group, &options).unwrap();
        Self { queues, window, memory, start, addresses, group }
    }

    fn queue(&self, context: usize, peer: usize) -> Queue {
        Queue::new(self.queues.queue(context, peer).unwrap())
    }

    fn at(&self, rank: usize, offset: usize) -> At {
        (self.window.key(), self.addresses[rank] + offset as u64)
    }

    fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.memory.read(self.start + offset, &mut bytes).unwrap();
        bytes
    }
}

fn job(ranks: usize) -> Job {
    Job::new(ranks).on_any(&["local", "tcp", "verbs"])
}

/// Runs `scenario` while no engine kernel can start.
fn without_kernels(scenario: fn(&Rank, &Heap)) {
    job(2).on_a_gpu().env("EMULATED_CUDA_HOLD", Hold::folder()).run(|rank| {
        let heap = Heap::new(rank, 8);
        let _hold = Hold::own_kernels();
        scenario(rank, &heap);
    });
}

fn with_heap(scenario: fn(&Rank, &Heap)) {
    job(2).run(|rank| scenario(rank, &Heap::new(rank, 8)));
}

/// Applies every atomic to a word of the next rank, with and without a result, and returns the word's last value.
fn walk(queue: &mut Queue, at: At, bytes: usize) -> u64 {
    let (all, mut value) = (u64::MAX >> (64 - 8 * bytes), 0u64);
    // The slots of a round are odd in number, so that WQEs of two come to straddle the ring's end.
    for round in 1..=5u64 {
        let operand = round.wrapping_mul(0x9e37_79b9_f74a_7c15) & all;
        for step in 0..16 {
            let (amo, next) = match step / 2 {
                0 => (Amo::Add(operand), value.wrapping_add(operand)),
                1 => (Amo::Xor(operand >> step), value ^ operand >> step),
                2 => (Amo::FetchAdd(all - 6), value.wrapping_sub(7)),
                3 => (Amo::Or(operand >> step), value | operand >> step),
                4 => (Amo::CompareSwap(value ^ (all / 2 + 1), 1), value),
                5 => (Amo::And(!(operand >> step)), value & !(operand >> step)),
                6 => (Amo::CompareSwap(value, value / 3), value / 3),
                _ => (Amo::Set(operand ^ step), operand ^ step),
            };
            let fetches = step % 2 == round % 2;
            let result = if fetches { queue.result() } else { queue.sink() };
            queue.post(&[Wqe::atomic(amo, bytes, at, result)]);
            if fetches {
                queue.quiet().unwrap();
                assert_eq!(queue.fetched(bytes), value, "{amo:x?} of {bytes} bytes");
            }
            value = next & all;
        }
        queue.post(&[Wqe::nop()]);
    }
    queue.quiet().unwrap();
    value
}

fn every_atomic(rank: &Rank, heap: &Heap) {
    // The last word is at the rank itself, and the others are between zeros.
    let words = [(rank.next(), 8, 8), (rank.next(), 20, 4), (rank.next(), 32, 4), (rank.me, 40, 8)];
    let mut expected = [0; 56];
    for (context, (peer, offset, bytes)) in words.into_iter().enumerate() {
        let last = walk(&mut heap.queue(context, peer), heap.at(peer, offset), bytes);
        expected[offset..][..bytes].copy_from_slice(&last.to_le_bytes()[..bytes]);
    }
    barrier(&heap.group);
    assert_eq!(heap.read(0, 56), expected);
    heap.queues.check().unwrap();
}

#[test]
fn every_atomic_returns_the_old_value_across_ring_wraps() {
    with_heap(every_atomic);
}

#[test]
fn atomics_need_no_kernel() {
    without_kernels(every_atomic);
}

fn transfers(rank: &Rank, heap: &Heap) {
    const LENGTH: usize = 1001;
    let (peer, mut queue) = (rank.next(), heap.queue(0, rank.next()));
    heap.memory.write(heap.start, &pattern(&[rank.me], LENGTH)).unwrap();
    let private = heap.group.space().allocate(LENGTH).unwrap();
    // SAFETY: the memory is dropped after the window.
    let local =
        unsafe { heap.group.register_local(private.address(), LENGTH as u64, private.kind()) }
            .unwrap();
    assert_eq!([rank.me, peer].map(|rank| local.origin(rank)), [Some(private.address()), None]);
    barrier(&heap.group);
    queue.post(&[
        Wqe::write(heap.at(rank.me, 0), heap.at(peer, 1024), LENGTH),
        Wqe::read((local.key(), private.address()), heap.at(peer, 0), LENGTH),
        Wqe::dump(queue.sink()),
        Wqe::dump(queue.result()),
    ]);
    // A warp's puts of 1, 2, 4 and 8 bytes are combined.
    let inlines = [8, 32, 64, 128, 256, 256, 255].into_iter().zip((2048..).step_by(301));
    for (length, offset) in inlines.clone() {
        queue.post(&[
            Wqe::inline(&pattern(&[rank.me, offset], length), heap.at(peer, offset)),
            Wqe::nop(),
        ]);
    }
    queue.quiet().unwrap();
    let mut got = [0; LENGTH];
    private.read(0, &mut got).unwrap();
    assert_eq!(got[..], pattern(&[peer], LENGTH));
    barrier(&heap.group);
    assert_eq!(heap.read(1024, LENGTH), pattern(&[rank.previous()], LENGTH));
    for (length, offset) in inlines {
        assert_eq!(
            heap.read(offset, length + 1),
            [pattern(&[rank.previous(), offset], length), vec![0]].concat()
        );
    }
}

#[test]
fn transfers_name_each_ranks_own_addresses() {
    with_heap(transfers);
}

#[test]
fn transfers_need_no_kernel() {
    without_kernels(transfers);
}

/// The host would execute them too, only slower. So this reads the count that the engine kernel keeps.
#[test]
fn the_engine_kernel_executes_puts_gets_and_signals_itself() {
    job(2).on_a_gpu().on("local").run(|rank| {
        let (heap, peer) = (Heap::new(rank, 1), rank.next());
        let mut queue = heap.queue(0, peer);
        let mut wqes = vec![
            Wqe::write(heap.at(rank.me, 0), heap.at(peer, 64), 8),
            Wqe::read(queue.result(), heap.at(peer, 0), 8),
            Wqe::nop(),
            Wqe::dump(queue.sink()),
        ];
        if !heap.group.settings().owner_adds {
            wqes.push(Wqe::atomic(Amo::Add(1), 8, heap.at(peer, 128), queue.sink()));
        }
        let count = (queue.raw.record as usize + offset_of!(engine::Queue, executed)) as *mut u64;
        // SAFETY: the record is the first field of the engine's queue, and the CPU can reach the emulated GPU's memory.
        let count = unsafe { AtomicU64::from_ptr(count) };
        // The CPU serves the queue while the kernel is late.
        wait_until("a round that the kernel executes whole", || {
            let before = count.load(Acquire);
            queue.post(&wqes);
            queue.quiet().unwrap();
            count.load(Acquire) - before == wqes.len() as u64
        });
        barrier(&heap.group);
    });
}

#[test]
fn a_second_slot_is_awaited_and_is_never_taken_for_a_wqe() {
    with_heap(|rank, heap| {
        let (peer, mut queue) = (rank.next(), heap.queue(0, rank.next()));
        let lookalike = Wqe::inline(b"not me", heap.at(peer, 512)).bytes(queue.raw.number, 1);
        let bytes = [vec![7; 28], lookalike].concat();
        queue.write(&Wqe::inline(&bytes, heap.at(peer, 0)));
        queue.ring(1);
        linger();
        assert_eq!(queue.poll(1), None);
        queue.ring(2);
        queue.quiet().unwrap();
        let sent = heap.group.all_gather("the bytes", bytes).unwrap();
        assert_eq!(heap.read(0, sent[0].len()), sent[rank.previous()]);
        assert_eq!(heap.read(512, 6), [0; 6]);
    });
}

#[test]
fn the_counter_wraps() {
    job(1).once().run(|rank| {
        let group = connect(rank);
        let (heap, mut options) = (group.allocate_window(8).unwrap(), RawOptions::default());
        options.depth = 4096;
        let queues = RawQueues::new(&group, &options).unwrap();
        let mut queue = Queue::new(queues.queue(0, 0).unwrap());
        let at = (heap.window().key(), heap.memory().address());
        queue.post(&vec![Wqe::nop(); 65_535]);
        queue.post(&[Amo::Set(40), Amo::Add(2)].map(|amo| Wqe::atomic(amo, 8, at, queue.sink())));
        queue.quiet().unwrap();
        assert_eq!(word(heap.memory(), 0), 42);
    });
}

/// Each case needs queues of its own, since a set reports only its first fault.
fn refusals(rank: &Rank, heap: &Heap) {
    let (peer, key) = (rank.next(), heap.window.key());
    let (far, near) = (|offset| heap.at(peer, offset), |offset| heap.at(rank.me, offset));
    let (before, add) = ((key, heap.addresses[peer] - 8), Amo::Add(1));
    let mut narrow_result = Wqe::atomic(add, 8, far(8), near(8));
    narrow_result.body[35] = 4;
    // The syndromes are `MLX5_CQE_SYNDROME_*`.
    let cases = [
        (Wqe::write(near(0), before, 8), 0x13, "lies before the window"),
        (Wqe::write((key, 0), far(0), 8), 0x04, "lies before the window"),
        (Wqe::inline(&[1; 256], far(HEAP_BYTES - 255)), 0x13, "overruns a window of 8192 bytes"),
        (Wqe::inline(&[1; 257], far(0)), 0x01, "length 257 is not between 1 and 256"),
        (Wqe::atomic(add, 4, far(2), near(8)), 0x12, "not aligned to 4 bytes"),
        (Wqe::atomic(Amo::Set(1), 8, far(4), near(8)), 0x12, "not aligned to 8 bytes"),
        (Wqe::atomic(add, 8, far(8), near(HEAP_BYTES)), 0x04, "of local key"),
        (narrow_result, 0x01, "a result of 4 bytes"),
        (Wqe { modifier: 10, ..Wqe::atomic(add, 8, far(8), near(8)) }, 0x02, "modifier 10"),
    ];
    for (wqe, syndrome, cause) in cases {
        let queues = RawQueues::new(&heap.group, &RawOptions::default()).unwrap();
        let mut queue = Queue::new(queues.queue(0, peer).unwrap());
        queue.post(std::slice::from_ref(&wqe));
        // The later slots of a WQE may be flushed on their own.
        let failure = queue.quiet().unwrap_err();
        assert!(
            failure == syndrome || queue.next > 1 && failure == 0x05,
            "{failure:#x} for {wqe:x?}"
        );
        queue.post(&[Wqe::inline(b"too late", far(0))]);
        assert_eq!(queue.quiet(), Err(0x05));
        let error = queues.check().unwrap_err().to_string();
        assert!(error.contains("WQE 0") && error.contains(cause), "{error}");
    }
    barrier(&heap.group);
    assert_eq!(heap.read(0, HEAP_BYTES), [0; HEAP_BYTES]);
}

#[test]
fn a_bad_wqe_changes_nothing_and_shows_in_the_collapsed_cqe() {
    with_heap(refusals);
}

#[test]
fn a_bad_wqe_fails_its_queue_without_a_kernel() {
    without_kernels(refusals);
}

#[test]
fn a_connectx_is_refused_with_a_remedy() {
    Job::new(2).on("mlx5").run(|rank| {
        let error = RawQueues::new(&connect(rank), &RawOptions::default()).unwrap_err();
        assert!(error.to_string().contains("GENEVER_LINK=verbs"), "{error}");
    });
}
