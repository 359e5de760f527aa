//! Telling the engine kernel which queues and windows exist.
//!
//! The kernel reads one immutable directory for as long as it runs. A change uploads a new one and
//! waits until no kernel uses the old, so the kernel needs no locks and the data path no CUDA call.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use genever_kernels::engine::{Directory, WindowEntry};
use zerocopy::IntoBytes;

use super::launcher::KernelLauncher;
use crate::engine::queue_set::QueueStates;
use crate::error::{Fault, Result};
use crate::memory::{Buffer, Plan, Space};

/// What the kernel has been told.
#[derive(Debug, Default)]
pub(super) struct Published {
    /// The sets whose rings are in GPU memory.
    pub sets: Vec<Arc<QueueStates>>,
    directory: Option<Buffer>,
}

impl Published {
    /// Publishes `sets` and `windows`. When it returns, no kernel sees anything older.
    pub fn update(
        &mut self,
        space: &Space,
        launcher: &KernelLauncher,
        windows: &[WindowEntry],
        fault: &Fault,
    ) -> Result<()> {
        let queues: Vec<u64> = self.sets.iter().flat_map(|set| set.addresses()).collect();
        let mut plan = Plan(size_of::<Directory>());
        let (queues_at, windows_at) =
            (plan.add(queues.as_bytes().len()), plan.add(windows.as_bytes().len()));
        let memory = space.allocate_private(plan.0)?;
        let directory = Directory {
            queues: memory.address() + queues_at as u64,
            windows: memory.address() + windows_at as u64,
            queue_count: queues.len() as u32,
            window_count: windows.len() as u32,
        };
        let mut image = vec![0; plan.0];
        for (at, bytes) in [
            (0, directory.as_bytes()),
            (queues_at, queues.as_bytes()),
            (windows_at, windows.as_bytes()),
        ] {
            image[at..at + bytes.len()].copy_from_slice(bytes);
        }
        memory.write(0, &image)?;

        let (control, address) = (launcher.control(), memory.address());
        // The address may have been a directory before, and a starting kernel may not have replaced it yet.
        control.directory_in_use.store(0, Ordering::SeqCst);
        control.directory.store(address, Ordering::SeqCst);
        let _old = self.directory.replace(memory);
        // Pairs with the fence between a kernel's announcing its start and its reading the pointer.
        fence(Ordering::SeqCst);
        while launcher.is_running() && control.directory_in_use.load(Ordering::Acquire) != address {
            fault.check()?;
            std::thread::sleep(Duration::from_micros(20));
        }
        Ok(())
    }
}
