//! Keeping a child of `fork` out of its parent's connections.
//!
//! A child that held the sockets would keep them open after its parent's death, and peers would wait
//! for ever. So in the child each is replaced by a socket that leads nowhere.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::io::DupFlags;
use socket2::{Domain, Socket, Type};

/// The device and inode of the last of our sockets that had each number. They tell whether the
/// number has gone to something else since, so closing a socket needs no hook.
type Sockets = BTreeMap<RawFd, (u64, u64)>;

/// The standard library's lock, since a child can release it without touching anything else.
static SOCKETS: Mutex<Sockets> = Mutex::new(BTreeMap::new());
static FORKED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Sockets>>>> = const { Cell::new(None) };
}

unsafe extern "C" {
    fn pthread_atfork(
        before: extern "C" fn(),
        in_parent: extern "C" fn(),
        in_child: extern "C" fn(),
    ) -> c_int;
}

/// Whether this process was forked from one that had used the network through this library. It has
/// none of the threads then, and whatever it has inherited still belongs to the parent.
pub fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

/// Opens a socket that no child will hold. `open` must not block.
pub(super) fn keep_from_children(open: impl FnOnce() -> io::Result<Socket>) -> io::Result<Socket> {
    static HANDLERS: Once = Once::new();
    if is_forked() {
        return Err(io::Error::other("the process was forked from one that had used Genever"));
    }
    // SAFETY: the handlers only take our own lock and make system calls.
    HANDLERS.call_once(|| _ = unsafe { pthread_atfork(before, in_parent, in_child) });
    let mut sockets = lock();
    let socket = open()?;
    let status = rustix::fs::fstat(&socket)?;
    sockets.insert(socket.as_raw_fd(), (status.st_dev, status.st_ino));
    Ok(socket)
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
    FORKED.store(true, Ordering::Relaxed);
    let Some(sockets) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    let Ok(nowhere) = Socket::new(Domain::UNIX, Type::STREAM, None) else { return };
    for (&number, &identity) in sockets.iter() {
        // SAFETY: this is the only thread, and the descriptor is never closed here.
        let mut socket = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number) });
        if rustix::fs::fstat(&*socket).is_ok_and(|it| (it.st_dev, it.st_ino) == identity) {
            let _ = rustix::io::dup3(&nowhere, &mut socket, DupFlags::CLOEXEC);
        }
    }
}
