//! The paths to one peer, and sending checked operations along them.

use super::CopyQueue;
use super::bulk::Bulk;
use super::check::{Checked, Path};
use super::executor::PassContext;
use super::link::{Destination, EngineLink, Failure};
use super::main_stream::MainStream;
use super::nic::{Detour, Nics};
use crate::error::Result;
use crate::memory::{Address, MemoryKind};
use crate::settings::MAX_STREAMS;
use crate::wqe::Operation;

/// From this length, striping gains more than the round trip that a signal after it must wait.
const STRIPED_BYTES: u64 = 512 << 10;
/// With this much in flight to a peer, waking a stream thread is faster than queueing behind it.
const BACKLOG_BYTES: u64 = 64 << 10;

/// Everything that leads to one peer. Connections are opened at their first use, and all queues to the
/// peer share them.
#[derive(Debug)]
pub(super) struct Route {
    pub to: Destination,
    stream: MainStream,
    bulk: Bulk,
    /// On `tcp`: the payload of all queues' operations that are in flight.
    backlog: u64,
    /// The part of that on the dispatcher's connection, and on each stream thread's alone.
    loads: [u64; 1 + MAX_STREAMS],
    /// On `verbs`: one for each traffic class in use.
    nics: Vec<Nics>,
}

impl Route {
    pub fn new(to: Destination) -> Self {
        Self {
            to,
            stream: MainStream::default(),
            bulk: Bulk::default(),
            backlog: 0,
            loads: [0; _],
            nics: Vec::new(),
        }
    }

    /// Counts `bytes` more in flight on `path`, or fewer if they are negative.
    #[inline(always)]
    pub fn add_backlog(&mut self, path: Path, bytes: i64) {
        self.backlog = self.backlog.wrapping_add_signed(bytes);
        let load = match path {
            Path::Stream => &mut self.loads[0],
            Path::Bulk(stream) => &mut self.loads[1 + usize::from(stream)],
            Path::Memory | Path::Nic(_) | Path::Nics | Path::Striped => return,
        };
        *load = load.wrapping_add_signed(bytes);
    }

    /// Returns true if operations must be given their path by [`Route::spread`].
    #[inline(always)]
    pub fn has_choice(&self, pass: &PassContext) -> bool {
        match &self.to.link {
            EngineLink::Local => false,
            EngineLink::Tcp => pass.routing.streams > 1,
            EngineLink::Verbs(paths) => paths.fails_over,
        }
    }

    /// Chooses the TCP connections or the RDMA ports for an operation. `current` is the path of what its queue has in flight,
    /// and `run` the bytes that the queue has posted since it was idle or had anything short, this
    /// operation's included.
    ///
    /// A long run is striped like one long put. Queues that signal often would wait a round trip for each
    /// signal there, so with a backlog each of them takes one stream thread's connection instead. Between
    /// staging windows the dispatcher has little else to do, so its connection competes too, and the one with
    /// the least in flight wins.
    #[inline(always)]
    pub fn spread(
        &mut self,
        checked: &Checked,
        current: Option<Path>,
        run: u64,
        pass: &mut PassContext,
    ) -> Path {
        let is_long = run >= STRIPED_BYTES && checked.can_be_striped();
        match current {
            _ if matches!(self.to.link, EngineLink::Verbs(_)) => {
                self.choose_ports(&{ *checked }, is_long, pass)
            }
            _ if is_long => Path::Striped,
            Some(path @ (Path::Stream | Path::Bulk(_))) => path,
            _ if self.backlog < BACKLOG_BYTES || run == 0 => Path::Stream,
            _ if checked.part.is_staging => {
                let loads =
                    &self.loads[..pass.routing.staging_streams.min(pass.core.threads.len())];
                let (least, _) =
                    (0u8..).zip(loads).min_by_key(|&(_, load)| load).unwrap_or((0, &0));
                least.checked_sub(1).map_or(Path::Stream, Path::Bulk)
            }
            _ => Path::Bulk(self.bulk.next_stream(pass)),
        }
    }

