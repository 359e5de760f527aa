//! Operations as verbs, on one connection to one peer.
//!
//! A NIC's completion does not mean that its writes have reached a GPU: they may still be on the way
//! through PCIe, and only a read along the same way flushes them. So two cases take one more verb.
//! A get into GPU memory completes only after the NIC has read a byte of it back, by writing that to
//! the peer's sink. And puts into a peer's GPU are read back before a stream brings a signal for them.

use std::sync::Arc;

use genever_rdma::{MAX_INLINE, OneSided, Region, RemoteRegion, TrafficClass};

use super::check::Checked;
use super::link::{Failure, LinkError};
use super::verbs::VerbsLink;
use crate::memory::MemoryKind;
use crate::ranks::Peer;
use crate::verbs::Pending;
use crate::window::WindowTable;
use crate::wqe::Place;

/// An operation on registered memory. Each end is a region and an offset.
#[derive(Clone, Copy)]
pub(super) enum Verb<'a> {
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
    /// Reads one byte into the sink, and so flushes all earlier writes.
    ReadBack {
        from: (&'a RemoteRegion, u64),
    },
    Add {
        to: (&'a RemoteRegion, u64),
        addend: u64,
    },
}

const _: () = assert!(crate::wqe::MAX_INLINE <= MAX_INLINE);

enum State {
    Connecting(Pending<OneSided>),
    Open(Box<OneSided>),
    Failed(Arc<LinkError>),
}

impl State {
    fn failed(error: impl Into<LinkError>) -> Self {
        Self::Failed(Arc::new(error.into()))
    }
}

/// The verbs to one peer in one traffic class.
pub(super) struct NicPath {
    pub class: TrafficClass,
    link: Arc<VerbsLink>,
    peer: usize,
    state: State,
    /// The highest ticket that is complete and visible.
    visible: u64,
    /// The last get into GPU memory that is not visible yet: its ticket, and a byte of it.
    unseen: Option<(u64, Region, u64)>,
    /// The ticket of the write that reads such a byte, and the tickets that it makes visible.
    reading_back: Option<(u64, u64)>,
    /// The last put into the peer's GPU, if no read or add has followed it.
    unflushed_put: Option<Place>,
    /// The ticket of the last read that flushes puts.
    flushed_at: u64,
}

impl NicPath {
    pub fn open(link: &Arc<VerbsLink>, peer: &Peer, class: TrafficClass) -> Self {
        Self {
            class,
            link: link.clone(),
            peer: peer.rank,
            state: State::Connecting(link.connector.dial(peer.handle, class)),
            visible: 0,
            unseen: None,
            reading_back: None,
            unflushed_put: None,
            flushed_at: 0,
        }
    }

    /// Starts an operation whose memory is registered. Returns its ticket, or `None` if it has to wait.
    pub fn submit(&mut self, checked: &Checked) -> Option<u64> {
        let verb = checked.verb()?;
        let Some(ticket) = self.post(verb) else {
            // What fills the send queue may belong to no WQE, and then nobody else makes room.
            self.progress();
            return None;
        };
        match verb {
            Verb::Write { .. } | Verb::WriteInline { .. }
                if checked.part.kind == MemoryKind::Gpu =>
            {
                self.unflushed_put = Some(checked.place);
            }
            Verb::Add { .. } => self.unflushed_put = None,
            _ => {}
        }
        Some(ticket)
    }

    /// Takes a step toward flushing the NIC's puts into the peer's GPU. Returns true once they are there, so
    /// that a signal on a stream may follow them, and any failure.
    pub fn flush_puts(&mut self, windows: &WindowTable, group: u32) -> (bool, Failure) {
        if let Some(place) = self.unflushed_put {
            match windows.part(group, self.peer, place, 1).ok().and_then(|part| part.region()) {
                Some(region) => {
                    if let Some(ticket) = self.post(Verb::ReadBack { from: (region, place.offset) })
                    {
                        (self.unflushed_put, self.flushed_at) = (None, ticket);
                    }
                }
                // A window that is gone needs no flush.
                None => self.unflushed_put = None,
            }
        }
        let (reached, failure) = self.progress();
        (self.unflushed_put.is_none() && reached >= self.flushed_at, failure)
    }

    /// Adds a verb to the batch, and returns its ticket, or `None` if it has to wait. A failed path
    /// gives a ticket that never completes, so that the queue learns of the fault.
    fn post(&mut self, verb: Verb) -> Option<u64> {
        if let State::Connecting(pending) = &self.state {
            self.state =
                pending.poll()?.map_or_else(State::failed, |end| State::Open(Box::new(end)));
        }
        let State::Open(end) = &mut self.state else { return Some(u64::MAX) };
        let ticket = match verb {
            Verb::Write { from, to, length } => end.write(from, to, length),
            Verb::WriteInline { bytes, to } => end.write_inline(bytes, to),
            Verb::Read { into, from, length, .. } => end.read(into, from, length),
            Verb::ReadBack { from } => end.read((&self.link.sink.region, 0), from, 1),
            Verb::Add { to, addend } => end.fetch_add(to, addend),
        };
        let ticket = ticket.unwrap_or_else(|error| {
            self.state = State::failed(error);
            Some(u64::MAX)
        })?;
        if let Verb::Read { into: (region, offset), into_gpu: true, .. } = verb {
            self.unseen = Some((ticket, region.clone(), offset));
        }
        Some(ticket)
    }

    /// Posts the batch. Returns the highest complete ticket, and any failure.
    pub fn progress(&mut self) -> (u64, Failure) {
        if let Err(error) = self.advance() {
            if let (State::Open(end), None) = (&self.state, &self.unseen) {
                self.visible = end.completed();
            }
            (self.state, self.unseen) = (State::failed(error), None);
        }
        match &self.state {
            State::Failed(error) => (self.visible, Some(error.clone())),
            State::Connecting(_) | State::Open(_) => (self.visible, None),
        }
    }

    fn advance(&mut self) -> genever_rdma::Result<()> {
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
                let ticket = end.write((region, *offset), (&self.link.sinks[self.peer], 0), 1)?;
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
