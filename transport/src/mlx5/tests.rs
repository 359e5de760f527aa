//! What the tables cannot show, on a lone rank and the virtual ConnectX.

use crate::{
    Doorbell, Group, LinkChoice, MemoryKind, Poster, QueueOptions, RingPlace, Settings, Space,
};

fn lone_rank() -> Group {
    let settings =
        Settings { link: LinkChoice::Mlx5, interfaces: Some("lo".into()), ..Settings::default() };
    Group::join(0, &Space::host(), &settings, |mine| Ok(mine.to_vec()), &|| false).unwrap()
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_group_says_what_it_has_chosen() {
    let group = lone_rank();
    let choice = group.card_choice().unwrap();
    assert_eq!(
        (choice.doorbell, choice.recordless, choice.rings),
        (Doorbell::Gpu, true, RingPlace::Host)
    );
    assert_eq!(group.step_downs(), []);
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn the_cpu_can_use_windows_that_start_anywhere() {
    let group = lone_rank();
    let memory = group.space().allocate(3 * 4096).unwrap();
    memory.write(13, b"payload").unwrap();
    let window = |offset: u64| {
        // SAFETY: the memory outlives the windows.
        unsafe { group.register(memory.address() + offset, 100, MemoryKind::Host) }.unwrap()
    };
    let (source, target) = (window(13), window(5003));
    let poster = Poster::new(&group, &QueueOptions::default()).unwrap();
    let put = poster.put(0, 0, (source.at(0), target.at(93), 7), Some((target.at(5), 9))).unwrap();
    poster.wait(put).unwrap();
    let mut landed = [0; 101];
    memory.read(5003, &mut landed).unwrap();
    assert_eq!((&landed[5..13], &landed[93..]), (&9_u64.to_ne_bytes()[..], &b"payload\0"[..]));

    let refusal = poster.put(0, 0, Default::default(), Some((target.at(8), 1))).unwrap_err();
    assert!(refusal.to_string().contains("not aligned"), "{refusal}");
    assert!(poster.queues().check().is_err());
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn only_an_add_that_could_pass_its_put_waits_for_a_read() {
    // From mlx5dv.h: the opcodes of a read and an add, and the flags for a completion and a fence.
    const READ: [u8; 2] = [0x10, 0x08];
    const ADD: [u8; 2] = [0x12, 0x08];
    const FENCED_ADD: [u8; 2] = [0x12, 0x88];
    let group = lone_rank();
    for (strict, expected) in [(true, [ADD, [0; 2]]), (false, [READ, FENCED_ADD])] {
        let memory = group.space().allocate(8).unwrap();
        // SAFETY: the memory outlives the window.
        let window =
            unsafe { group.register_with(memory.address(), 8, MemoryKind::Host, strict) }.unwrap();
        let poster = Poster::new(&group, &QueueOptions::default()).unwrap();
        poster
            .wait(poster.put(0, 0, Default::default(), Some((window.at(0), 1))).unwrap())
            .unwrap();
        // SAFETY: the ring is in host memory, has more than two slots, and nobody writes it now.
        let slots = unsafe { *(poster.queues().set.open(0).unwrap().requests as *const [u8; 128]) };
        assert_eq!([0, 64].map(|slot| [slots[slot + 3], slots[slot + 11]]), expected);
    }
}
