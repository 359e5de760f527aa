//! Running schedules in the collective kernel. All of them are uploaded once, so a call is one launch.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use genever_kernels::RawStream;
use genever_kernels::collective::{self as kernel, Job, Launcher, Sharing, Step};
use genever_transport::{Buffer, Endpoint, EndpointOptions, Error, Group, Result};
use zerocopy::IntoBytes;

use crate::communicator::{Plan, Region};
use crate::schedule::{Fetch, Message, Move, Phase, Reduction, ScheduleSpec, Span};

/// The most queues of a communicator. Each context has a queue to every rank, so in a large job
/// channels share contexts.
const MAX_QUEUES: usize = 512;

#[derive(Debug)]
pub struct Runner {
    /// Declared first, so that dropping it waits for the kernels before their memory is freed.
    launcher: Launcher,
    endpoint: Arc<Endpoint>,
    programs: HashMap<ScheduleSpec, Program>,
    code: Buffer,
}

/// Where a schedule lies in the code.
#[derive(Clone, Copy, Debug)]
struct Program {
    start: u64,
    phase_count: u32,
    step_count: u32,
}

impl Runner {
    pub fn new(group: &Group, contexts: usize, timeout: Duration) -> Result<Self> {
        let contexts = contexts.min(MAX_QUEUES / group.ranks()).max(1);
        let options = EndpointOptions { contexts, signals: 0, timeout: Some(timeout) };
        let endpoint = Arc::new(Endpoint::with_sole_senders(group, &options)?);
        group.agree("loading the collective kernel", Self::load(group, endpoint))
    }

    fn load(group: &Group, endpoint: Arc<Endpoint>) -> Result<Self> {
        let context = group.space().context();
        let context =
            context.ok_or_else(|| Error::Internal("GPU memory without a GPU".to_owned()))?;
        let mut image = Vec::new();
        let program =
            |spec: ScheduleSpec| (spec, encode(&spec.phases(group.rank() as u32), &mut image));
        let programs = ScheduleSpec::all(group.ranks() as u32).map(program).collect();
        let code = group.space().allocate_private(image.len())?;
        code.write(0, &image)?;
        Ok(Self { launcher: Launcher::new(context)?, endpoint, programs, code })
    }

    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    /// # Safety
    /// The stream must exist, and the plan's regions must be valid whenever the kernel runs.
    pub unsafe fn enqueue(&mut self, plan: &Plan, stream: RawStream) -> Result<()> {
        let Plan { call, spec, geometry, scratch, regions } = plan;
        let program = self.programs[spec];
        let job = Job {
            device: self.endpoint.device_handle(),
            regions: regions.map(region),
            program: self.code.address() + program.start,
            total_bytes: geometry.total_bytes as u64,
            part_bytes: geometry.part_bytes as u64,
            piece_bytes: geometry.piece_bytes as u64,
            slot_bytes: geometry.slot_bytes as u64,
            half_bytes: scratch.half_bytes as u64,
            lane_bytes: scratch.channel_bytes as u64,
            phase_count: program.phase_count,
            step_count: program.step_count,
            widening: geometry.widening as u32,
            datatype: call.datatype as u32,
            operation: call.operation as u32,
            registered: spec.registered.into(),
        };
        let blocks = geometry.rounds().min(scratch.channels) as u32;
        self.endpoint.prepare();
        // SAFETY: the caller vouches for the regions and the stream; the rest outlives the launcher.
        unsafe { self.launcher.launch(stream, blocks, &job) }.map_err(Error::from)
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
        mapped: held.mapped,
    })
}

/// `Span` of `kernels/cuda/collective/job.cuh`.
fn span(span: Option<Span>) -> u32 {
    let (area, index) = match span {
        Some(Span::Input(part)) => (0, part),
        Some(Span::Output(part)) => (1, part),
        Some(Span::Slot(slot)) => (2, slot),
        Some(Span::Partial(slot)) => (3, slot),
        None => (4, 0),
    };
    area << 28 | index
}

fn step(Message { peer, data, via }: Message) -> Step {
    Step {
        peer,
        part: data.map_or(0, |data| data.part),
        from: span(data.map(|data| data.from)),
        to: span(data.map(|data| data.to)),
        via: span(via.map(Span::Slot)),
    }
}

/// Appends a schedule to `image`.
fn encode(phases: &[Phase], image: &mut Vec<u8>) -> Program {
    let (mut counts, mut steps) = (Vec::new(), Vec::new());
    let local = |data| step(Message { peer: 0, data: Some(data), via: None });
    for Phase { waits, fetches, reduction, copies, sends } in phases {
        let fetched: HashMap<_, _> = fetches.iter().map(|it| (Span::Slot(it.via), it)).collect();
        let terms = reduction.iter().flat_map(|&Reduction { part, ref terms, to }| {
            let fetched = &fetched;
            terms.iter().map(move |&from| match fetched.get(&from) {
                None => local(Move { part, from, to }),
                Some(&&Fetch { peer, via }) => {
                    let data = Some(Move { part, from: Span::Input(part), to });
                    step(Message { peer, data, via: Some(via) })
                }
            })
        });
        let source = |message: &Message| message.data.map(|data| (data.part, data.from));
        let common = sends.first().and_then(source);
        let common = common.filter(|_| sends.iter().all(|message| source(message) == common));
        let result = reduction.as_ref().map(|reduction| (reduction.part, reduction.to));
        let sharing = match common {
            None => Sharing::Nothing,
            Some(_) if common == result && copies.is_empty() => Sharing::Result,
            Some(_) => Sharing::Source,
        };
        counts.push(kernel::Phase {
            waits: waits.len() as u32,
            terms: terms.clone().count() as u32,
            copies: copies.len() as u32,
            sends: sends.len() as u32,
            sharing,
        });
        steps.extend(waits.iter().map(|&peer| step(Message { peer, data: None, via: None })));
        steps.extend(terms.chain(copies.iter().copied().map(local)));
        steps.extend(sends.iter().copied().map(step));
    }
    let start = image.len() as u64;
    image.extend(counts.as_bytes());
    image.extend(steps.as_bytes());
    Program { start, phase_count: counts.len() as u32, step_count: steps.len() as u32 }
}
