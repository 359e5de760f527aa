//! What the scenarios share.

use std::ffi::{CString, c_char};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Acquire;

use genever_gin_abi::nccl::Status;
use genever_harness::tables::{
    Contexts, Gin, Group, Job, Kind, Listening, Net, Rank, Request, Table, Wqe, pattern,
};
use libloading::Library;

/// Passes `work` a function of the virtual ConnectX.
fn with<Function: Copy, Out>(name: &str, work: impl FnOnce(Function) -> Out) -> Out {
    // SAFETY: the library has no constructors, and callers give the documented types.
    unsafe {
        let library = Library::new("libibverbs.so.1").unwrap();
        let function = library.get::<Function>(name.as_bytes());
        work(*function.expect("the virtual ConnectX is not in LD_LIBRARY_PATH"))
    }
}

fn call<Argument, Out>(name: &str, argument: Argument) -> Out {
    with(name, |function: extern "C" fn(Argument) -> Out| function(argument))
}

/// One of the counts that docs/virtual-connectx.md lists.
pub fn count(name: &str) -> i64 {
    let name = CString::new(name).unwrap();
    call::<*const c_char, _>("virtual_connectx_count", name.as_ptr())
}

/// Puts a queue pair in error, as a card may.
pub fn break_queue(number: u32) {
    assert_eq!(call::<u32, i32>("virtual_connectx_break", number), 1);
}

/// Gives the port of every open device an asynchronous event of this `ibv_event_type`.
pub fn raise_event(kind: i32) {
    assert!(call::<i32, i32>("virtual_connectx_raise", kind) > 0);
}

/// Gives this rank's ports their link, or takes it away.
pub fn plug(is_in: bool) {
    assert!(call::<i32, i32>("virtual_connectx_plug", is_in.into()) > 0);
}

/// What a test can do to a device's link: see docs/virtual-connectx.md.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Up,
    Down,
    Silent,
    Deaf,
}

/// Changes the link of one of this rank's devices.
pub fn set_link(device: i32, link: Link) {
    let status = with("virtual_connectx_link", |set: extern "C" fn(i32, i32) -> i32| {
        set(device, link as i32)
    });
    assert_eq!(status, 0);
}

/// The sysfs of this rank's devices, which is removed when this is dropped.
pub struct Sysfs(pub PathBuf);

impl Sysfs {
    /// Call this before the library.
    pub fn new() -> Self {
        let temporary = std::env::temp_dir().canonicalize().unwrap();
        let folder = temporary.join(format!("genever-sysfs-{}", std::process::id()));
        set("VIRTUAL_CONNECTX_SYSFS", folder.to_str().unwrap());
        Self(folder)
    }
}

impl Drop for Sysfs {
    fn drop(&mut self) {
        std::fs::remove_dir_all(&self.0).unwrap();
    }
}

/// Sends a MiB around the ring, and returns the KiB that left each of this rank's first four devices meanwhile.
pub fn swap_a_mebibyte(rank: &Rank, net: &Net) -> [i64; 4] {
    const LENGTH: usize = 1 << 20;
    let sent = || [0, 1, 2, 3].map(|device| count(&format!("sent_bytes_{device}")));
    let (sender, receiver) = net.ring();
    let source = sender.buffer(Kind::Heap, &pattern(&[rank.me], LENGTH));
    let target = receiver.buffer(Kind::Heap, &vec![0; LENGTH]);
    rank.barrier();
    let before = sent();
    let receive = receiver.receive(&target);
    assert_eq!(Request::wait_all([sender.send(&source, 0), receive]), [[LENGTH]; 2]);
    target.expect(0, &pattern(&[rank.previous()], LENGTH));
    let after = sent();
    rank.barrier();
    std::array::from_fn(|device| (after[device] - before[device]) >> 10)
}

/// Sets a variable for this rank alone, before it first calls the library.
pub fn set(name: &str, value: &str) {
    // SAFETY: no other thread of the rank runs yet.
    unsafe { std::env::set_var(name, value) }
}

/// Two ranks on `mlx5`.
pub fn pair() -> Job {
    Job::new(2).once().env("GENEVER_LINK", "mlx5")
}

/// Connects as ranks on different hosts do: in each peer's handle, the local socket and the user are spoilt.
pub fn connect_between_hosts(rank: &Rank) -> Result<Group<'_>, Status> {
    const SOCKET_NAME: std::ops::Range<usize> = 28..44;
    const USER: std::ops::Range<usize> = 66..70;
    let mut listening = Listening::new(rank, Table::LATEST);
    for (_, handle) in listening.handles.iter_mut().enumerate().filter(|(peer, _)| *peer != rank.me)
    {
        handle[SOCKET_NAME].fill(0);
        handle[USER].fill(0xff);
    }
    listening.connect()
}

/// Passes a put with a signal around the ring, on fresh contexts.
pub fn exchange(rank: &Rank, group: &Group, gin: Gin) {
    let window = group.window(2000);
    window.write(0, &pattern(&[rank.me], 1000));
    let put = Wqe::write(window.local(0), window.remote(rank.next(), 1000), 1000);
    gin.queue(rank.next()).post(&[put, gin.signal_add(rank.next(), 0, 1)]);
    gin.wait_signal(0, 1);
    window.expect(1000, &pattern(&[rank.previous()], 1000));
    gin.flush();
    assert_eq!(gin.signal(0).load(Acquire), 1);
}

/// Proves that a group works, and returns the `nic_handler` of its queues.
pub fn handler_of(rank: &Rank, group: &Group) -> u32 {
    let contexts = Contexts::small(group);
    exchange(rank, group, contexts.gin(0));
    contexts.gin(0).queue(0).handler()
}
