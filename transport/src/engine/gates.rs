//! Keeping a CPU's adds to GPU memory exact.
//!
//! The copy engines have no atomics, so a CPU adds with a read and a write. Meanwhile no other engine of
//! the host may add to that word, with its kernel or with its CPU. Each engine therefore has a [`Gate`] in
//! shared memory. A CPU closes its own and those of all its local peers, in the order of their ids.
//!
//! A peer may die while it holds a gate or while its kernel executes. After a long wait the others
//! connect to its listener, which is open for as long as the peer is in the group.

use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use genever_kernels::engine::Gate;
use genever_kernels::{Context, MappedRegister};
use memmap2::MmapRaw;
use parking_lot::Mutex;
use zerocopy::IntoBytes;

use crate::bootstrap::Bootstrap;
use crate::error::{During, Result};
use crate::ranks::{Member, Peer};
use crate::runtime::shared_file;
use crate::socket::Handle;

/// How long to wait for a gate before checking which peers are still alive. Ranks that share a GPU without MPS
/// need several time slices.
const GATE_TIMEOUT: Duration = Duration::from_millis(100);

#[repr(C)]
struct Contents {
    gate: Gate,
    id: AtomicU64,
}

#[derive(Debug)]
struct Page(MmapRaw);

impl Page {
    fn map(file: &OwnedFd) -> Result<Arc<Self>> {
        let memory = shared_file::map(file, rustix::param::page_size());
        Ok(Arc::new(Self(memory.during("mapping an engine's gate")?)))
    }

    fn contents(&self) -> &Contents {
        // SAFETY: the mapping is a whole page, and `Contents` holds only atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    fn id(&self) -> u64 {
        self.contents().id.load(Ordering::Relaxed)
    }

    fn holder(&self) -> &AtomicU64 {
        &self.contents().gate.holder
    }

    /// Changes the holder from `from` to `to`. Returns false if it was another.
    fn change_holder(&self, from: u64, to: u64) -> bool {
        self.holder().compare_exchange(from, to, Ordering::SeqCst, Ordering::Relaxed).is_ok()
    }
}

#[derive(Debug)]
struct PeerGate {
    page: Arc<Page>,
    /// The groups in which its engine is a peer, each with that peer's listener.
    groups: Vec<(Member, Handle)>,
}

/// An engine's own gate and those of its local peers.
#[derive(Debug)]
pub(super) struct Gates {
    own: Arc<Page>,
    file: OwnedFd,
    /// In the order of their ids, and with our own.
    known: Mutex<Vec<PeerGate>>,
    /// Who has been seen to hold our own gate, and since when.
    watched: Mutex<(u64, Instant)>,
}

impl Gates {
    pub fn new() -> Result<Self> {
        let file = shared_file::create("genever-gate", rustix::param::page_size());
        let file = file.during("creating the engine's gate")?;
        let (own, mut id) = (Page::map(&file)?, 0u64);
        rustix::rand::getrandom(id.as_mut_bytes(), rustix::rand::GetRandomFlags::empty())
            .during("drawing the engine's id")?;
        own.contents().id.store(id | 1, Ordering::Relaxed);
        let known = Mutex::new(vec![PeerGate { page: own.clone(), groups: Vec::new() }]);
        Ok(Self { own, file, known, watched: Mutex::new((0, Instant::now())) })
    }

    /// Lets this engine's kernels reach their gate.
    ///
    /// # Safety
    /// The result must be dropped before `self`.
    pub unsafe fn map_for_kernels(&self, context: &Arc<Context>) -> Result<MappedRegister> {
        let page = &self.own.0;
        // SAFETY: `self` keeps the page.
        Ok(unsafe { MappedRegister::of_memory(context, page.as_ptr() as u64, page.len())? })
    }

    /// Exchanges gates with `peers`, each of which must do the same.
    pub fn exchange(
        &self,
        member: Member,
        peers: &[Peer],
        bootstrap: &mut Bootstrap,
    ) -> Result<()> {
        for Peer { rank, handle, .. } in peers {
            let passed = bootstrap.pass_descriptor(handle, 0, self.file.as_fd());
            passed.during(format_args!("passing the engine's gate to rank {rank}"))?;
        }
        peers.iter().try_for_each(|peer| {
            self.add(member, peer.handle, &bootstrap.descriptor(peer.rank, 0)?)
        })
    }

