//! What the engine kernel shares with the host. `cuda/engine/state.cuh` declares the same structures.
//!
//! The GPU and the CPU have no atomics in common, so each word of pinned memory has one writer, and
//! is published by a release store after the bytes that it announces. The doorbell is the
//! exception: everyone stores to it, and only whether it is zero matters.

use std::sync::atomic::AtomicU64;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Host threads that can give the engine commands, each through a ring of its own.
pub const COMMAND_RINGS: usize = 8;
/// Slots in a command ring.
pub const COMMANDS_PER_RING: usize = 256;
/// The local key of the 8 bytes that take results which nobody reads. No window has this key.
pub const SINK_KEY: u32 = 0xffff;
/// The longest copy that does not make the engine ask for the copy kernel.
pub const NARROW_COPY_BYTES: usize = 256 << 10;
/// The size of the board, which is the state that the kernels share in GPU memory. It must start
/// zeroed.
pub const BOARD_BYTES: usize = 34_176;

/// In [`Queue::flags`]: the engine executes WQEs whose memory is mapped, instead of the host.
pub const MAPPED: u32 = 1;
/// In [`Queue::flags`]: this GPU's atomics are valid on the peer's memory.
pub const ADDS_DIRECTLY: u32 = 2;
/// Both [`MAPPED`] and [`ADDS_DIRECTLY`]: the application's kernels can store to the peer and
/// signal it directly.
pub const DIRECT: u32 = MAPPED | ADDS_DIRECTLY;
/// In [`Queue::flags`]: the peer's memory is on another GPU, so fences need system scope.
pub const OTHER_GPU: u32 = 4;
/// In [`Queue::flags`]: the queue's CQEs all go to the first slot of their ring, and its WQEs name bytes by
/// their addresses in their owners' processes. See [`Queue::into_raw`].
pub const RAW: u32 = 8;
/// In the [`Queue::flags`] of a [`RAW`] queue, the bits from this one on hold the number of ranks. A window has
/// that many [`View`]s, and after them the address of each rank's part in its owner's process.
pub const RANKS_SHIFT: u32 = 8;
/// [`Queue::state`] while the host holds WQEs.
pub const HOST_HAS_WORK: u32 = 1;
/// [`Queue::state`] after an error completion. Every later WQE is flushed.
pub const FAILED: u32 = 2;

/// The executor's view of one send queue. It lies with the rings, in GPU or host memory, and
/// whoever executes the rings writes everything but `record`.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Queue {
    /// The doorbell record, which the application's kernels write.
    pub record: u32,
    /// 0, [`HOST_HAS_WORK`] or [`FAILED`].
    pub state: u32,
    /// WQEs before this index have been taken from the ring.
    pub fetched: u64,
    /// WQEs before this index have succeeded.
    pub completed: u64,
    /// The number of the queue and of its completion queue.
    pub number: u32,
    /// Slots in each of the two rings: a power of two.
    pub depth: u32,
    /// Points to the send ring.
    pub requests: u64,
    /// Points to the completion ring.
    pub completions: u64,
    /// The group whose keys are valid here.
    pub group: u32,
    /// [`MAPPED`], [`ADDS_DIRECTLY`], [`OTHER_GPU`] and [`RAW`].
    pub flags: u32,
    /// The rank that posts.
    pub rank: u32,
    /// The rank whose memory remote keys name.
    pub peer: u32,
    /// Points to the pinned ring through which WQEs go to the host, at their own indices.
    pub mirror: u64,
    /// Points to the [`Mailbox`].
    pub mailbox: u64,
    /// For a companion queue, points to the queue that its WAITs name.
    pub awaited: u64,
    /// Slots in the mirror ring: a power of two.
    pub mirror_depth: u32,
    /// Zero, or in a [`RAW`] queue the key of its sink.
    pub unused: u32,
    /// The number of WQEs that the engine kernel executed itself, plus the operations that kernels
    /// stored directly.
    pub executed: u64,
    /// Their payload.
    pub executed_bytes: u64,
    /// Points to the kernels' `seen_index`. They take the WQEs before that index as complete
    /// without reading a CQE.
    pub seen: u64,
    /// Zero, or in a [`RAW`] queue the address of its sink.
    pub padding: u64,
}

impl Queue {
    /// Makes it a [`RAW`] queue of a group of `ranks`. Results that go to this key and address are discarded,
    /// like those that go to [`SINK_KEY`].
    pub fn into_raw(self, ranks: u32, (sink_key, sink_address): (u32, u64)) -> Self {
        let flags = self.flags | RAW | ranks << RANKS_SHIFT;
        Self { flags, unused: sink_key, padding: sink_address, ..self }
    }

    /// Returns the key and the address of its sink, if it is a [`RAW`] queue.
    #[inline]
    pub fn raw_sink(&self) -> Option<(u32, u64)> {
        self.is_raw().then_some((self.unused, self.padding))
    }

    /// Returns true if it is a [`RAW`] queue.
    #[inline]
    pub fn is_raw(&self) -> bool {
        self.flags & RAW != 0
    }
}

/// Announces the WQEs in a mirror ring and their completion. In pinned memory.
#[repr(C, align(32))]
#[derive(Debug)]
pub struct Mailbox {
    /// From the engine: where the current run of WQEs starts. Changes only when the host holds none.
    pub first: AtomicU64,
    /// From the engine: where the run ends.
    pub end: AtomicU64,
    /// From the host: `index << 8 | syndrome`. WQEs before the index succeeded; with a syndrome,
    /// the one at the index failed.
    pub done: AtomicU64,
}

