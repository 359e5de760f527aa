// The fast path of genever.cuh: the calling thread stores a signal, and up to 64 bytes of data, directly to a
// peer whose memory is mapped. Nothing in `detail` is API.
//
// The fast path is taken only while the send queue is empty, so it cannot overtake a posted operation.
// Everything else is posted to the queue. That includes operations with bad arguments, because the host can
// explain what is wrong with them.
#pragma once

#include "queue.cuh"

namespace genever {
namespace detail {

// The table of where each rank's part of a window is mapped for this GPU. It starts on the first cache line
// after the window's remote keys, and has a base and a length for each rank. The base is 0 if this GPU cannot
// reach that rank's part. The length becomes 0 when the rank revokes its part.
struct Views {
  const Segment* all;

  __device__ Views(const void* keys, u32 ranks)
      : all(reinterpret_cast<const Segment*>((reinterpret_cast<u64>(keys) + ranks * sizeof(u32) + 127) / 128 * 128)) {}

  __device__ Views(const genever_device_window* window, u32 ranks) : Views(static_cast<const void*>(window + 1), ranks) {}

  // Returns the address of `bytes` bytes at `offset` in the part of `rank`. Returns null unless the range is
  // mapped, lies within the part and consists of aligned 8-byte words.
  __device__ u64* words(u32 rank, u64 offset, u64 bytes) const {
    const Segment view = load_fresh(all + rank);
    const u64 base = u64(view.y) << 32 | view.x, length = u64(view.w) << 32 | view.z;
    const bool fits = base != 0 && bytes <= length && offset <= length - bytes && ((base + offset) | bytes) % sizeof(u64) == 0;
    return fits ? reinterpret_cast<u64*>(base + offset) : nullptr;
  }
};

// A put and its signal, with their addresses resolved. A null address means that it cannot be reached.
struct Direct {
  static constexpr u32 kWords = 8;

  u64* target;
  const u64* source;
  u32 bytes;
  u64* signal;
  u64 amount;

  // Stores the data, fences at system scope and adds to the signal. Returns true if it did. Returns false,
  // with nothing stored, if an address is null or the queue is not empty. One thread calls it.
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
