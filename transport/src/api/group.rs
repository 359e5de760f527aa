//! A group of connected ranks: what NCCL's GIN interface calls a collective communicator.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use genever_kernels::engine::ADDS_DIRECTLY;
use genever_rdma::MemoryOrdering;
use genever_telemetry::Watch;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::Span;

use super::teardown::Teardown;
use super::{OwnedWindow, Window, connect, map, register};
use crate::backend::Backend;
use crate::error::Result;
use crate::memory::{Address, Buffer, MemoryKind, Space};
use crate::mlx5::CardChoice;
use crate::ranks::{Link, Peer, Ranks, StepDown};
use crate::settings::Settings;
use crate::socket::{Handle, Listener};
use crate::topology::Location;
use crate::window::{PeerAccess, StoreTable, Users, WindowRegistry};

/// Ranks that can register windows and create queues together. Clones share one group, which closes
/// when the last clone, window and set of queues is dropped.
#[derive(Clone)]
pub struct Group(pub(super) Arc<Parts>);

pub(super) struct Parts {
    /// Dropped before the backend, so that no connection arrives after the backend has closed the group's.
    pub ranks: Ranks,
    pub backend: Arc<dyn Backend>,
    pub windows: Arc<WindowRegistry>,
    pub access: PeerAccess,
    pub stores: Arc<StoreTable>,
    pub teardown: Teardown,
    pub locations: Vec<Location>,
    pub rails_meet: bool,
    pub settings: Settings,
    pub card_choice: Option<CardChoice>,
    pub fallbacks: Vec<StepDown>,
    /// The context of the group's log lines.
    pub span: Span,
    pub _watch: Watch,
}

impl Group {
    /// Connects as `rank` to the ranks whose listeners made `handles`, and waits for all of them.
    /// Gives up when `aborted` returns true.
    pub fn connect(
        listener: Listener,
        handles: &[Handle],
        rank: usize,
        space: &Space,
        settings: &Settings,
        aborted: &dyn Fn() -> bool,
    ) -> Result<Self> {
        connect::connect(listener, handles, rank, space, settings, aborted)
    }

    /// Connects as `rank`. `all_gather` must return every rank's bytes, one after the other, by any
    /// means that the application has. Gives up when `aborted` returns true.
    pub fn join(
        rank: usize,
        space: &Space,
        settings: &Settings,
        all_gather: impl FnOnce(&[u8]) -> Result<Vec<u8>>,
        aborted: &dyn Fn() -> bool,
    ) -> Result<Self> {
        let (listener, handles) = connect::exchange_handles(space, settings, all_gather)?;
        Self::connect(listener, &handles, rank, space, settings, aborted)
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.0.ranks.member.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.0.ranks.peers.len()
    }

    /// The link to `peer`, which must be below [`Group::ranks`].
    pub fn link(&self, peer: usize) -> Link {
        self.0.ranks.peers[peer].link
    }

    /// The links that this rank uses.
    pub fn links(&self) -> impl Iterator<Item = Link> {
        Link::ALL
            .into_iter()
            .filter(|&link| self.0.ranks.peers.iter().any(|peer| peer.link == link))
    }

    /// Where each rank is. All ranks get the same answer.
    ///
    /// Ranks share a host if they reach each other's local sockets. If the link is forced to `tcp`, `verbs` or
    /// `mlx5`, [`Settings::host_id`] decides where it is set, and in a job on one host each rank counts as a host.
    pub fn locations(&self) -> &[Location] {
        &self.0.locations
    }

    /// Returns false if ranks of different hosts can reach each other only along a rail.
    pub fn rails_meet(&self) -> bool {
        self.0.rails_meet
    }

    /// Returns true if this rank has a GPU, and the CPU must move its payloads or add to its signals for some
    /// peer on another host. Windows in pinned memory then spare the engine its copies to and from the GPU.
    pub fn stages_gpu_memory(&self) -> bool {
        let lacks_gpu_direct = self.0.backend.port().is_some_and(|port| !port.gpu_direct);
        let is_staged = |peer: &Peer| match peer.link {
            Link::Tcp => true,
            Link::Verbs => lacks_gpu_direct || peer.flags & ADDS_DIRECTLY == 0,
            Link::Local | Link::Mlx5 => false,
        };
        self.space().kind() == MemoryKind::Gpu && self.0.ranks.peers.iter().any(is_staged)
    }

    /// On `mlx5`: the doorbell and the rings' memory that the probe has proven.
    pub fn card_choice(&self) -> Option<CardChoice> {
        self.0.card_choice
    }

    /// The better links and doorbells that the group tried and fell back from, the best first.
    pub fn step_downs(&self) -> &[StepDown] {
        &self.0.fallbacks
    }

    /// The memory space in which the group's queues live.
    pub fn space(&self) -> &Space {
        &self.0.windows.space
    }

    /// The settings that the group was connected with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Returns the first fault of any rank's process, or of this rank's backend.
    pub fn check(&self) -> Result<()> {
        self.0.ranks.abort.fault().check()?;
        self.0.backend.check()
    }

