//! What all groups that use one GPU, or host memory, share whatever their backend.

use std::sync::Arc;

use parking_lot::RwLock;

use super::WindowTable;
use crate::error::{Fault, Result};
use crate::memory::Space;
use crate::runtime::PerProcess;

/// The windows of one memory space. A key is unique in it, so one group cannot use another's by mistake.
#[derive(Debug)]
pub(crate) struct WindowRegistry {
    pub table: RwLock<WindowTable>,
    /// The groups allocate from this space, and so share its pools.
    pub space: Space,
    /// The fault of the space's engine. Its CUDA context may be lost then, so new groups get a new registry.
    pub fault: Arc<Fault>,
}

impl WindowRegistry {
    /// Returns the process's registry for the GPU of `space`, or for host memory.
    pub fn shared(space: &Space) -> Result<Arc<Self>> {
        static REGISTRIES: PerProcess<WindowRegistry> = PerProcess::new();
        let gpu = |space: &Space| space.context().map(|context| context.gpu());
        REGISTRIES.get(
            |registry| gpu(&registry.space) == gpu(space) && registry.fault.check().is_ok(),
            || Ok(Self { table: RwLock::default(), space: space.clone(), fault: Arc::default() }),
        )
    }
}