    /// Starts an operation and returns its ticket on its path, or `None` if it has to wait.
    #[inline(always)]
    pub fn submit(&mut self, checked: Checked, pass: &mut PassContext) -> Result<Option<u64>> {
        Ok(match checked.path {
            Path::Memory => {
                execute(&checked, pass.copy_queue).map(|()| Some(pass.copy_queue.ticket()))?
            }
            // This passes a copy, or else every path would have to keep the operation in memory.
            Path::Nic(_) | Path::Nics => self.submit_verb(&{ checked }, pass),
            Path::Stream if !self.nics.is_empty() && !self.has_flushed_puts(pass) => None,
            Path::Stream => self.stream.submit(checked.for_peer(), &self.to, pass),
            Path::Bulk(only) => self.bulk.submit(checked.for_peer(), Some(only), &self.to, pass),
            Path::Striped => self.bulk.submit(checked.for_peer(), None, &self.to, pass),
        })
    }

    /// On `verbs`: returns the connections in the pass's traffic class, and the way around them.
    #[inline(always)]
    fn nics<'a, 'p>(
        &'a mut self,
        pass: &'a mut PassContext<'p>,
    ) -> Option<(&'a mut Nics, Detour<'a, 'p>)> {
        let EngineLink::Verbs(paths) = &self.to.link else { return None };
        let index =
            self.nics.iter().position(|nics| nics.class == pass.class).unwrap_or_else(|| {
                self.nics.push(Nics::new(paths, pass.class));
                self.nics.len() - 1
            });
        Some((&mut self.nics[index], Detour { stream: &mut self.stream, to: &self.to, pass }))
    }

    fn choose_ports(&mut self, checked: &Checked, is_long: bool, pass: &mut PassContext) -> Path {
        if checked.path == Path::Stream {
            return Path::Stream;
        }
        self.nics(pass)
            .map_or(Path::Stream, |(nics, mut detour)| nics.choose(checked, is_long, &mut detour))
    }

    fn submit_verb(&mut self, checked: &Checked, pass: &mut PassContext) -> Option<u64> {
        let (nics, mut detour) = self.nics(pass)?;
        nics.submit(checked, &mut detour)
    }

    /// Returns true if a signal on the stream may follow the puts that the NIC has made.
    fn has_flushed_puts(&mut self, pass: &mut PassContext) -> bool {
        let (routing, peer) = (pass.routing, self.to.peer.rank);
        let Some((nics, mut detour)) = self.nics(pass) else { return true };
        let (is_flushed, failure) = nics.flush_puts(&mut detour);
        // On a failed path the queue goes on waiting, and the group fails.
        if let Some(error) = failure {
            let rank = routing.member.rank;
            routing.abort.raise(format!("rank {rank} cannot reach rank {peer}: {error}"));
        }
        is_flushed
    }

    /// Returns the highest ticket of `path` that is complete, and any failure.
    pub fn progress(&mut self, path: Path, pass: &mut PassContext) -> (u64, Failure) {
        match path {
            Path::Memory => (pass.copy_queue.reached(), None),
            Path::Nic(_) | Path::Nics => self
                .nics(pass)
                .map_or((0, None), |(nics, mut detour)| nics.progress(path, &mut detour)),
            Path::Stream => self.stream.progress(),
            Path::Bulk(only) => self.bulk.progress(Some(only)),
            Path::Striped => self.bulk.progress(None),
        }
    }
}

/// Executes an operation on mapped memory.
#[inline(always)]
pub(super) fn execute(checked: &Checked, copy_queue: &mut CopyQueue) -> Result<()> {
    let length = checked.operation.length();
    // SAFETY: both ranges are checked and of one kind. `checked` borrows the locked table, and a window
    // is released only under that lock and after the copy queues have caught up.
    unsafe {
        match (&checked.operation, checked.local, checked.part.locate(checked.place)) {
            (Operation::Put { .. }, Some(local), Some(remote)) => {
                copy_queue.copy(local, remote, length)
            }
            (Operation::Get { .. }, Some(local), Some(remote)) => {
                copy_queue.copy(remote, local, length)
            }
            (Operation::PutInline { bytes, .. }, _, Some(remote)) => {
                let source = Address { at: bytes.as_ptr() as u64, kind: MemoryKind::Host };
                copy_queue.copy(source, remote, length)
            }
            (Operation::Add { addend, .. }, _, Some(remote)) => copy_queue.add(remote, *addend),
            (Operation::Atomic(operation), result, Some(remote)) => {
                copy_queue.atomic(remote, operation.atomic(), result)
            }
            _ => unreachable!("the memory path has its addresses"),
        }
    }
}
