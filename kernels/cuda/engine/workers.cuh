// Workers: the extra blocks of the engine kernel. If the last run had a backlog, they are launched in the
// engine's own grid. Otherwise they are launched separately when a backlog builds up.
//
// No block can rely on another being resident. So a worker marks itself as waiting in its word on the board,
// and the engine divides the queues among the workers that it has claimed there. Only one block serves a
// queue at a time, because the engine changes the shares only while its own warps and all workers are paused.
#pragma once

#include "engine/scan.cuh"

namespace genever {
namespace engine {

// The values of a worker's word. The worker writes the first two, and the engine the others. Any higher value
// is a share of the queues: `count << 8 | index`.
enum WorkerState : u32 { kAbsent, kWaiting, kClaimed, kPause, kExit };

// How long a worker waits for an engine to start, and how long beyond `linger_ns` it waits for a running
// engine to claim it. The second is longer because the engine's warps finish their batches first.
constexpr u64 kStartTimeoutNs = 10000, kClaimTimeoutNs = 200000;

// The engine's side of the protocol. The supervisor calls it, with one lane for each worker.
struct Workers {
  Board* board;

  __device__ u32* word() const { return &board->workers[lane()]; }

  // Claims the workers that wait, and gives each a share. Returns a mask of them.
  __device__ u32 add_waiting() const {
    const bool claimed = atomicCAS(word(), u32(kWaiting), u32(kClaimed)) == kWaiting;
    const u32 all = __ballot_sync(kAllLanes, claimed), index = 1 + __popc(all & ((1u << lane()) - 1));
    fence_gpu();
    if (claimed) store_relaxed(word(), (1 + __popc(all)) << 8 | index);
    return all;
  }

  // Gives `order` (kPause or kExit) to the `active` workers, and waits until they have stopped serving their
  // queues.
  __device__ void release(u32 active, WorkerState order) const {
    if (!active) return;
    const bool is_active = active >> lane() & 1;
    if (is_active) store_relaxed(word(), order);
    while (__ballot_sync(kAllLanes, is_active && load_acquire(word()) == order)) continue;
    fence_gpu();
  }
};

// The worker's side of the protocol, which one thread calls. Waits for the engine to give this block a share,
// and returns the word that holds it. Returns kAbsent if the block must exit: the engine has told it to, a
// block of another launch has its word, or the wait has timed out.
__device__ inline u32 await_share(const Parameters& engine, bool is_new) {
  Board* board = engine.board;
  u32* word = &board->workers[engine.block()];
  fence_gpu();
  if (is_new && atomicCAS(word, u32(kAbsent), u32(kWaiting)) != kAbsent) return kAbsent;
  for (u64 since = now_ns();;) {
    const u32 state = load_acquire(word);
    if (state > kExit) return state;
    if (state == kExit) return store_relaxed(word, kAbsent), kAbsent;
    if (state == kPause) {
      store_relaxed(word, kWaiting);
      since = now_ns();
    } else if (now_ns() > since + (load_relaxed(&board->owner) ? kClaimTimeoutNs + engine.linger_ns : kStartTimeoutNs)) {
      if (atomicCAS(word, u32(kWaiting), u32(kAbsent)) == kWaiting) return kAbsent;
    }
  }
}

}  // namespace engine
}  // namespace genever