/// One rank's part of a window, as mapped here.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct View {
    /// 0 if kernels cannot reach it.
    pub base: u64,
    /// In bytes.
    pub length: u64,
}

/// The window whose key has this entry's index in its low 16 bits.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct WindowEntry {
    /// Points to one [`View`] for each rank.
    pub views: u64,
    /// The whole key.
    pub key: u32,
    /// The window's group; 0 in a free entry.
    pub group: u32,
}

/// Everything that one run of the engine serves. Never changed: the host publishes a new one.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Directory {
    /// Points to pointers to [`Queue`]s.
    pub queues: u64,
    /// Points to [`WindowEntry`]s.
    pub windows: u64,
    /// The length of `queues`.
    pub queue_count: u32,
    /// The length of `windows`.
    pub window_count: u32,
}

/// The source of a [`Command`] that adds to one of this rank's own windows, which needs no fence beyond the GPU.
pub const ADD_TO_OWN: u64 = 1;

/// The source of a [`Command`] whose amount points to an [`AtomicCommand`] for the word at its target.
pub const ATOMIC: u64 = 2;
/// In [`AtomicCommand::form`]: it is a masked compare-and-swap, and not a masked add.
pub const ATOMIC_COMPARES: u8 = 1;
/// In [`AtomicCommand::form`]: the word has 8 bytes, and not 4.
pub const ATOMIC_IS_WIDE: u8 = 2;

/// The rest of a [`Command`] with the source [`ATOMIC`]. It is in pinned memory, and published with the command.
#[repr(C, align(16))]
#[derive(Debug)]
#[non_exhaustive]
pub struct AtomicCommand {
    /// The addend or the new value, the expected value, and the masks of those two.
    pub operands: [AtomicU64; 4],
    /// [`ATOMIC_COMPARES`] and [`ATOMIC_IS_WIDE`].
    pub form: AtomicU64,
    /// 0, or the aligned GPU address that takes the word's old value. One of 4 bytes is stored big-endian.
    pub result: AtomicU64,
    /// From the engine: the word's old value.
    pub old: AtomicU64,
    unused: u64,
}

/// A copy of `amount` bytes or, with source 0 or [`ADD_TO_OWN`], an add of `amount`. The host has checked it.
#[repr(C, align(32))]
#[derive(Debug)]
pub struct Command {
    /// A GPU or pinned address.
    pub source: AtomicU64,
    /// A GPU or pinned address.
    pub target: AtomicU64,
    /// Bytes or the addend.
    pub amount: AtomicU64,
}

/// The engine's control block in pinned memory. Each writer has a cache line of its own.
#[repr(C)]
#[derive(Debug)]
pub struct Control {
    /// Not zero if there may be work. All queues ring here; the engine clears it as it exits.
    pub doorbell: AtomicU64,
    unused0: [u64; 15],
    /// From the host: how many commands each ring has been given.
    pub posted: [AtomicU64; COMMAND_RINGS],
    /// From the host: points to the [`Directory`]. A running engine exits when it changes.
    pub directory: AtomicU64,
    /// From the host: not zero while the CPU serves the queues. An engine that starts waits for zero.
    pub cpu_serves: AtomicU64,
    unused1: [u64; 6],
    /// From the engine, or the CPU in its place: how many commands of each ring have taken effect.
    pub executed: [AtomicU64; COMMAND_RINGS],
    /// From the engine: the directory that it read as it started.
    pub directory_in_use: AtomicU64,
    /// From the engine: how many launches of each of the two launchers have started.
    pub started: [AtomicU64; 2],
    /// From the engine: how many have ended.
    pub ended: [AtomicU64; 2],
    /// Set by the engine when it has a long copy and the copy kernel is not running. The host
    /// clears it as it launches that kernel.
    pub movers_wanted: AtomicU64,
    /// Set by the engine when it has a backlog and no workers. The host clears it as it launches
    /// them.
    pub workers_wanted: AtomicU64,
    /// Set by the engine when it releases workers that have made bulk copies, cleared by the host.
    pub workers_used: AtomicU64,
    /// From the host.
    pub commands: [[Command; COMMANDS_PER_RING]; COMMAND_RINGS],
}

/// Lets any CPU of the host stop an engine kernel. A CPU adds to GPU memory with a read and a write, which
/// is exact only while no kernel adds to the same word.
///
/// The CPU sets `holder` and then waits for `executing` to be zero. The engine sets `executing` and then
/// reads `holder`, and keeps watching it.
#[repr(C)]
#[derive(Debug)]
#[non_exhaustive]
pub struct Gate {
    /// From the CPUs, which use atomics among themselves: identifies the one that has closed the
    /// gate, or is zero.
    pub holder: AtomicU64,
    /// From the engine: not zero while it or its workers may execute anything.
    pub executing: AtomicU64,
}

/// The argument of both kernels.
#[repr(C)]
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
pub(crate) struct Parameters {
    pub control: u64,
    pub board: u64,
    pub gate: u64,
    pub linger_ns: u64,
    pub lifetime_ns: u64,
    pub launcher: u32,
    pub first_block: u32,
}

/// The offset in [`Control`] of unused words, which serve as an always open gate for a launcher
/// that is given none.
pub(crate) const OPEN_GATE: u64 = std::mem::offset_of!(Control, unused0) as u64;

const _: () = {
    assert!(
        size_of::<Queue>() == 128 && size_of::<Directory>() == 24 && size_of::<Mailbox>() == 32
    );
    assert!(size_of::<Control>() == 384 + 65536 && size_of::<Parameters>() == 48);
};
