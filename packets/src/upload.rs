//! The copy engines that carry received packets to the GPU.
//!
//! A resident kernel waits for packets. An application's thread in `cudaFree` or a lazy kernel load waits for
//! that kernel, and meanwhile blocks every copy in its context. So the uploads come from a private context.

use std::sync::{Arc, Weak};

use genever_kernels::{Context, CopyEngines, SCRATCH_BYTES};
use genever_transport::Buffer;
use parking_lot::Mutex;

use crate::{Result, Space};

/// One queue's streams.
pub struct Uploader {
    /// Declared first, so that its copies have ended before the scratch memory is freed.
    pub engines: CopyEngines,
    _scratch: [Buffer; 2],
}

/// Returns an uploader for each queue, or none on host memory.
pub fn uploaders(space: &Space, queues: u32) -> Result<Vec<Uploader>> {
    let Some(primary) = space.context() else { return Ok(Vec::new()) };
    let context = private_context(primary);
    let uploader = |_| -> Result<_> {
        let gpu = space.allocate_private(SCRATCH_BYTES)?;
        let pinned = space.allocate_pinned(SCRATCH_BYTES)?;
        // SAFETY: both buffers are aligned, and the uploader keeps them.
        let engines = unsafe { CopyEngines::new(&context, gpu.address(), pinned.address())? };
        Ok(Uploader { engines, _scratch: [gpu, pinned] })
    };
    let all: Vec<_> = (0..queues).map(uploader).collect::<Result<_>>()?;
    if !all.iter().any(|it| it.engines.are_prompt()) {
        tracing::warn!(
            "uploads to this GPU take a millisecond or more, and packets will be that late. \
             Another process may be using it"
        );
    }
    Ok(all)
}

/// Returns the context that all ports of a GPU share, or `primary` if there can be none.
fn private_context(primary: &Arc<Context>) -> Arc<Context> {
    static ALL: Mutex<Vec<Weak<Context>>> = Mutex::new(Vec::new());
    let mut all = ALL.lock();
    all.retain(|context| context.strong_count() > 0);
    let gpu = primary.gpu();
    if let Some(context) = all.iter().filter_map(Weak::upgrade).find(|it| it.gpu() == gpu) {
        return context;
    }
    match gpu.private_context() {
        Ok(context) => {
            all.push(Arc::downgrade(&context));
            context
        }
        Err(error) => {
            tracing::warn!(
                "there is no private context to upload packets from: {error}. The application's context is \
                 used instead, where cudaFree or a lazy kernel load stops the packets. Leave 600 MiB of GPU \
                 memory free to avoid that"
            );
            primary.clone()
        }
    }
}
