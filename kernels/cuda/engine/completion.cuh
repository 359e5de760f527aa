// Writing completions.
//
// A queue's CQEs must appear in order. A kernel that sees one takes all before it as written, and the
// CQE of a slot's last lap then reads as that of its next, which would let the kernel overrun the send
// ring. So there is a fence before each, and the lanes of a warp share it, each with a queue of its own.
#pragma once

#include "engine/state.cuh"

namespace genever {
namespace engine {

// What one lane owes to one queue: `count` CQEs from `first` on. After `successes` of them, one has
// `syndrome` and the rest are flushed.
struct Completions {
  mlx5::Slot* ring;
  u64* seen;
  u64 first;
  u32 depth, number, count, successes, syndrome;

  __device__ static Completions of(const Queue& queue, u64 first, u32 count, u32 successes, u32 syndrome = 0) {
    return {queue.completions, queue.seen, first, queue.depth, queue.number, count, successes, syndrome};
  }

  // The whole warp calls this.
  __device__ void write() const {
    __syncwarp();
#pragma unroll 1
    for (u32 at = 0; __ballot_sync(kAllLanes, at < count); at++) {
      fence_gpu();
      if (at >= count) continue;
      const u64 index = first + at;
      const u32 kind = at < successes ? mlx5::kCqeSuccess : mlx5::kCqeError;
      const u32 its_syndrome = at < successes ? 0 : at == successes ? syndrome : mlx5::kSyndromeFlushed;
      const u32 op_own = kind << 4 | (index & depth ? 1 : 0);
      // One store carries both body and ownership.
      ring[index & (depth - 1)].segments[3] =
          Segment{0, swap_bytes(its_syndrome), swap_bytes(number), swap_bytes(u32(index) << 16 | op_own)};
      // A kernel that needs a free slot then learns of it with one load, and polls no CQE.
      if (at == 0 && successes) atomicMax(seen, first);
    }
  }

  // Writes them now, when all lanes hold the same.
  __device__ void write_once() {
    if (lane() != 0) count = 0;
    write();
  }
};

}  // namespace engine
}  // namespace genever
