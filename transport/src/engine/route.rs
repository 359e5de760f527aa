//! The paths to one peer, and sending checked operations along them.

use genever_rdma::TrafficClass;

use super::CopyQueue;
use super::bulk::Bulk;
use super::check::{Checked, Path};
use super::executor::PassContext;
use super::link::{Destination, EngineLink, Failure};
use super::nic::NicPath;
use super::stream::{Connection, OperationSender, Stripes};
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
    /// The connection that the dispatcher's thread drives, and how many operations it has been given.
    stream: Option<OperationSender>,
    submitted: u64,
    bulk: Bulk,
    /// On `tcp`: the payload of all queues' operations that are in flight.
    backlog: u64,
    /// The part of that on the dispatcher's connection, and on each stream thread's alone.
    loads: [u64; 1 + MAX_STREAMS],
    /// On `verbs`: one for each traffic class in use.
    nics: Vec<NicPath>,
}

impl Route {
    pub fn new(to: Destination) -> Self {
        Self {
            to,
            stream: None,
            submitted: 0,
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
            Path::Memory | Path::Nic | Path::Striped => return,
        };
        *load = load.wrapping_add_signed(bytes);
    }

    /// Chooses the TCP connections for an operation. `current` is the path of what its queue has in flight,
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
        pass: &PassContext,
    ) -> Path {
        match current {
            _ if run >= STRIPED_BYTES && checked.can_be_striped() => Path::Striped,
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
        let operation = || checked.operation.with_remote_key(checked.part.key);
        Ok(match checked.path {
            Path::Memory => {
                execute(&checked, pass.copy_queue).map(|()| Some(pass.copy_queue.ticket()))?
            }
            // This passes a copy, or else every path would have to keep the operation in memory.
            Path::Nic => self.submit_verb(&{ checked }, pass),
            Path::Stream if !self.nics.is_empty() && !self.has_flushed_puts(pass) => None,
            Path::Stream => {
                let sender = self.stream.get_or_insert_with(|| open_stream(&self.to, pass));
                if !sender.has_room(self.submitted) {
                    return Ok(None);
                }
                sender.push(operation(), Stripes::ALL, false);
                self.submitted += 1;
                Some(self.submitted)
            }
            Path::Bulk(only) => self.bulk.submit(operation(), Some(only), &self.to, pass),
            Path::Striped => self.bulk.submit(operation(), None, &self.to, pass),
        })
    }

    fn nic(&mut self, class: TrafficClass) -> Option<&mut NicPath> {
        self.nics.iter_mut().find(|nic| nic.class == class)
    }

    fn submit_verb(&mut self, checked: &Checked, pass: &PassContext) -> Option<u64> {
        if self.nic(pass.class).is_none()
            && let EngineLink::Verbs(link) = &self.to.link
        {
            self.nics.push(NicPath::open(link, &self.to.peer, pass.class));
        }
        self.nic(pass.class)?.submit(checked)
    }

    /// Returns true if a signal on the stream may follow the puts that the NIC has made.
    fn has_flushed_puts(&mut self, pass: &PassContext) -> bool {
        let (member, peer) = (pass.routing.member, self.to.peer.rank);
        let Some(nic) = self.nic(pass.class) else { return true };
        let (is_flushed, failure) = nic.flush_puts(pass.windows, member.group);
        // On a failed path the queue goes on waiting, and the group fails.
        if let Some(error) = failure {
            pass.routing
                .abort
                .raise(format!("rank {} cannot reach rank {peer}: {error}", member.rank));
        }
        is_flushed
    }

    /// Returns the highest ticket of `path` that is complete, and any failure.
    pub fn progress(&mut self, path: Path, pass: &PassContext) -> (u64, Failure) {
        match path {
            Path::Memory => (pass.copy_queue.reached(), None),
            Path::Nic => self.nic(pass.class).map_or((0, None), NicPath::progress),
            Path::Stream => self.stream.as_ref().map_or((0, None), |sender| {
                // The failure is read first, so that everything that completed before it still counts.
                let failure = sender.failure();
                (sender.completed(), failure)
            }),
            Path::Bulk(only) => self.bulk.progress(Some(only)),
            Path::Striped => self.bulk.progress(None),
        }
    }
}

#[cold]
fn open_stream(to: &Destination, pass: &mut PassContext) -> OperationSender {
    let (sender, receiver) = OperationSender::new(pass.core.poller(0), pass.core.poller(0), false);
    pass.opened.extend(Connection::open(pass.routing, to, pass.class, 0, receiver));
    sender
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
            _ => unreachable!("the memory path has its addresses"),
        }
    }
}