    /// Gives every rank every rank's value. `step` names the call in errors, and must be the same on
    /// all ranks. This is for set-up: it goes through the bootstrap tree.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        step: &str,
        value: T,
    ) -> Result<Vec<T>> {
        self.0.ranks.all_gather(step, Ok(value))
    }

    /// Waits for all ranks, and returns `mine` only if each has a success.
    pub fn agree<T>(&self, step: &str, mine: Result<T>) -> Result<T> {
        self.0.ranks.agree(step, mine)
    }

    /// Registers `length` bytes at `address`. Every rank must call this; lengths may differ.
    /// Virtual (VMM) memory may have any number of segments, in GPU or host memory.
    ///
    /// # Safety
    /// The memory must be of the given kind, writable, and stay so until the window is dropped.
    /// Peers may change it at any time.
    pub unsafe fn register(&self, address: u64, length: u64, kind: MemoryKind) -> Result<Window> {
        // SAFETY: passed on to the caller.
        unsafe { self.register_with(address, length, kind, false) }
    }

    /// As [`Group::register`]. With `strict`, a NIC may not reorder its writes to the window, which
    /// makes signals in it faster and puts slower.
    ///
    /// # Safety
    /// As for [`Group::register`].
    pub unsafe fn register_with(
        &self,
        address: u64,
        length: u64,
        kind: MemoryKind,
        strict: bool,
    ) -> Result<Window> {
        let named = Address { at: address, kind };
        // SAFETY: passed on to the caller.
        unsafe { register::register(self, Users::Anyone, named, length, ordering(strict)) }
    }

    /// As [`Group::register_with`], for a window that only kernels post to. Their GPU then serves its
    /// segments in host memory too, if that saves staging them.
    ///
    /// # Safety
    /// As for [`Group::register`], and the GPU must have access to any VMM memory.
    pub unsafe fn register_for_kernels(
        &self,
        address: u64,
        length: u64,
        kind: MemoryKind,
        strict: bool,
    ) -> Result<Window> {
        let named = Address { at: address, kind };
        // SAFETY: passed on to the caller.
        unsafe { register::register(self, Users::Kernels, named, length, ordering(strict)) }
    }

    /// As [`Group::register`], but only this rank calls it and has a part. The window can be the source of
    /// puts, and take the results of gets and atomics.
    ///
    /// # Safety
    /// The memory must be of the given kind, writable, and stay so until the window is dropped.
    pub unsafe fn register_local(
        &self,
        address: u64,
        length: u64,
        kind: MemoryKind,
    ) -> Result<Window> {
        // SAFETY: passed on to the caller.
        unsafe { register::register_local(self, Address { at: address, kind }, length) }
    }

    /// Allocates `length` zeroed bytes and registers them, with strict ordering, so that any word can
    /// serve as a signal. Every rank must call this.
    pub fn allocate_window(&self, length: usize) -> Result<OwnedWindow> {
        let (memory, file) = self.agree("allocating a window", self.allocate_mappable(length))?;
        // SAFETY: the memory is dropped after the window.
        let mut window =
            unsafe { self.register_with(memory.address(), length as u64, memory.kind(), true)? };
        window.file = file;
        Ok(OwnedWindow { window, memory })
    }

    /// As [`Group::allocate_window`], in pinned host memory, for data that its readers touch only after a
    /// signal. Sockets receive straight into it, so the words of a put of 16 KiB or more may land in parts.
    pub fn allocate_staging_window(&self, length: usize) -> Result<OwnedWindow> {
        let memory = self.agree("allocating a window", self.space().allocate_pinned(length))?;
        let named = Address { at: memory.address(), kind: MemoryKind::Host };
        // SAFETY: the memory is dropped after the window.
        let window = unsafe {
            register::register(self, Users::Staging, named, length as u64, ordering(true))?
        };
        Ok(OwnedWindow { window, memory })
    }

    /// Allocates memory that the other ranks of this host can map. In host memory that takes a file.
    fn allocate_mappable(&self, length: usize) -> Result<(Buffer, Option<OwnedFd>)> {
        if self.space().kind() == MemoryKind::Host && self.0.access.has_host_peers() && length > 0 {
            match Buffer::shared(length) {
                Ok((memory, file)) => return Ok((memory, Some(file))),
                Err(error) => tracing::info!(
                    parent: &self.0.span,
                    "the local peers cannot map a window: {error}"
                ),
            }
        }
        Ok((self.space().allocate(length)?, None))
    }

    /// Returns where `peer`'s part of `window` starts in this process, if this GPU can store there and its
    /// atomics hold there.
    pub fn mapped_address(&self, window: &Window, peer: usize) -> Option<u64> {
        let Ranks { member, peers, .. } = &self.0.ranks;
        let table = self.0.windows.table.read();
        let part = table.part(member.group, peer, window.at(0), 0).ok()?;
        part.mapped.filter(|_| peers[peer].is_direct() && part.kind == MemoryKind::Gpu)
    }

    /// Maps the parts of `window` that the other ranks of this host own, for [`Group::store_address`]. Every
    /// rank must call this, with the same window. It changes nothing for the queues, and a second call does
    /// nothing. A part that cannot be mapped is no error, and the log says why it cannot.
    pub fn map_window(&self, window: &Window) -> Result<()> {
        map::map_window(self, window)
    }

    /// Returns where `peer`'s part of `window` starts in this process, for plain loads and stores by this
    /// rank's GPU, or by its CPU on host memory. Atomics may not hold there.
    ///
    /// This rank's own part has an address if it is in the group's kind of memory. Another rank's has one
    /// only after [`Group::map_window`], and then that rank has an address for this one's too. On host memory
    /// the window must come from [`Group::allocate_window`].
    ///
    /// Once the peer has dropped its window this returns `None`, and an earlier answer must not be used.
    pub fn store_address(&self, window: &Window, peer: usize) -> Option<u64> {
        if !window.belongs_to(self) {
            return None;
        } else if peer != self.rank() {
            return self.0.stores.address(window.key.value, peer);
        }
        let table = self.0.windows.table.read();
        let own = table.own(self.0.ranks.member.group, peer, window.at(0), 0).ok()?;
        (own.kind == self.space().kind()).then_some(own.at)
    }
}

fn ordering(strict: bool) -> MemoryOrdering {
    if strict { MemoryOrdering::Strict } else { MemoryOrdering::Relaxed }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Group(rank {} of {})", self.rank(), self.ranks())
    }
}
