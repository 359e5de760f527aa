//! Operations as verbs on one connection.
//!
//! A NIC's completion does not mean that its writes have reached a GPU: they may still be on the way
//! through PCIe, and only a read along the same way flushes them. So two cases take one more verb.
//! A get into GPU memory completes only after the NIC has read a byte of it back, by sending that to
//! the peer. And puts into a peer's GPU are read back before a signal for them comes another way.

use genever_rdma::{MAX_INLINE, OneSided, Region, Result};

use crate::engine::check::Checked;
use crate::memory::MemoryKind;
use crate::window::WindowTable;
use crate::wqe::Place;

/// An operation on registered memory, without the peer's end. This rank's end is a region and an offset.
#[derive(Clone, Copy)]
pub(in crate::engine) enum Verb<'a> {
    Write { from: (&'a Region, u64), length: usize },
    WriteInline { bytes: &'a [u8] },
    Read { into: (&'a Region, u64), length: usize, into_gpu: bool },
    Add { addend: u64 },
}

const _: () = assert!(crate::wqe::MAX_INLINE <= MAX_INLINE);

pub(super) struct Wire {
    pub end: OneSided,
    /// The index of the ports that it joins.
    port: usize,
    /// The highest ticket that is complete and visible.
    pub visible: u64,
    /// The last get into GPU memory that is not visible yet: its ticket, and a byte of it.
    unseen: Option<(u64, Region, u64)>,
    /// The ticket of the write that reads such a byte, and the tickets that it makes visible.
    reading_back: Option<(u64, u64)>,
    /// The last put into the peer's GPU, if no read or add has followed it.
    unflushed_put: Option<Place>,
    /// The ticket of the last read that flushes puts.
    flushed_at: u64,
}

impl Wire {
    pub fn new(end: OneSided, port: usize) -> Self {
        Self {
            end,
            port,
            visible: 0,
            unseen: None,
            reading_back: None,
            unflushed_put: None,
            flushed_at: 0,
        }
    }

    /// Adds an operation to the batch. Returns its ticket, or `None` if it has to wait.
    #[inline(always)]
    pub fn post(&mut self, checked: &Checked) -> Result<Option<u64>> {
        let (verb, region) = checked.verb(self.port).expect("a path is chosen by its regions");
        let theirs = (&region, checked.place.offset);
        let ticket = match verb {
            Verb::Write { from, length } => self.end.write(from, theirs, length),
            Verb::WriteInline { bytes } => self.end.write_inline(bytes, theirs),
            Verb::Read { into, length, .. } => self.end.read(into, theirs, length),
            Verb::Add { addend } => self.end.fetch_add(theirs, addend),
        };
        let Some(ticket) = ticket? else { return Ok(None) };
        match verb {
            Verb::Read { into: (region, offset), into_gpu: true, .. } => {
                self.unseen = Some((ticket, region.clone(), offset));
            }
            Verb::Add { .. } => self.unflushed_put = None,
            Verb::Read { .. } => {}
            _ if checked.part.kind == MemoryKind::Host => {}
            _ if self.port == 0 => self.unflushed_put = Some(checked.place),
            // The signal will never come through this port.
            _ => self.end.append_read_back(theirs)?,
        }
        Ok(Some(ticket))
    }

    /// Has the puts into the GPU of rank `peer` read back, if there is room.
    pub fn flush_puts(&mut self, windows: &WindowTable, group: u32, peer: usize) -> Result<()> {
        let Some(place) = self.unflushed_put else { return Ok(()) };
        match windows.part(group, peer, place, 1).ok().and_then(|part| part.region(self.port)) {
            Some(region) => {
                if let Some(ticket) = self.end.read_back((&region, place.offset))? {
                    (self.unflushed_put, self.flushed_at) = (None, ticket);
                }
            }
            // A window that is gone needs no flush.
            None => self.unflushed_put = None,
        }
        Ok(())
    }

    pub fn has_flushed_puts(&self) -> bool {
        self.unflushed_put.is_none() && self.visible >= self.flushed_at
    }

    /// Posts the batch, and raises `visible`. What has succeeded before a failure still counts.
    pub fn advance(&mut self) -> Result<()> {
        let polled = self.end.flush().and_then(|()| self.end.poll());
        let completed = self.end.completed();
        if let Some((_, covered)) = self.reading_back.take_if(|(ticket, _)| *ticket <= completed) {
            self.visible = covered;
            self.unseen.take_if(|(ticket, ..)| *ticket <= covered);
        }
        match &self.unseen {
            None => self.visible = completed,
            Some((_, region, offset))
                if polled.is_ok() && self.reading_back.is_none() && completed > self.visible =>
            {
                let ticket = self.end.write_back((region, *offset))?;
                self.reading_back = ticket.map(|ticket| (ticket, completed));
                self.end.flush()?;
            }
            Some(_) => {}
        }
        polled.map(drop)
    }
}
