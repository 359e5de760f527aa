//! Windows over several physical segments, in GPU or host memory.

use genever_gin_abi::nccl::{PTR_CUDA, PTR_HOST, Status};
use genever_harness::tables::{
    Contexts, Group, Job, Memory, Rank, Segment, Table, Window, Wqe, log, pattern,
};

const BLOCK: usize = 6001;

fn over(segments: &[Segment], pointer_type: i32) -> Memory {
    Memory::over(&segments.iter().copied().map(Some).collect::<Vec<_>>(), pointer_type)
}

/// The offset in a window at which segment `index`, which is not the first, starts.
fn border(index: usize) -> usize {
    index * Memory::SEGMENT_BYTES - Memory::LEAD_BYTES
}

/// How many segments this process has mapped, its own among them.
fn mapped_segments() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let is_segment = |line: &&str| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).unwrap());
        line.contains("memfd:emulated-gpu") && end - start == Memory::SEGMENT_BYTES
    };
    maps.lines().filter(is_segment).count()
}

#[track_caller]
fn expect_note(part: &str) {
    let notes = log::take_notes();
    assert!(notes.iter().any(|note| note.contains(part)), "no note holds {part:?}: {notes:#?}");
}

/// Puts to the next rank across every border of its `segments`, and at both ends of its part. Gets it
/// all back, and has every rank add to a word near the end.
fn exercise(rank: &Rank, group: &Group, window: &Window, segments: impl Fn(usize) -> usize) {
    let (contexts, next) = (Contexts::small(group), rank.next());
    let gin = contexts.gin(0);
    let length = |rank| segments(rank) * Memory::SEGMENT_BYTES - 2 * Memory::LEAD_BYTES;
    let spots = |rank| {
        let borders = (1..segments(rank)).map(|index| border(index) - BLOCK / 2);
        borders.chain([0, length(rank) - BLOCK])
    };
    let word = |rank| (length(rank) - 2 * BLOCK) / 8 * 8;
    let near = group.window(2 * BLOCK);
    for spot in spots(next) {
        let (bytes, far) = (pattern(&[rank.me, spot], BLOCK), window.remote(next, spot));
        near.write(0, &bytes);
        gin.queue(next).post(&[Wqe::write(near.local(0), far, BLOCK)]);
        gin.flush();
        gin.queue(next).post(&[Wqe::read(near.local(BLOCK), far, BLOCK)]);
        gin.flush();
        near.expect(BLOCK, &bytes);
    }
    for peer in 0..rank.count {
        let add = Wqe::add(window.remote(peer, word(peer)), 1 << (8 * rank.me), gin.sink());
        gin.queue(peer).post(&[add; 3]);
    }
    gin.flush();
    rank.barrier();
    for spot in spots(rank.me) {
        window.expect(spot, &pattern(&[rank.previous(), spot], BLOCK));
    }
    assert_eq!(window.word(word(rank.me)), (0..rank.count).map(|sender| 3 << (8 * sender)).sum());

    // The window as the source, across its last border.
    let spot = spots(rank.me).nth(segments(rank.me).saturating_sub(2)).unwrap();
    let put = Wqe::write(window.local(spot), near.remote(rank.previous(), 0), BLOCK);
    gin.queue(rank.previous()).post(&[put]);
    gin.flush();
    rank.barrier();
    let spot = spots(next).nth(segments(next).saturating_sub(2)).unwrap();
    near.expect(0, &pattern(&[rank.me, spot], BLOCK));
}

#[test]
fn parts_of_any_number_of_segments_are_mapped_whole() {
    // As PyTorch's expandable segments are. These take one round of descriptors, two and three.
    const COUNTS: [usize; 3] = [1, 32, 35];
    Job::new(3).on_a_gpu().run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        for _ in 0..2 {
            let window =
                group.register(over(&vec![Segment::Gpu; COUNTS[rank.me]], PTR_CUDA)).unwrap();
            let mapped = if rank.link() == "local" { COUNTS.iter().sum() } else { COUNTS[rank.me] };
            assert_eq!(mapped_segments(), mapped);
            exercise(rank, &group, &window, |rank| COUNTS[rank]);
            drop(window);
            assert_eq!(mapped_segments(), 0);
        }
    });
}

