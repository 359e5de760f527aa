//! An ordinary user's limit on descriptors that are in flight between processes.

use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use genever_harness::tables::{Contexts, Group, Job, Kind, Rank, Table, linger};
use socket2::{MsgHdr, SockRef};

use crate::scenarios::all_to_all;

/// Lowers `ulimit -n`, and gives up the capabilities that would exempt this thread and those that it starts.
fn become_ordinary() {
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    let limit = libc::rlimit { rlim_cur: 128, rlim_max: 128 };
    let (header, none) = ([CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    // SAFETY: the structures have the layouts that these calls read.
    unsafe {
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &limit), 0);
        assert_eq!(libc::syscall(libc::SYS_capset, header.as_ptr(), none.as_ptr()), 0);
    }
}

/// Passes descriptors that nobody receives, until Linux refuses. They are in flight until the result is dropped.
fn use_up_the_limit() -> (UnixStream, UnixStream) {
    let (sockets, file) = (UnixStream::pair().unwrap(), std::fs::File::open("/dev/null").unwrap());
    // This is a `cmsghdr` with 16 descriptors.
    let mut control = (16 + 16 * size_of::<i32>()).to_ne_bytes().to_vec();
    let words = [libc::SOL_SOCKET, libc::SCM_RIGHTS].into_iter().chain([file.as_raw_fd(); 16]);
    control.extend(words.flat_map(i32::to_ne_bytes));
    let byte = [IoSlice::new(&[0])];
    let message = MsgHdr::new().with_buffers(&byte).with_control(&control);
    let refusal = (0..16).find_map(|_| SockRef::from(&sockets.0).sendmsg(&message, 0).err());
    assert_eq!(refusal.unwrap().raw_os_error(), Some(libc::ETOOMANYREFS));
    sockets
}

/// Runs `step`, at whose start no descriptor can be passed.
fn without_room<T>(rank: &Rank, step: impl FnOnce() -> T) -> T {
    rank.barrier();
    let in_flight = use_up_the_limit();
    rank.barrier();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            (0..5).for_each(|_| linger());
            drop(in_flight);
        });
        step()
    })
}

/// On a GPU, connecting passes gates and registering passes memory. A put to host memory passes a ring.
#[test]
fn ranks_wait_for_room_to_pass_a_descriptor() {
    Job::new(2).on("local").run(|rank| {
        become_ordinary();
        let group = without_room(rank, || Group::connect(rank, Table::LATEST));
        let contexts = without_room(rank, || Contexts::small(&group));
        let window = group.window_in(Kind::Heap, 4000);
        without_room(rank, || all_to_all(rank, contexts.gin(0), &window, 0));
    });
}
