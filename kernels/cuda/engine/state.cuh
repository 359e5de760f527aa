// What the engine kernel shares with the host. `src/engine/state.rs` declares the same structures
// and says who writes each field.
#pragma once

#include "mlx5.cuh"

namespace genever {
namespace engine {

// Eight warps take half of an SM's registers, so the engine fits beside most blocks.
constexpr u32 kWarps = 8;
// The last warp of a block supervises. The others share the block's queues.
constexpr u32 kQueueWarps = kWarps - 1;
constexpr u32 kCopyKernelWarps = 16;
constexpr u32 kCommandRings = 8;
constexpr u32 kCommandsPerRing = 256;
constexpr u32 kSinkKey = 0xffff;

// Queue::flags
constexpr u32 kMapped = 1, kAddsDirectly = 2, kOtherGpu = 4, kRaw = 8, kRanksShift = 8;
// Queue::state
constexpr u32 kRunning = 0, kHostHasWork = 1, kFailed = 2;

struct Mailbox {
  u64 first, end, done, unused;
};

struct alignas(16) Queue {
  u32 record, state;
  u64 fetched;
  u64 completed;
  u32 number, depth;
  mlx5::Slot* requests;
  mlx5::Slot* completions;
  u32 group, flags, rank, peer;
  mlx5::Slot* mirror;
  Mailbox* mailbox;
  Queue* awaited;
  u32 mirror_depth, unused;
  u64 executed, executed_bytes;
  u64* seen;
  u64 padding;

  __device__ bool is_raw() const { return flags & kRaw; }
  // These three are those of a raw queue. In any other they are 0.
  __device__ u32 ranks() const { return flags >> kRanksShift; }
  __device__ u32 sink_key() const { return unused; }
  __device__ u64 sink_address() const { return padding; }
};

struct alignas(16) View {
  u64 base, length;
};

struct alignas(16) WindowEntry {
  const View* views;
  u32 key, group;
};

struct Directory {
  Queue* const* queues;
  const WindowEntry* windows;
  u32 queue_count, window_count;
};

// The `source` of a command that adds to one of this rank's own windows. Any other add has the source 0.
constexpr u64 kAddToOwn = 1;

// The `source` of a command whose `amount` points to an AtomicCommand.
constexpr u64 kAtomic = 2;
// AtomicCommand::form
constexpr u32 kAtomicCompares = 1, kAtomicIsWide = 2;

struct alignas(16) AtomicCommand {
  u64 operands[4], form, result, old, unused;
};

struct alignas(16) Command {
  u64 source, target, amount, unused;
};

struct Control {
  u64 doorbell, unused0[15];
  u64 posted[kCommandRings], directory, cpu_serves, unused1[6];
  u64 executed[kCommandRings], directory_in_use, started[2], ended[2], movers_wanted, workers_wanted, workers_used;
  Command commands[kCommandRings][kCommandsPerRing];
};

struct Gate {
  u64 holder, executing;
};

// One lane's part of a job. From `chunks` on it describes the whole job.
struct alignas(16) Copy {
  u64 source, target;
  u32 length, first_chunk;
  u32 chunks;
  bool other_gpu, has_more_lanes;
};

// The copies of one batch, cut into chunks that any warp may claim.
struct Job {
  Copy copies[kWarp];
  u32 chunks_done, unused[7];
};

// Places for jobs, in a block's shared memory or on the board.
template <u32 kPlaces>
struct Jobs {
  int chunks_left[kPlaces];
  Job jobs[kPlaces];
};

// The board: the state in GPU memory that the engine, its workers and the copy kernel share. The engine has
// the first place for a job, and each worker has one of the others.
struct Board {
  u32 owner, copy_blocks;
  u64 directory, last_work, last_bulk, unused[12];
  u32 workers[kWarp];
  Jobs<kWarp> jobs;
};

struct Parameters {
  Control* control;
  Board* board;
  Gate* gate;
  u64 linger_ns, lifetime_ns;
  u32 launcher, first_block;

  // Block 0 is the engine, and the others are its workers.
  __device__ u32 block() const { return first_block + blockIdx.x; }
};

static_assert(sizeof(Queue) == 128 && sizeof(Directory) == 24 && sizeof(Parameters) == 48, "");
static_assert(sizeof(Control) == 384 + 65536 && sizeof(Board) == 34176, "");

__device__ inline u32 lane() { return threadIdx.x % kWarp; }
__device__ inline u32 warp() { return threadIdx.x / kWarp; }

// Returns how many consecutive lanes, starting at lane 0, pass `true`.
__device__ inline u32 leading(bool holds) {
  const u32 others = ~__ballot_sync(kAllLanes, holds);
  return others ? __ffs(others) - 1 : kWarp;
}

// Loads a structure of whole segments with volatile loads, which bypass stale caches.
template <typename T>
__device__ inline T snapshot(const T* at) {
  constexpr u32 kSegments = sizeof(T) / sizeof(Segment);
  Segment segments[kSegments];
#pragma unroll
  for (u32 i = 0; i < kSegments; i++) segments[i] = load_fresh(reinterpret_cast<const Segment*>(at) + i);
  T value;
  memcpy(&value, segments, sizeof(T));
  return value;
}

// Makes the warp's accesses visible, to this GPU or beyond, before any lane goes on.
__device__ inline void publish(bool beyond_this_gpu) {
  __syncwarp();
  if (beyond_this_gpu) {
    fence_system();
  } else {
    fence_gpu();
  }
}

}  // namespace engine
}  // namespace genever
