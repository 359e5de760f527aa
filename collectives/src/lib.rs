//! Collectives on Genever's queues. They run in GPU kernels where the group has a GPU, and in the
//! calling thread otherwise.

mod cpu;
mod gpu;
mod plan;

use genever_transport::{Buffer, Error, Group, MemoryKind, Result, Window};
use plan::{Plan, Vectors};
use zerocopy::IntoBytes;

/// Sums `f32` vectors across a group, with a reduce-scatter and an all-gather. Each element is summed
/// on one rank, in the order of the ranks, so all get the same bits.
#[derive(Debug)]
pub struct AllReduce {
    // In this order: nothing may run when the window goes, or reach the memory when it is freed.
    runner: Runner,
    window: Window,
    memory: Buffer,
    vectors: Vectors,
    capacity: usize,
    ranks: usize,
}

#[derive(Debug)]
enum Runner {
    Cpu(cpu::Runner),
    Gpu(gpu::Runner),
}

impl AllReduce {
    /// Makes room for vectors of up to `capacity` elements. Every rank must call this.
    pub fn new(group: &Group, capacity: usize) -> Result<Self> {
        let vectors = Vectors::new(capacity, group.ranks());
        let memory =
            group.agree("allocating the vectors", group.space().allocate(vectors.bytes()))?;
        // SAFETY: the memory is dropped after the window.
        let window =
            unsafe { group.register(memory.address(), memory.length() as u64, memory.kind())? };
        let runner = match memory.kind() {
            MemoryKind::Host => Runner::Cpu(cpu::Runner::new(group)?),
            MemoryKind::Gpu => Runner::Gpu(gpu::Runner::new(group)?),
        };
        Ok(Self { runner, window, memory, vectors, capacity, ranks: group.ranks() })
    }

    fn check(&self, count: usize) -> Result<()> {
        if count > self.capacity {
            return Err(Error::Usage(format!(
                "{count} elements do not fit vectors of {}",
                self.capacity
            )));
        }
        Ok(())
    }

    /// Sets this rank's input.
    pub fn write_input(&mut self, values: &[f32]) -> Result<()> {
        self.check(values.len())?;
        self.memory.write(self.vectors.input, values.as_bytes())
    }

    /// Reads the result.
    pub fn read_output(&self, values: &mut [f32]) -> Result<()> {
        self.check(values.len())?;
        self.memory.read(self.vectors.output, values.as_mut_bytes())
    }

    /// Sums the first `count` elements `times` times over, and waits for the end. Every rank must call
    /// this with the same count.
    pub fn run(&mut self, count: usize, times: usize) -> Result<()> {
        self.check(count)?;
        let (window, memory, vectors) = (&self.window, &self.memory, self.vectors);
        match &mut self.runner {
            Runner::Cpu(runner) => (0..times).try_for_each(|_| {
                runner.run(window, memory, vectors, Plan::new(count, self.ranks, 1))
            }),
            Runner::Gpu(runner) => runner.run(
                window,
                memory,
                vectors,
                Plan::new(count, self.ranks, plan::MAX_STRIPES),
                times,
            ),
        }
    }
}
