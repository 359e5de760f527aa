//! The all-reduce in a kernel.

use genever_kernels::Stream;
use genever_kernels::all_reduce::{AllReduce, Parameters, SIGNALS_PER_BLOCK};
use genever_kernels::channel::{ABORTED, Handle, explain};
use genever_transport::{Buffer, Error, Group, QueueOptions, Queues, Result, Window};
use zerocopy::IntoBytes;

use crate::plan::{MAX_STRIPES, Plan, Vectors};

/// Blocks share this many queues to each peer.
const CONTEXTS: usize = 4;

#[derive(Debug)]
pub struct Runner {
    /// First: dropping it waits for the kernels.
    stream: Stream,
    kernel: AllReduce,
    queues: Queues,
    status: Buffer,
    handle: Handle,
}

impl Runner {
    pub fn new(group: &Group) -> Result<Self> {
        let options = QueueOptions {
            contexts: CONTEXTS,
            signals: MAX_STRIPES * SIGNALS_PER_BLOCK,
            ..QueueOptions::default()
        };
        let queues = Queues::new(group, &options)?;
        let context = group
            .space()
            .context()
            .ok_or_else(|| Error::Internal("GPU memory without a GPU".to_owned()))?;
        let status = group.space().allocate_pinned(size_of::<u64>())?;
        let handle = Handle {
            contexts: queues.device_handle(),
            status: status.address(),
            timeout_ns: group.settings().timeout.as_nanos() as u64,
            context_count: CONTEXTS as u32,
            rank: group.rank() as u32,
            ranks: group.ranks() as u32,
            unused: 0,
        };
        Ok(Self {
            stream: Stream::new(context)?,
            kernel: AllReduce::load(context)?,
            queues,
            status,
            handle,
        })
    }

    pub fn run(
        &mut self,
        window: &Window,
        memory: &Buffer,
        vectors: Vectors,
        plan: Plan,
        times: usize,
    ) -> Result<()> {
        let parameters = Parameters {
            handle: self.handle,
            window: window.device_handle(),
            base: memory.address(),
            input: vectors.input as u64,
            output: vectors.output as u64,
            scratch: vectors.scratch as u64,
            count: plan.count as u64,
            part: plan.part as u64,
        };
        for _ in 0..times {
            // SAFETY: the vectors have room for any plan, the queues have signals for the most stripes,
            // and the owner drops the stream before either.
            unsafe { self.kernel.launch(&self.stream, plan.stripes as u32, &parameters)? };
        }
        while !self.stream.is_idle()? {
            if self.queues.check().is_err() {
                self.status.write(0, ABORTED.as_bytes())?;
            }
            std::thread::yield_now();
        }
        let mut status = 0u64;
        self.status.read(0, status.as_mut_bytes())?;
        if status != 0 {
            self.queues.check()?;
            return Err(Error::Remote(format!(
                "rank {}: {} (GENEVER_TIMEOUT)",
                self.handle.rank,
                explain(status)
            )));
        }
        Ok(())
    }
}
