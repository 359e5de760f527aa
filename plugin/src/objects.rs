//! Owns the objects that NCCL holds pointers to.
//!
//! Set-up and closing look their pointers up here, so a wrong one is an error and not a crash. The
//! data path follows them directly. An object may have a parent, and is dropped with that parent,
//! because NCCL closes a group without destroying the contexts that the application has left.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use genever_gin_abi::nccl::{Opaque, Status};
use genever_transport::{Error, Handle, Result, is_forked};
use parking_lot::Mutex;

use crate::edge::{Output, entry};

type Object = Arc<dyn Any + Send + Sync>;

/// Maps each object's address to its parent's address and the object.
static OBJECTS: Mutex<BTreeMap<usize, (usize, Object)>> = Mutex::new(BTreeMap::new());

/// Keeps `object` and returns its address. `parent` may be null.
pub fn keep<T: Any + Send + Sync>(parent: Opaque, object: Arc<T>) -> Opaque {
    let pointer = Arc::as_ptr(&object).cast_mut().cast();
    OBJECTS.lock().insert(pointer as usize, (parent as usize, object));
    pointer
}

/// Every table's `listen`: keeps the object that `open` makes, and writes its handle.
///
/// # Safety
/// `handle` and `listening` are null, or valid for writing.
pub unsafe fn listen<T: Any + Send + Sync>(
    handle: *mut c_void,
    listening: *mut Opaque,
    open: impl FnOnce() -> Result<(Handle, T)>,
) -> Status {
    entry("listen", || {
        // SAFETY: passed on to the caller.
        let (handle, listening) = unsafe { (Output::new(handle.cast())?, Output::new(listening)?) };
        let (address, object) = open()?;
        handle.set(address.to_bytes());
        listening.set(keep(null_mut(), Arc::new(object)));
        Ok(())
    })
}

pub fn find<T: Any + Send + Sync>(pointer: Opaque, what: &str) -> Result<Arc<T>> {
    if is_forked() {
        return Err(Error::Usage(format!("a forked process cannot use its parent's {what}")));
    }
    let object = OBJECTS.lock().get(&(pointer as usize)).map(|(_, object)| object.clone());
    object
        .and_then(|object| object.downcast().ok())
        .ok_or_else(|| Error::Usage(format!("{pointer:p} is not an open {what}")))
}

/// Returns true if the object at `pointer` was kept with `parent`.
pub fn is_child(parent: Opaque, pointer: Opaque) -> bool {
    OBJECTS
        .lock()
        .get(&(pointer as usize))
        .is_some_and(|&(kept_with, _)| kept_with == parent as usize)
}

/// Drops an object's children and then the object. Closing null, or an object that is already
/// closed, succeeds. In a forked child this does nothing, because the objects belong to the parent
/// process.
pub extern "C" fn close(pointer: Opaque) -> Status {
    entry("close", || {
        if is_forked() {
            return Ok(());
        }
        let mut objects = OBJECTS.lock();
        let Some(object) = objects.remove(&(pointer as usize)) else { return Ok(()) };
        let children: Vec<_> =
            objects.extract_if(.., |_, (parent, _)| *parent == pointer as usize).collect();
        // Unlock first, because dropping an object may wait for the GPU or a peer.
        drop(objects);
        drop((children, object));
        Ok(())
    })
}

/// `deregMr` and `deregMrSym`.
pub extern "C" fn close_child(_parent: Opaque, pointer: Opaque) -> Status {
    close(pointer)
}
