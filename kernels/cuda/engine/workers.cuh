// Workers: more blocks of the engine kernel. They come in the engine's own grid if the last run had a
// backlog, and else in a launch of their own when one builds up.
//
// No block can count on another's being resident. So a worker offers itself in its word on the board, and
// the engine shares the queues among those that it has claimed there. A queue has one block at a time:
// the engine changes the shares only while its own warps and all workers stand still.
#pragma once

#include "engine/scan.cuh"

namespace genever {
namespace engine {

// A worker's word. The worker writes the first two, and the engine the others. Anything above is a share.
enum WorkerState : u32 { kAbsent, kWaiting, kClaimed, kStopped, kDismissed };

// How long a worker waits for an engine to start, and beyond its linger for a running one to claim it. An
// engine's warps finish their batches first.
constexpr u64 kStartTimeoutNs = 10000, kClaimTimeoutNs = 200000;

// The engine's side. Its supervising warp has a lane for each worker.
struct Workers {
  Board* board;

  __device__ u32* word() const { return &board->workers[lane()]; }

  // Claims the workers that wait, and gives each a share. Returns a mask of them.
  __device__ u32 enlist() const {
    const bool claimed = atomicCAS(word(), u32(kWaiting), u32(kClaimed)) == kWaiting;
    const u32 all = __ballot_sync(kAllLanes, claimed), index = 1 + __popc(all & ((1u << lane()) - 1));
    fence_gpu();
    if (claimed) store_relaxed(word(), (1 + __popc(all)) << 8 | index);
    return all;
  }

  // Returns when the `enlisted` workers have let go of their queues, to wait again or to leave.
  __device__ void release(u32 enlisted, WorkerState order) const {
    if (!enlisted) return;
    const bool is_enlisted = enlisted >> lane() & 1;
    if (is_enlisted) store_relaxed(word(), order);
    while (__ballot_sync(kAllLanes, is_enlisted && load_acquire(word()) == order)) continue;
    fence_gpu();
  }
};

// The worker's side, for one thread: offers the block, unless it has been dismissed or a block of another
// launch has its word. Returns the word that holds its share, or kAbsent if the block is to leave.
__device__ inline u32 await_share(const Parameters& engine, bool is_new) {
  Board* board = engine.board;
  u32* word = &board->workers[engine.block()];
  fence_gpu();
  if (is_new && atomicCAS(word, u32(kAbsent), u32(kWaiting)) != kAbsent) return kAbsent;
  for (u64 since = now_ns();;) {
    const u32 state = load_acquire(word);
    if (state > kDismissed) return state;
    if (state == kDismissed) return store_relaxed(word, kAbsent), kAbsent;
    if (state == kStopped) {
      store_relaxed(word, kWaiting);
      since = now_ns();
    } else if (now_ns() > since + (load_relaxed(&board->owner) ? kClaimTimeoutNs + engine.linger_ns : kStartTimeoutNs)) {
      if (atomicCAS(word, u32(kWaiting), u32(kAbsent)) == kWaiting) return kAbsent;
    }
  }
}

}  // namespace engine
}  // namespace genever
