//! Running schedules in the collective kernel. All of them are uploaded once, so a call is one launch.

use std::collections::HashMap;
use std::sync::Arc;

use genever_kernels::RawStream;
use genever_kernels::collective::{self as kernel, Extension, Job, Launcher};
use genever_transport::{Buffer, Endpoint, Error, Group, Result};

use crate::encode::{Code, Entry};
use crate::plan::{Plan, Region};
use crate::schedule::{Program, Schedule};

/// Up to this length, the copies of a phase run side by side. A longer one keeps a whole block busy.
const SHORT_BYTES: u32 = 32 << 10;

#[derive(Debug)]
pub struct Runner {
    /// Declared first, so that dropping it waits for the kernels before their memory is freed.
    launcher: Launcher,
    endpoint: Arc<Endpoint>,
    entries: HashMap<Schedule, Entry>,
    code: Buffer,
}

impl Runner {
    pub fn new(
        group: &Group,
        endpoint: Endpoint,
        programs: &HashMap<Schedule, Program>,
    ) -> Result<Self> {
        let context = group.space().context();
        let context =
            context.ok_or_else(|| Error::Internal("GPU memory without a GPU".to_owned()))?;
        let mut written = Code::default();
        let entries =
            programs.iter().map(|(&schedule, program)| (schedule, written.add(program))).collect();
        let code = group.space().allocate_private(written.image.len())?;
        code.write(0, &written.image)?;
        Ok(Self { launcher: Launcher::new(context)?, endpoint: Arc::new(endpoint), entries, code })
    }

    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    /// # Safety
    /// The stream must exist, and the plan's regions must be valid whenever the kernel runs.
    pub unsafe fn enqueue(&mut self, plan: &Plan, stream: RawStream) -> Result<()> {
        let Plan { call, schedule, program, geometry, scratch, regions, queue_region } = plan;
        let entry = self.entries[schedule];
        let job = Job {
            device: self.endpoint.device_handle(),
            regions: regions.map(region),
            program: self.code.address() + entry.start,
            total_bytes: geometry.total_bytes as u64,
            part_bytes: geometry.part_bytes as u64,
            piece_bytes: geometry.piece_bytes as u64,
            slot_bytes: geometry.piece_bytes as u64,
            half_bytes: scratch.main.half_bytes as u64,
            lane_bytes: scratch.main.channel_bytes as u64,
            phase_count: entry.phase_count,
            step_count: entry.step_count,
            widening: geometry.widening as u32,
            datatype: call.datatype as u32,
            operation: call.operation as u32,
            registered: program.outline.registered.into(),
        };
        let mut extension = Extension::plain(&job);
        extension.queue_region = region(*queue_region);
        extension.slots_at = geometry.queue_slots_at as u64;
        extension.slot_bytes = geometry.queue_slot_bytes() as u64;
        extension.half_bytes = scratch.for_queues().half_bytes as u64;
        extension.channel_bytes = scratch.for_queues().channel_bytes as u64;
        extension.first_queue_slot = program.outline.first_queue_slot;
        extension.variants = program.variants.len() as u32;
        extension.short_bytes = SHORT_BYTES;
        let blocks = geometry.rounds().min(scratch.channels) as u32;
        self.endpoint.prepare();
        // SAFETY: the caller vouches for the regions and the stream; the rest outlives the launcher.
        unsafe { self.launcher.launch_extended(stream, blocks, &job, &extension) }
            .map_err(Error::from)
    }

    pub fn wait(&self) -> Result<()> {
        self.endpoint.supervise(|| Ok(self.launcher.is_idle()?))
    }
}

impl Drop for Runner {
    /// Aborts the kernels after a failure. Dropping the launcher alone would wait for ever if a
    /// peer has died.
    fn drop(&mut self) {
        if self.wait().is_err() {
            self.endpoint.abort();
        }
    }
}

fn region(Region { base, window }: Region) -> kernel::Region {
    let unregistered = kernel::Region { base, ..kernel::Region::default() };
    window.map_or(unregistered, |held| kernel::Region {
        base,
        window: held.window.device_handle(),
        offset: held.offset,
        mapped: held.mapping.table_address(),
    })
}
