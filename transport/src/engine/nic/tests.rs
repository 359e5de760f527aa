//! Long transfers over two ports, on a lone rank and a virtual ConnectX with two devices. Under NCCL's tables a rank
//! has no ports that share its traffic, so these use the Rust API.

use std::ffi::{CStr, CString, c_char, c_void};
use std::time::{Duration, Instant};

use crate::{Group, LinkChoice, OwnedWindow, Poster, QueueOptions, Settings, Space};

const LENGTH: usize = 6 << 20;
/// The states of a link, as docs/virtual-connectx.md numbers them.
const UP: i32 = 0;
const DOWN: i32 = 1;
const DEAF: i32 = 3;

fn function(name: &CStr) -> *mut c_void {
    // SAFETY: both names are C strings, and the library stays loaded.
    let found = unsafe {
        libc::dlsym(libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW), name.as_ptr())
    };
    assert!(!found.is_null(), "the virtual ConnectX is not in LD_LIBRARY_PATH");
    found
}

fn set_link(device: i32, state: i32) {
    // SAFETY: this is the function's documented type.
    let set: extern "C" fn(i32, i32) -> i32 =
        unsafe { std::mem::transmute(function(c"virtual_connectx_link")) };
    assert_eq!(set(device, state), 0);
}

/// Returns the bytes that leave each device during `work`.
fn sent_by(work: impl FnOnce()) -> [usize; 2] {
    // SAFETY: this is the function's documented type.
    let count: extern "C" fn(*const c_char) -> i64 =
        unsafe { std::mem::transmute(function(c"virtual_connectx_count")) };
    let sent =
        |device| count(CString::new(format!("sent_bytes_{device}")).unwrap().as_ptr()) as usize;
    let before = [0, 1].map(sent);
    work();
    [0, 1].map(|device| sent(device) - before[device])
}

/// A window has two sources, and then a target.
struct Lone {
    poster: Poster,
    window: OwnedWindow,
    sources: [Vec<u8>; 2],
    signals: u64,
}

impl Lone {
    fn new(space: &Space) -> Self {
        let settings = Settings {
            link: LinkChoice::Verbs,
            interfaces: Some("lo".into()),
            ..Settings::default()
        };
        let group = Group::join(0, space, &settings, |mine| Ok(mine.to_vec()), &|| false).unwrap();
        let window = group.allocate_window(3 * LENGTH + 8).unwrap();
        let sources = [251, 241]
            .map(|period| (0..LENGTH).map(|at| (at % period) as u8 + 1).collect::<Vec<_>>());
        window.memory().write(0, &sources.concat()).unwrap();
        Self {
            poster: Poster::new(&group, &QueueOptions::default()).unwrap(),
            window,
            sources,
            signals: 0,
        }
    }

    fn expect_target(&self, expected: &[u8]) {
        let mut found = vec![0; LENGTH + 8];
        self.window.memory().read(2 * LENGTH, &mut found).unwrap();
        assert!(
            found == [expected, &self.signals.to_ne_bytes()].concat(),
            "wrong bytes, or a wrong signal"
        );
    }

    /// Puts both sources to the target, the second from an odd byte on and with a signal. Then gets the first.
    fn round(&mut self, midway: impl FnOnce()) {
        const ODD: usize = 70_001;
        let (at, poster) = (|offset: usize| self.window.window().at(offset as u64), &self.poster);
        poster.put(0, 0, (at(0), at(2 * LENGTH), LENGTH as u64), None).unwrap();
        let second = (at(LENGTH + ODD), at(2 * LENGTH + ODD), (LENGTH - ODD) as u64);
        let put = poster.put(0, 0, second, Some((at(3 * LENGTH), 1))).unwrap();
        midway();
        poster.wait(put).unwrap();
        self.signals += 1;
        self.expect_target(&[&self.sources[0][..ODD], &self.sources[1][ODD..]].concat());
        poster.wait(poster.get(0, 0, (at(2 * LENGTH), at(0), LENGTH as u64)).unwrap()).unwrap();
        self.expect_target(&self.sources[0]);
    }

    /// Keeps up the traffic until just these devices carry it.
    fn until_carried_by(&mut self, expected: [bool; 2]) {
        let start = Instant::now();
        while sent_by(|| self.round(|| {})).map(|bytes| bytes > 100_000) != expected {
            assert!(
                start.elapsed() < Duration::from_secs(60),
                "the devices {expected:?} never carry it"
            );
        }
    }
}

fn lose_each_port(space: &Space) {
    let mut lone = Lone::new(space);
    lone.until_carried_by([true, true]);
    let sent: usize = sent_by(|| lone.round(|| {})).iter().sum();
    assert!((3 * LENGTH - 70_001..3 * LENGTH).contains(&sent), "{sent} bytes were sent");
    for (device, state) in [(1, DEAF), (0, DOWN), (0, DEAF)] {
        lone.round(|| set_link(device, state));
        lone.until_carried_by([device != 0, device != 1]);
        set_link(device, UP);
        lone.until_carried_by([true, true]);
    }
    lone.round(|| [0, 1].into_iter().for_each(|device| set_link(device, DOWN)));
    lone.until_carried_by([false, false]);
    [0, 1].into_iter().for_each(|device| set_link(device, UP));
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn two_ports_share_long_transfers_in_order_and_survive_the_loss_of_each_and_both() {
    lose_each_port(&Space::host());
}