#[test]
fn a_part_with_a_segment_that_cannot_be_exported_is_staged() {
    Job::new(2).on_a_gpu().on("local").run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        for (odd, place) in
            [(Segment::Unshareable, 17), (Segment::Imported, 1), (Segment::Imported, 17)]
        {
            let mut segments = [Segment::Gpu; 34];
            segments[place] = [odd, Segment::Gpu][rank.me];
            let window = group.register(over(&segments, PTR_CUDA)).unwrap();
            assert_eq!(mapped_segments(), [68, 34][rank.me], "{odd:?} at {place}");
            exercise(rank, &group, &window, |_| 34);
        }
    });
}

/// NCCL registers each segment of such a window by itself, and one in host memory as `NCCL_PTR_HOST`.
#[test]
fn a_host_segment_is_left_to_the_gpu_unless_the_cpu_has_access() {
    Job::new(2).on_a_gpu().run(|rank| {
        let (group, is_local) = (Group::connect(rank, Table::LATEST), rank.link() == "local");
        for (segment, by_cpu) in [(Segment::HostWithoutCpu, false), (Segment::Host, !is_local)] {
            let window = group.register(over(&[segment], PTR_HOST)).unwrap();
            expect_note(if by_cpu { "the CPU serves it" } else { "the GPU serves it" });
            assert_eq!(mapped_segments(), if is_local { 2 } else { 1 });
            exercise(rank, &group, &window, |_| 1);
        }
    });
}

/// NCCL's proxy reads and resets its signals in such memory with the CPU.
#[test]
fn the_rma_table_leaves_a_host_segment_to_the_cpu_if_it_can() {
    Job::new(2).on_a_gpu().run(|rank| {
        let group = Group::connect(rank, Table::Rma);
        for (segment, server) in [(Segment::Host, "the CPU"), (Segment::HostWithoutCpu, "the GPU")]
        {
            let _window = group.register(over(&[segment], PTR_HOST)).unwrap();
            expect_note(&format!("{server} serves it"));
        }
    });
}

#[test]
fn one_range_may_hold_gpu_and_host_segments() {
    Job::new(2).on_a_gpu().run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let segments = [Segment::HostWithoutCpu, Segment::Gpu, Segment::Host];
        let window = group.register(over(&segments, PTR_CUDA)).unwrap();
        expect_note("3 segments, 2 of them in host memory");
        assert_eq!(mapped_segments(), if rank.link() == "local" { 6 } else { 3 });
        exercise(rank, &group, &window, |_| 3);
    });
}

#[test]
fn a_gpu_that_adds_to_its_peer_does_not_map_its_host_segments() {
    for (peers, mapped) in [("nvlink", 2), ("pcie", 4)] {
        let job = Job::new(2).on_a_gpu().on("local").once().env("GENEVER_ADDS", "auto");
        job.env("EMULATED_CUDA_GPUS", "2").env("EMULATED_CUDA_PEERS", peers).run(|rank| {
            let group = Group::connect(rank, Table::LATEST);
            let window = group.register(over(&[Segment::Gpu, Segment::Host], PTR_CUDA)).unwrap();
            assert_eq!(mapped_segments(), mapped);
            exercise(rank, &group, &window, |_| 2);
        });
    }
}

#[test]
fn a_range_with_a_hole_is_refused() {
    Job::new(2).on_a_gpu().run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let middle = [None, Some(Segment::Gpu)][rank.me];
        let memory = Memory::over(&[Some(Segment::Gpu), middle, Some(Segment::Gpu)], PTR_CUDA);
        let refusal = group.register(memory).err();
        assert_eq!(refusal, Some([Status::INVALID_USAGE, Status::REMOTE_ERROR][rank.me]));
        log::expect_warning(&["not all mapped"]);
        let window = group.register(over(&[Segment::Gpu; 2], PTR_CUDA)).unwrap();
        exercise(rank, &group, &window, |_| 2);
    });
}
