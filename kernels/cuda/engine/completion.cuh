// Writing completions.
//
// A queue's CQEs must become visible in order. A kernel that sees one CQE assumes that all earlier ones are
// written. If one is not, the CQE from that slot's previous lap passes for the one from its next lap, and the
// kernel can overrun the send ring. So a fence precedes each CQE. To share the cost of the fences, each lane
// of a warp writes the CQEs of a different queue.
#pragma once

#include "engine/state.cuh"

namespace genever {
namespace engine {

// The CQEs that one lane must write to one queue: `count` of them, from index `first` on. The first
// `successes` report success, the next one reports `syndrome`, and the rest are flush errors.
struct Completions {
  mlx5::Slot* ring;
  u64* seen;
  u64 first;
  u32 depth, number, count, successes, syndrome;

  __device__ static Completions of(const Queue& queue, u64 first, u32 count, u32 successes, u32 syndrome = 0) {
    // A raw queue has one CQE, which stands for all up to its index.
    if (queue.is_raw() && count) return {queue.completions, queue.seen, first + count - 1, 1, queue.number, 1, successes == count, syndrome};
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
      // Advance `seen`, so that a kernel that needs a free slot learns of it with one load and polls no CQE.
      if (at == 0 && successes) atomicMax(seen, first);
    }
  }

  // Writes the CQEs once, when all lanes hold the same ones. The whole warp calls this.
  __device__ void write_once() {
    if (lane() != 0) count = 0;
    write();
  }
};

}  // namespace engine
}  // namespace genever
