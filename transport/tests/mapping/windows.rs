//! Which windows are mapped, and for how long.

use genever_harness::tables::{Kind, Memory, Segment};
use genever_transport::{Error, MemoryKind, Settings};

use crate::support::{
    NOBODY, barrier, connect, exchange_stores, expect_unmapped, job, mapped, on_host, others,
    warnings,
};

/// Counts this process's mappings of shared windows that have `length` bytes.
fn mappings_of(length: usize) -> usize {
    let fits = |line: &&str| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).unwrap());
        let is_shared =
            line.contains("memfd:genever-window") || line.contains("memfd:emulated-gpu");
        is_shared && end - start == length
    };
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().filter(fits).count()
}

#[test]
fn a_part_is_mapped_on_request_and_has_no_address_once_its_owner_drops_it() {
    const BYTES: usize = 6 << 20;
    job(3).run(|rank| {
        let group = connect(rank, &on_host(rank, "aab"));
        let is_local = rank.link() == "local";
        let peers = others(&group, |peer| is_local || peer.max(rank.me) < 2);
        let [kept, dropped] = [8, BYTES].map(|bytes| group.allocate_window(bytes).unwrap());
        let by_engine = is_local && group.space().kind() == MemoryKind::Gpu;
        let before = mappings_of(BYTES);
        assert!(if by_engine { before == 3 } else { before <= 1 }, "{before}");
        for owned in [&kept, &dropped, &dropped] {
            group.map_window(owned.window()).unwrap();
        }
        assert_eq!(mappings_of(BYTES), if by_engine { 3 } else { before + peers.len() });
        assert_eq!(mapped(&group, dropped.window()), peers);
        barrier(&group);

        let dropped = (rank.me != 1).then_some(dropped);
        barrier(&group);
        if let Some(owned) = &dropped {
            assert_eq!(mapped(&group, owned.window()), others(&group, |it| it != 1 && is_local));
        }
        assert_eq!(mapped(&group, kept.window()), peers);
        barrier(&group);
        drop(dropped);
        assert_eq!(mappings_of(BYTES), 0);
        assert_eq!(warnings(), [""; 0]);
        barrier(&group);
    });
}

#[test]
fn a_rank_that_leaves_adds_to_their_owners_is_unmapped_on_both_sides() {
    job(4).on_any(&["local", "tcp", "verbs"]).run(|rank| {
        let group = connect(rank, &Settings { owner_adds: rank.me == 1, ..on_host(rank, "aaab") });
        let stores = |one: usize| one != 1 && (one != 3 || rank.link() == "local");
        assert_eq!(exchange_stores(&group), others(&group, |peer| stores(peer) && stores(rank.me)));
        if rank.me < 2 {
            expect_unmapped(1 - rank.me, "GENEVER_ADDS");
        }
    });
}

#[test]
fn the_applications_own_host_memory_is_not_mapped() {
    job(3).run(|rank| {
        let (group, memory) = (connect(rank, &on_host(rank, "aab")), Memory::new(Kind::Heap, 64));
        // SAFETY: the memory outlives the window.
        let window =
            unsafe { group.register(memory.span(0, 64) as u64, 64, MemoryKind::Host) }.unwrap();
        group.map_window(&window).unwrap();
        assert_eq!(mapped(&group, &window), NOBODY);
        if rank.me < 2 {
            expect_unmapped(1 - rank.me, "cannot share its part");
        }
    });
}

#[test]
fn a_part_of_many_segments_is_mapped_whole_or_by_neither_rank() {
    job(3).on_a_gpu().run(|rank| {
        let group = connect(rank, &on_host(rank, "aab"));
        for last in [Segment::Gpu, Segment::Unshareable] {
            // These take two rounds of descriptors.
            let mut segments = [Some(Segment::Gpu); 18];
            segments[17] = Some(if rank.me == 1 { last } else { Segment::Gpu });
            let memory = Memory::over(&segments, genever_gin_abi::nccl::PTR_CUDA);
            let (start, length) = (memory.span(0, 0) as u64, memory.length() as u64);
            memory.write(memory.length() - 8, &[rank.me as u8 + 1; 8]);
            // SAFETY: the memory outlives the window.
            let window = unsafe { group.register(start, length, MemoryKind::Gpu) }.unwrap();
            group.map_window(&window).unwrap();
            if rank.me < 2 {
                let peer = 1 - rank.me;
                // SAFETY: these are the last bytes of the peer's part, in emulated GPU memory.
                let read =
                    |start| unsafe { ((start + length - 8) as *const [u8; 8]).read_volatile() };
                let expected = (last == Segment::Gpu).then_some([peer as u8 + 1; 8]);
                assert_eq!(group.store_address(&window, peer).map(read), expected);
            }
            barrier(&group);
        }
    });
}

#[test]
fn mapping_the_wrong_window_fails_on_every_rank_and_leaves_the_group_sound() {
    job(3).run(|rank| {
        let [group, other] = [(); 2].map(|()| connect(rank, &on_host(rank, "aab")));
        let [first, second, foreign] =
            [&group, &group, &other].map(|it| it.allocate_window(8).unwrap());
        for (odd, message) in
            [(&second, "different windows"), (&foreign, "group that registered it")]
        {
            let owned = if rank.me == 1 { odd } else { &first };
            let error = group.map_window(owned.window()).unwrap_err();
            assert!(error.to_string().contains(message), "{error}");
            assert!(rank.me != 1 || matches!(error, Error::Usage(_)), "{error:?}");
        }
        assert_eq!(group.store_address(foreign.window(), rank.me), None);
        assert_eq!(group.store_address(first.window(), 3), None);
        let peers = others(&group, |peer| rank.link() == "local" || peer.max(rank.me) < 2);
        assert_eq!(exchange_stores(&group), peers);
    });
}
