//! Operations as verbs, on one connection to one peer.
//!
//! A NIC's completion does not mean that its writes have reached a GPU: they may still be on the way
//! through PCIe, and only a read along the same way pushes them. So two cases take one more verb.
//! A get into GPU memory completes only after the NIC has read a byte of it back, by writing that to
//! the peer's sink. And puts into a peer's GPU are read back before a stream brings a signal for them.

use std::sync::Arc;

use genever_rdma::{MAX_INLINE, OneSided, Region, RegisterOptions, RemoteRegion, TrafficClass};

use super::{Dialler, Pending, Port};
use crate::error::{Error, Result};
use crate::memory::{Buffer, Space};
use crate::rendezvous::Handle;

/// A registered byte that takes what is read back, from either side. Nothing looks at it.
pub(crate) struct Sink {
    /// First, so that the NIC loses access before the memory is freed.
    pub region: Region,
    _memory: Buffer,
}

impl Sink {
    pub fn new(port: &Port) -> Result<Self> {
        let memory = Space::host().allocate(1)?;
        // SAFETY: the memory is dropped after the region, which no one clones.
        let region = unsafe { port.nic.register(memory.address(), 1, RegisterOptions::default())? };
        Ok(Self { region, _memory: memory })
    }
}

/// What all of a group's connections share.
pub(crate) struct Fabric {
    pub dialler: Dialler,
    pub sink: Sink,
    /// By rank.
    pub sinks: Vec<RemoteRegion>,
}

impl std::fmt::Debug for Fabric {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Fabric({})", self.dialler.port.nic)
    }
}

/// An operation on registered memory. Each end is a region and an offset.
#[derive(Clone, Copy)]
pub(crate) enum Verb<'a> {
    Write {
        from: (&'a Region, u64),
        to: (&'a RemoteRegion, u64),
        length: usize,
    },
    WriteInline {
        bytes: &'a [u8],
        to: (&'a RemoteRegion, u64),
    },
    Read {
        into: (&'a Region, u64),
        from: (&'a RemoteRegion, u64),
        length: usize,
        into_gpu: bool,
    },
    /// Reads one byte into the sink, and so pushes all earlier writes.
    ReadBack {
        from: (&'a RemoteRegion, u64),
    },
    Add {
        to: (&'a RemoteRegion, u64),
        addend: u64,
    },
}

const _: () = assert!(crate::queue::MAX_INLINE <= MAX_INLINE);

enum State {
    Connecting(Pending<OneSided>),
    Open(Box<OneSided>),
    Failed(Error),
}

pub(crate) struct NicPath {
    pub class: TrafficClass,
    fabric: Arc<Fabric>,
    peer: usize,
    state: State,
    /// The highest ticket that is complete and visible.
    visible: u64,
    /// The last get into GPU memory that is not visible yet: its ticket, and a byte of it.
    unseen: Option<(u64, Region, u64)>,
    /// The ticket of the write that reads such a byte, and the tickets that it makes visible.
    reading_back: Option<(u64, u64)>,
}

impl NicPath {
    pub fn open(fabric: &Arc<Fabric>, peer: usize, handle: Handle, class: TrafficClass) -> Self {
        let state = State::Connecting(fabric.dialler.dial(handle, class));
        Self {
            class,
            fabric: fabric.clone(),
            peer,
            state,
            visible: 0,
            unseen: None,
            reading_back: None,
        }
    }

    /// Adds a verb to the batch, and returns its ticket, or `None` if it has to wait. A failed path
    /// gives a ticket that never completes, so that the queue learns of the fault.
    pub fn submit(&mut self, verb: Verb) -> Option<u64> {
        if let State::Connecting(pending) = &self.state {
            self.state =
                pending.poll()?.map_or_else(State::Failed, |end| State::Open(Box::new(end)));
        }
        let State::Open(end) = &mut self.state else { return Some(u64::MAX) };
        let ticket = match verb {
            Verb::Write { from, to, length } => end.write(from, to, length),
            Verb::WriteInline { bytes, to } => end.write_inline(bytes, to),
            Verb::Read { into, from, length, .. } => end.read(into, from, length),
            Verb::ReadBack { from } => end.read((&self.fabric.sink.region, 0), from, 1),
            Verb::Add { to, addend } => end.fetch_add(to, addend),
        };
        let ticket = ticket.unwrap_or_else(|error| {
            self.state = State::Failed(error.into());
            Some(u64::MAX)
        })?;
        if let Verb::Read { into: (region, offset), into_gpu: true, .. } = verb {
            self.unseen = Some((ticket, region.clone(), offset));
        }
        Some(ticket)
    }

    /// Posts the batch. Returns the highest complete ticket, and whether more can complete.
    pub fn progress(&mut self) -> (u64, Result<()>) {
        if let Err(error) = self.advance() {
            if let (State::Open(end), None) = (&self.state, &self.unseen) {
                self.visible = end.completed();
            }
            (self.state, self.unseen) = (State::Failed(error), None);
        }
        (
            self.visible,
            if let State::Failed(error) = &self.state { Err(error.clone()) } else { Ok(()) },
        )
    }

    fn advance(&mut self) -> Result<()> {
        let State::Open(end) = &mut self.state else { return Ok(()) };
        end.flush()?;
        let completed = end.poll()?;
        if let Some((_, covered)) = self.reading_back.take_if(|(ticket, _)| *ticket <= completed) {
            self.visible = covered;
            self.unseen.take_if(|(ticket, ..)| *ticket <= covered);
        }
        match &self.unseen {
            None => self.visible = completed,
            Some((_, region, offset))
                if self.reading_back.is_none() && completed > self.visible =>
            {
                let ticket = end.write((region, *offset), (&self.fabric.sinks[self.peer], 0), 1)?;
                self.reading_back = ticket.map(|ticket| (ticket, completed));
                end.flush()?;
            }
            Some(_) => {}
        }
        Ok(())
    }
}

impl std::fmt::Debug for NicPath {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "NicPath(to rank {}, {:?})", self.peer, self.class)
    }
}