    fn add(&self, member: Member, listener: Handle, file: &OwnedFd) -> Result<()> {
        let (page, mut known) = (Page::map(file)?, self.known.lock());
        let index = known.binary_search_by_key(&page.id(), |it| it.page.id());
        let index = index.unwrap_or_else(|index| {
            known.insert(index, PeerGate { page, groups: Vec::new() });
            index
        });
        known[index].groups.push((member, listener));
        Ok(())
    }

    pub fn remove_group(&self, member: Member) {
        self.retain(&mut self.known.lock(), |&(group, _)| group != member);
    }

    fn retain(&self, known: &mut Vec<PeerGate>, keep: impl Fn(&(Member, Handle)) -> bool) {
        known.iter_mut().for_each(|it| it.groups.retain(&keep));
        known.retain(|it| !it.groups.is_empty() || Arc::ptr_eq(&it.page, &self.own));
    }

    /// Forgets the peers that are gone, and opens our own gate if one of them holds it.
    #[cold]
    fn sweep(&self, known: &mut Vec<PeerGate>) {
        let is_refused = |error: std::io::Error| error.kind() == ErrorKind::ConnectionRefused;
        self.retain(known, |(_, handle)| !handle.reach_locally().is_err_and(is_refused));
        let holder = self.own.holder().load(Ordering::Relaxed);
        if known.iter().all(|it| it.page.id() != holder) {
            self.own.change_holder(holder, 0);
        }
    }

    /// Keeps a dead peer from stopping this engine's kernel for ever. The dispatcher calls it each pass.
    pub fn watch(&self) {
        let holder = self.own.holder().load(Ordering::Relaxed);
        if holder == 0 {
            return;
        }
        let mut watched = self.watched.lock();
        if watched.0 != holder {
            *watched = (holder, Instant::now());
        } else if watched.1.elapsed() > GATE_TIMEOUT
            && let Some(mut known) = self.known.try_lock()
        {
            self.sweep(&mut known);
            watched.1 = Instant::now();
        }
    }

    /// Runs `work` while no other engine adds to anything. Returns `None` if the gates could not be closed in time.
    pub fn while_closed<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let (mut known, id, start) = (self.known.lock(), self.own.id(), Instant::now());
        let wait_for = |condition: &dyn Fn() -> bool| loop {
            if condition() {
                return true;
            } else if start.elapsed() > GATE_TIMEOUT {
                return false;
            }
            std::thread::yield_now();
        };
        let is_idle = |it: &PeerGate| it.page.contents().gate.executing.load(Ordering::SeqCst) == 0;
        let is_closed = known.iter().all(|it| wait_for(&|| it.page.change_holder(0, id)))
            && wait_for(&|| known.iter().all(is_idle));
        let result = is_closed.then(work);
        for it in known.iter().rev() {
            it.page.change_holder(id, 0);
        }
        if !is_closed {
            self.sweep(&mut known);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzzing::loopback;
    use crate::socket::Listener;

    /// Two engines of one group, and the listener of the second.
    fn neighbours() -> (Gates, Gates, Listener) {
        let (ours, theirs) = (Gates::new().unwrap(), Gates::new().unwrap());
        let (listener, member) =
            (Listener::new(&loopback().0).unwrap(), Member { group: 1, rank: 0 });
        ours.add(member, listener.handle(), &theirs.file).unwrap();
        theirs.add(member, listener.handle(), &ours.file).unwrap();
        (ours, theirs, listener)
    }

    #[test]
    fn a_peers_kernel_holds_up_an_add_until_that_peer_is_gone() {
        let (ours, theirs, listener) = neighbours();
        theirs.own.contents().gate.executing.store(1, Ordering::SeqCst);
        assert_eq!([(); 2].map(|()| ours.while_closed(|| ())), [None; 2]);
        assert_eq!(theirs.own.holder().load(Ordering::SeqCst), 0);
        drop(listener);
        assert_eq!([(); 2].map(|()| ours.while_closed(|| ())), [None, Some(())]);
    }

    #[test]
    fn a_gate_stays_closed_for_a_living_holder_and_opens_after_its_death() {
        let (ours, theirs, listener) = neighbours();
        let holder_after_watching = || {
            ours.watch();
            std::thread::sleep(GATE_TIMEOUT + Duration::from_millis(1));
            ours.watch();
            ours.own.holder().load(Ordering::SeqCst)
        };
        let holders = theirs.while_closed(|| {
            assert_eq!(ours.while_closed(|| ()), None);
            let before = holder_after_watching();
            drop(listener);
            [before, holder_after_watching()]
        });
        assert_eq!(holders, Some([theirs.own.id(), 0]));
    }
}
