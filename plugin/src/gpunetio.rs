//! The C calls that give queues and keys to kernels which use the open GPUNetIO device headers.
//!
//! NCCL's GDA-KI device code is built on those headers. So these are the queues that NCCL gets, and the
//! calls only read the addresses and keys out of NCCL's structures.

use std::ffi::c_uint;
use std::mem::offset_of;

use genever_gin_abi::device::{self, Context, QueueV0, QueueV1};
use genever_gin_abi::nccl::{Opaque, Status};
use genever_kernels::Stream;
use genever_transport::{Error, Group, Layout, QueueOptions, Queues, Result};
use zerocopy::{FromBytes, IntoBytes};

use crate::capi::{self, call};
use crate::edge::Output;

/// An endpoint's queues for GPUNetIO.
pub struct GpunetioQueues {
    queues: Queues,
    queue_bytes: usize,
    /// By context: where its queues start, and where their companions do.
    arrays: Vec<[u64; 2]>,
}

impl GpunetioQueues {
    fn new(group: &Group, contexts: usize, depth: usize, queue_bytes: usize) -> Result<Self> {
        let layouts = [
            (size_of::<QueueV0>(), Layout::V0, device::CONTEXT_V1_BYTES),
            (size_of::<QueueV1>(), Layout::V2, size_of::<Context>()),
        ];
        let known = layouts.into_iter().find(|&(bytes, ..)| bytes == queue_bytes).ok_or_else(|| {
            let [old, new] = layouts.map(|(bytes, ..)| bytes);
            Error::Usage(format!(
                "a doca_gpu_dev_verbs_qp of {queue_bytes} bytes is not known: Genever has those of {old} and {new}"
            ))
        });
        let (_, layout, context_bytes) = group.agree("choosing GPUNetIO's layout", known)?;
        // A set has companion queues only if it has counters.
        let options = QueueOptions { layout, contexts, depth, counters: 1, ..Default::default() };
        let queues = Queues::new(group, &options)?;
        const _: () =
            assert!(offset_of!(Context, gdqp) == 0 && offset_of!(Context, companion_gdqp) == 8);
        // SAFETY: the queues own an array of so many contexts.
        let read = |context| unsafe {
            read(group, queues.device_handle() + (context * context_bytes) as u64)
        };
        let arrays =
            group.agree("reading the queues' addresses", (0..contexts).map(read).collect())?;
        Ok(Self { queues, queue_bytes, arrays })
    }

    pub fn check(&self) -> Result<()> {
        self.queues.check()
    }
}

/// Copies a value from the group's GPU.
///
/// # Safety
/// `address` must be valid there.
unsafe fn read<T: FromBytes + IntoBytes>(group: &Group, address: u64) -> Result<T> {
    let context =
        group.space().context().ok_or_else(|| Error::Usage("there is no GPU".to_owned()))?;
    let mut value = T::new_zeroed();
    // SAFETY: passed on to the caller.
    unsafe { Stream::new(context)?.download(address, value.as_mut_bytes())? };
    Ok(value)
}

fn checked_rank(group: &Group, peer: c_uint) -> Result<usize> {
    let (peer, ranks) = (peer as usize, group.ranks());
    if peer < ranks {
        Ok(peer)
    } else {
        Err(Error::Usage(format!("there is no rank {peer} of {ranks}")))
    }
}

#[unsafe(no_mangle)]
extern "C" fn genever_gpunetio_create(
    endpoint: Opaque,
    contexts: c_uint,
    depth: c_uint,
    qp_bytes: usize,
) -> Status {
    call("genever_gpunetio_create", || {
        let endpoint = capi::find(endpoint)?;
        if endpoint.gpunetio.get().is_some() {
            return Err(Error::Usage("the endpoint has its GPUNetIO queues already".to_owned()));
        }
        let queues =
            GpunetioQueues::new(&endpoint.group, contexts as usize, depth as usize, qp_bytes)?;
        endpoint.gpunetio.get_or_init(|| queues);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn genever_gpunetio_get_qp(
    endpoint: Opaque,
    context: c_uint,
    peer: c_uint,
    qp: *mut u64,
    companion: *mut u64,
) -> Status {
    call("genever_gpunetio_get_qp", || {
        // SAFETY: the caller follows `genever.h`.
        let (qp, companion) = unsafe { (Output::new(qp)?, Output::new(companion).ok()) };
        let endpoint = capi::find(endpoint)?;
        let not_created = || Error::Usage("call genever_gpunetio_create first".to_owned());
        let GpunetioQueues { queue_bytes, arrays, .. } =
            endpoint.gpunetio.get().ok_or_else(not_created)?;
        let missing = || Error::Usage(format!("there is no context {context} of {}", arrays.len()));
        let [queues, companions] = *arrays.get(context as usize).ok_or_else(missing)?;
        let offset = (checked_rank(&endpoint.group, peer)? * queue_bytes) as u64;
        qp.set(queues + offset);
        if let Some(companion) = companion {
            companion.set(companions + offset);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn genever_gpunetio_get_keys(
    endpoint: Opaque,
    window: Opaque,
    peer: c_uint,
    lkey: *mut c_uint,
    rkey: *mut c_uint,
) -> Status {
    call("genever_gpunetio_get_keys", || {
        // SAFETY: the caller follows `genever.h`.
        let (lkey, rkey) = unsafe { (Output::new(lkey)?, Output::new(rkey)?) };
        let (group, open) = (&capi::find(endpoint)?.group, capi::find_window(window)?);
        if !crate::objects::is_child(endpoint, window) {
            return Err(Error::Usage("the window belongs to another endpoint".to_owned()));
        }
        let peer = checked_rank(group, peer)? as u64;
        // The keys stay big-endian, as kernels copy them into WQEs.
        // SAFETY: the window is open, and its description has a key for each rank of its group.
        unsafe {
            let described: device::Window = read(group, open.window().device_handle())?;
            rkey.set(read(group, described.rkeys + peer * size_of::<c_uint>() as u64)?);
            lkey.set(zerocopy::transmute!(described.lkey));
        }
        Ok(())
    })
}
