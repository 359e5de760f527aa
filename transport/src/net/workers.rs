//! Threads that carry the pieces of long messages. All connections of a process share them, so the
//! busy cores do not grow with NCCL's channels or peers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use genever_gin_abi::nccl::MAX_REQUESTS;
use parking_lot::Mutex;
use slab::Slab;

use super::backlog::Piece;
use super::flow::Flow;
use super::progress::{Direction, Progress};
use super::splice::Splicers;
use crate::error::{Fault, Result};
use crate::threads::{Poller, Thread};

/// One stream of a connection, with the pieces that wait for it.
pub(super) struct Strand {
    pub flow: Mutex<Flow>,
    pieces: ArrayQueue<Piece>,
}

impl Strand {
    pub fn new(flow: Flow) -> Self {
        Self { flow: Mutex::new(flow), pieces: ArrayQueue::new(MAX_REQUESTS) }
    }
}

/// A strand as its worker has it.
struct Task {
    strand: Arc<Strand>,
    progress: Arc<Progress>,
    /// The rest of the piece that is being received.
    current: Option<Piece>,
    /// Whether bytes wait to be sent.
    has_unsent: bool,
    /// Whether the line has had an event.
    signalled: bool,
}

impl Task {
    /// Makes a few system calls at most. Returns whether anything moved.
    fn step(&mut self, splicers: &Splicers) -> io::Result<bool> {
        let is_busy = self.signalled || self.has_unsent || self.current.is_some();
        if !is_busy && self.strand.pieces.is_empty() || self.progress.check().is_err() {
            return Ok(false);
        }
        match self.progress.direction {
            Direction::Send => self.send(splicers),
            Direction::Receive => self.receive(),
        }
    }

    fn send(&mut self, splicers: &Splicers) -> io::Result<bool> {
        let (mut flow, release) = (self.strand.flow.lock(), |id| self.progress.release(id));
        while let Some((backlog, piece)) = flow.backlog.as_mut().zip(self.strand.pieces.pop()) {
            // SAFETY: the request's buffer is ours until its pieces are released or the strand dismissed.
            unsafe { backlog.lend(piece) };
        }
        self.signalled = self.signalled && flow.hear(&release)?;
        if !flow.line.is_open() {
            flow.mend(&release)?;
            // What came behind the receiver's note brings no event of its own.
            self.signalled = flow.line.is_open();
        }
        let moved = flow.send(Some(splicers))?;
        self.has_unsent = flow.is_behind();
        Ok(moved || self.signalled)
    }

    fn receive(&mut self) -> io::Result<bool> {
        let mut flow = self.strand.flow.lock();
        self.signalled = false;
        let Some(piece) = self.current.take().or_else(|| self.strand.pieces.pop()) else {
            return if flow.line.is_at_rest() {
                Ok(false)
            } else {
                flow.mend(&|_| {}).map(|()| false)
            };
        };
        let was_open = flow.line.is_open();
        // SAFETY: the request's buffer is ours until its pieces are released or the strand dismissed.
        let moved = flow.receive(unsafe { piece.room() })?;
        if moved == piece.length {
            flow.acknowledge()?;
            self.progress.release(piece.request);
        } else {
            self.current = Some(piece.after(moved));
        }
        Ok(moved > 0 || was_open != flow.line.is_open())
    }
}

struct Worker {
    poller: Arc<Poller>,
    tasks: Mutex<Slab<Task>>,
}

impl Worker {
    fn pass(&self, splicers: &Splicers) -> bool {
        let (mut tasks, mut moved) = (self.tasks.lock(), false);
        self.poller.collect(|key| tasks.get_mut(key).map_or((), |task| task.signalled = true));
        for (_, task) in tasks.iter_mut() {
            moved |= task.step(splicers).unwrap_or_else(|error| {
                task.progress.fail(error);
                false
            });
        }
        moved
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("Worker")
    }
}

#[derive(Debug)]
pub(super) struct Workers {
    workers: Vec<(Arc<Worker>, Thread)>,
    fault: Arc<Fault>,
    /// For the workers, and for one calling thread at a time.
    pub splicers: Arc<Splicers>,
}

impl Workers {
    /// Starts at least one, since a peer may use more streams than we do.
    pub fn new(count: usize) -> Result<Self> {
        let splicers = Arc::new(Splicers::new(count + 1));
        let mut all = Self { workers: Vec::new(), fault: Arc::default(), splicers };
        for _ in 0..count.max(1) {
            let worker =
                Arc::new(Worker { poller: Arc::new(Poller::new()?), tasks: Mutex::default() });
            let (theirs, splicers) = (worker.clone(), all.splicers.clone());
            let work = move || theirs.poller.run(|_| Duration::MAX, || Ok(theirs.pass(&splicers)));
            all.workers.push((worker, Thread::spawn("genever-net", all.fault.clone(), work)?));
        }
        Ok(all)
    }

    pub fn check(&self) -> Result<()> {
        self.fault.check()
    }

    fn worker(&self, stream: usize) -> &Worker {
        &self.workers[(stream - 1) % self.workers.len()].0
    }

    /// Has a worker serve a connection's `stream`, which is not the first.
    pub fn hire(
        &self,
        stream: usize,
        strand: &Arc<Strand>,
        progress: &Arc<Progress>,
    ) -> Result<()> {
        let Worker { poller, tasks } = self.worker(stream);
        let mut tasks = tasks.lock();
        let entry = tasks.vacant_entry();
        strand.flow.lock().line.watch(poller.clone(), entry.key())?;
        let (strand, progress) = (strand.clone(), progress.clone());
        entry.insert(Task { strand, progress, current: None, has_unsent: false, signalled: true });
        poller.wake();
        Ok(())
    }

    pub fn push(&self, stream: usize, strand: &Strand, piece: Piece) {
        // A request has at most one piece here, so there is room.
        let _ = strand.pieces.push(piece);
        self.worker(stream).poller.wake();
    }

    /// When this returns, no worker touches the strand's buffers.
    pub fn dismiss(&self, stream: usize, strand: &Arc<Strand>) {
        self.worker(stream).tasks.lock().retain(|_, task| !Arc::ptr_eq(&task.strand, strand));
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.workers.iter().for_each(|(worker, _)| worker.poller.stop());
    }
}
