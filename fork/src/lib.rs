//! Keeps a child of `fork` away from its parent's sockets and threads.
//!
//! A child that held the sockets would keep them open after its parent's death, and peers would wait for
//! ever. So in the child each one is replaced by an unconnected socket. A child also has none of the
//! parent's threads, and inherits their locks in any state. [`Process`] lets an object find that out.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::io::DupFlags;
use rustix::net::{AddressFamily, SocketType};

/// For each descriptor number, the device and inode of the last guarded socket that had it. They show
/// whether the number has been reused since, so closing a socket needs no hook.
type Sockets = BTreeMap<RawFd, (u64, u64)>;

/// This is the standard library's mutex, because a child can unlock it without touching other state.
static SOCKETS: Mutex<Sockets> = Mutex::new(BTreeMap::new());
/// The number of forks between the process that installed the handlers and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The lock on [`SOCKETS`], while this thread is inside `fork`.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Sockets>>>> = const { Cell::new(None) };
}

/// The process in which something was created. Unlike a process id it needs no system call, and it differs
/// in a child that has the same id in a new PID namespace.
#[derive(Clone, Copy, Debug)]
pub struct Process(u32);

impl Process {
    /// The calling process.
    pub fn current() -> Self {
        install_handlers();
        Self(GENERATION.load(Ordering::Relaxed))
    }

    /// Returns true in the process itself, and false in its forked children.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Ordering::Relaxed)
    }
}

/// Opens a socket that no child will hold. `open` must not block, since `fork` waits for it.
pub fn keep_from_children<T: AsFd>(open: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    install_handlers();
    let mut sockets = lock();
    let socket = open()?;
    let status = rustix::fs::fstat(&socket)?;
    sockets.insert(socket.as_fd().as_raw_fd(), (status.st_dev, status.st_ino));
    Ok(socket)
}

fn install_handlers() {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers only take this crate's lock and make system calls.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
}

fn lock() -> MutexGuard<'static, Sockets> {
    SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before() {
    HELD.set(Some(ManuallyDrop::new(lock())));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    let Some(sockets) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    let Ok(unconnected) = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None) else {
        return;
    };
    for (&number, &identity) in sockets.iter() {
        // SAFETY: this is the only thread, and the descriptor is never closed here.
        let mut socket = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number) });
        if rustix::fs::fstat(&*socket).is_ok_and(|it| (it.st_dev, it.st_ino) == identity) {
            let _ = rustix::io::dup3(&unconnected, &mut socket, DupFlags::CLOEXEC);
        }
    }
}
