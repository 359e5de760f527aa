//! What this process holds and spends.

use std::fs::{read_dir, read_to_string};
use std::time::{Duration, Instant};

use genever_harness::tables::{linger, log};

/// For `GLIBC_TUNABLES`: no caches, which would look like leaks.
pub const EXACT_MEMORY: &str = "glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0:\
                                glibc.malloc.mmap_threshold=32768:glibc.pthread.stack_cache_size=0";

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub threads: usize,
    pub descriptors: usize,
    /// Bytes in memory, without those of files.
    pub resident: usize,
    /// Bytes of address space.
    pub mapped: usize,
    /// Bytes that `malloc` has handed out.
    pub heap: usize,
}

impl Usage {
    pub fn now() -> Self {
        let count = |folder| read_dir(folder).unwrap().count();
        let statm = read_to_string("/proc/self/statm").unwrap();
        let pages: Vec<usize> = statm.split_whitespace().map(|it| it.parse().unwrap()).collect();
        // SAFETY: these only ask.
        let (page, heap) =
            unsafe { (libc::sysconf(libc::_SC_PAGESIZE) as usize, libc::mallinfo2()) };
        Self {
            threads: count("/proc/self/task"),
            descriptors: count("/proc/self/fd"),
            resident: (pages[1] - pages[2]) * page,
            mapped: pages[0] * page,
            heap: heap.uordblks + heap.hblkhd,
        }
    }

    /// Waits until the process is back at this. It must run with [`EXACT_MEMORY`].
    #[track_caller]
    pub fn expect_again(self) {
        log::take_notes();
        // The virtual ConnectX keeps buffers for the most packets that it has held at once.
        let is_on_a_card =
            std::env::var("GENEVER_LINK").is_ok_and(|it| it == "mlx5" || it == "verbs");
        let (slack, start) = (if is_on_a_card { 48 << 10 } else { 8 << 10 }, Instant::now());
        loop {
            let now = Self::now();
            // Vectors keep their capacity, and the heap keeps its pages.
            let memory = now.heap < self.heap + slack && now.mapped < self.mapped + (1 << 20);
            if memory && (now.threads, now.descriptors) == (self.threads, self.descriptors) {
                return;
            }
            // A thread that has been joined may stay listed for a moment.
            assert!(start.elapsed().as_secs() < 20, "{self:?} has become {now:?}");
            linger();
            // The C library frees the stack of a detached thread only as another thread ends.
            std::thread::spawn(|| ()).join().unwrap();
        }
    }
}

/// The CPU time of the virtual ConnectX's thread, which polls for doorbells in place of hardware.
fn virtual_nic_time() -> Duration {
    for thread in read_dir("/proc/self/task").unwrap() {
        let read = |file| read_to_string(thread.as_ref().unwrap().path().join(file));
        if read("comm").is_ok_and(|name| name.trim() == "virtual-nic") {
            let nanoseconds = read("schedstat").unwrap().split(' ').next().unwrap().parse();
            return Duration::from_nanos(nanoseconds.unwrap());
        }
    }
    Duration::ZERO
}

fn process_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the output is valid.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The share of a core that the process takes while this thread sleeps, once the library has had
/// the two seconds after which it calls itself idle. Waiting for a core does not count, and neither
/// does the virtual ConnectX.
pub fn idle_share() -> f64 {
    std::thread::sleep(Duration::from_millis(2100));
    let nic_before = virtual_nic_time();
    let process_before = process_time();
    let start = Instant::now();
    std::thread::sleep(Duration::from_secs(1));
    let process = process_time() - process_before;
    let nic = virtual_nic_time() - nic_before;
    process.saturating_sub(nic).div_duration_f64(start.elapsed())
}
