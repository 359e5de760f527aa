//! The data path of the net tables.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use genever_gin_abi::nccl::{Opaque, Status};
use genever_transport::net::{self, Buffer, MAX_GROUP, Region};
use genever_transport::{Error, Result};

use super::{Connection, Request};
use crate::edge::{Output, entry, input, inputs, unsigned};

/// Runs `start` on a connection, and gives NCCL the request for the id that it returns.
///
/// # Safety
/// The caller must follow NCCL's API contract.
unsafe fn post(
    connection: Opaque,
    request: *mut Opaque,
    start: impl FnOnce(&mut net::Connection) -> Result<Option<usize>>,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    let (connection, output) =
        unsafe { (input(connection.cast::<Connection>(), "connection")?, Output::new(request)?) };
    let id = start(&mut connection.inner.lock())?;
    output.set(id.map_or(null_mut(), |id| (&raw const connection.requests[id]).cast_mut().cast()));
    Ok(())
}

/// # Safety
/// `region` is null, or registered for `'a`.
unsafe fn buffer<'a>(data: *mut c_void, len: usize, tag: c_int, region: Opaque) -> Buffer<'a> {
    // SAFETY: passed on to the caller.
    Buffer { address: data as u64, len, tag, region: unsafe { region.cast::<Region>().as_ref() } }
}

/// Runs `work` on a group of buffers. `describe` gives the size and the tag of each.
///
/// # Safety
/// The caller must follow NCCL's API contract. `regions` may be null.
unsafe fn with_group<T>(
    count: usize,
    data: *const *mut c_void,
    regions: *const Opaque,
    describe: impl Fn(usize) -> (usize, c_int),
    work: impl FnOnce(&[Buffer]) -> Result<T>,
) -> Result<T> {
    let mut group = [Buffer { address: 0, len: 0, tag: 0, region: None }; MAX_GROUP];
    // SAFETY: passed on to the caller.
    unsafe {
        let regions = inputs(regions, count, "list of regions").unwrap_or(&[]);
        for (at, (place, &data)) in
            group.iter_mut().zip(inputs(data, count, "list of buffers")?).enumerate()
        {
            let (size, tag) = describe(at);
            *place = buffer(data, size, tag, regions.get(at).copied().unwrap_or(null_mut()));
        }
    }
    work(&group[..count])
}

fn group_size(count: c_int) -> Result<usize> {
    let size = unsigned(count, "number of buffers")?;
    if !(1..=MAX_GROUP).contains(&size) {
        return Err(Error::Usage(format!("a receive takes 1 to {MAX_GROUP} buffers, not {count}")));
    }
    Ok(size)
}

pub unsafe extern "C" fn send(
    connection: Opaque,
    data: *mut c_void,
    size: usize,
    tag: c_int,
    region: Opaque,
    _profiler: Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    entry("isend", || unsafe {
        post(connection, request, |end| end.send(buffer(data, size, tag, region)))
    })
}

pub unsafe extern "C" fn receive(
    connection: Opaque,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut usize,
    tags: *mut c_int,
    regions: *mut Opaque,
    _profiler: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    entry("irecv", || unsafe {
        let count = group_size(count)?;
        let (sizes, tags) =
            (inputs(sizes, count, "list of sizes")?, inputs(tags, count, "list of tags")?);
        with_group(
            count,
            data,
            regions,
            |at| (sizes[at], tags[at]),
            |group| post(connection, request, |end| end.receive(group)),
        )
    })
}

pub unsafe extern "C" fn flush(
    connection: Opaque,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut c_int,
    regions: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    entry("iflush", || unsafe {
        let count = group_size(count)?;
        let sizes = inputs(sizes, count, "list of sizes")?;
        let describe = |at: usize| (sizes[at].max(0) as usize, 0);
        with_group(count, data, regions, describe, |group| {
            post(connection, request, |end| end.flush(group))
        })
    })
}

pub unsafe extern "C" fn test(request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Status {
    // SAFETY: by NCCL's API contract, a request lies within its connection, and `sizes` has room
    // for its group.
    entry("test", || unsafe {
        let (request, done) = (input(request.cast::<Request>(), "request")?, Output::new(done)?);
        let report = |all: &[usize]| {
            for (at, &size) in all.iter().enumerate().filter(|_| !sizes.is_null()) {
                sizes.add(at).write(size as c_int);
            }
        };
        done.set(
            (*(request.connection as *const Connection))
                .inner
                .lock()
                .test(request.id, report)?
                .into(),
        );
        Ok(())
    })
}
