// The short cut of genever.cuh: a signal with a few words, stored straight to a mapped peer.
//
// It is taken only while the queue is empty, so the order of a queue's operations holds. Whatever it
// cannot do goes to the queue, bad arguments too: the host explains those.
#pragma once

#include "queue.cuh"

namespace genever {
namespace detail {

// A window's description holds its keys, and from the next cache line on a base and a length for each
// rank. The base is 0 if this GPU cannot reach that rank's part, and the length once it is taken back.
struct Views {
  const Segment* all;

  __device__ Views(const void* keys, u32 ranks)
      : all(reinterpret_cast<const Segment*>((reinterpret_cast<u64>(keys) + ranks * sizeof(u32) + 127) / 128 * 128)) {}

  __device__ Views(const genever_device_window* window, u32 ranks) : Views(static_cast<const void*>(window + 1), ranks) {}

  // Null unless all the bytes are there, in whole words.
  __device__ u64* words(u32 rank, u64 offset, u64 bytes) const {
    const Segment view = load_fresh(all + rank);
    const u64 base = u64(view.y) << 32 | view.x, length = u64(view.w) << 32 | view.z;
    const bool fits = base != 0 && bytes <= length && offset <= length - bytes && ((base + offset) | bytes) % sizeof(u64) == 0;
    return fits ? reinterpret_cast<u64*>(base + offset) : nullptr;
  }
};

struct Direct {
  static constexpr u32 kWords = 8;

  u64* target;
  const u64* source;
  u32 bytes;
  u64* signal;
  u64 amount;

  // Returns whether it has.
  __device__ bool deliver(const Poster& poster) const {
    if (!signal || (bytes && !(target && source)) || !poster.is_empty()) return false;
    u64 words[kWords];
#pragma unroll
    for (u32 i = 0; i < kWords; i++) words[i] = i * sizeof(u64) < bytes ? load_fresh(source + i) : 0;
#pragma unroll
    for (u32 i = 0; i < kWords; i++)
      if (i * sizeof(u64) < bytes) store_relaxed(target + i, words[i]);
    fence_system();
    add_relaxed(signal, amount);
    add_relaxed(poster.queue->tally, bytes ? 2 : 1);
    add_relaxed(poster.queue->tally + 1, bytes);
    return true;
  }
};

}  // namespace detail
}  // namespace genever
