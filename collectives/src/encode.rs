//! Writing programs in the form that the collective kernel reads.

use std::collections::HashMap;

use genever_kernels::collective::{self as kernel, Sharing, Step};
use zerocopy::IntoBytes;

use crate::schedule::{Fetch, Message, Move, Phase, Program, Reduction, Span, Stage};

/// Where a program lies in the code. Its variants follow one another, each with these counts.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub start: u64,
    pub phase_count: u32,
    pub step_count: u32,
}

/// The programs of one rank. Those that are equal, as most broadcasts of a large job are, share their bytes.
#[derive(Default)]
pub struct Code {
    pub image: Vec<u8>,
    starts: HashMap<Vec<u8>, u64>,
}

impl Code {
    pub fn add(&mut self, program: &Program) -> Entry {
        let variants: Vec<_> = program.variants.iter().map(|stages| encode(stages)).collect();
        let phase_count = variants.iter().map(|(phases, _)| phases.len()).max().unwrap_or(0);
        let step_count = variants.iter().map(|(_, steps)| steps.len()).max().unwrap_or(0);
        let mut bytes = Vec::new();
        for (phases, steps) in variants {
            // Zeros are phases that do nothing, and steps that no phase counts.
            bytes.extend(phases.as_bytes());
            bytes
                .resize(bytes.len() + (phase_count - phases.len()) * size_of::<kernel::Phase>(), 0);
            bytes.extend(steps.as_bytes());
            bytes.resize(bytes.len() + (step_count - steps.len()) * size_of::<Step>(), 0);
        }
        let start = *self.starts.entry(bytes).or_insert_with_key(|bytes| {
            self.image.extend(bytes);
            (self.image.len() - bytes.len()) as u64
        });
        Entry { start, phase_count: phase_count as u32, step_count: step_count as u32 }
    }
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

fn encode(stages: &[Stage]) -> (Vec<kernel::Phase>, Vec<Step>) {
    let (mut counts, mut steps) = (Vec::new(), Vec::new());
    let local = |data| step(Message { peer: 0, data: Some(data), via: None });
    for Stage { phase: Phase { waits, fetches, reduction, copies, sends }, is_silent } in stages {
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
        let sends = sends.iter().copied().map(step);
        steps.extend(
            sends.map(|send| if *is_silent { Step { via: kernel::SILENT, ..send } } else { send }),
        );
    }
    (counts, steps)
}
