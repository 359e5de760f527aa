// Copying: by a lane, by a warp, and by every warp that has time.
//
// A long copy becomes a job on the board, where each engine warp has one place. Any warp of the
// engine or of the movers kernel claims a chunk by decrementing `chunks_left`; a positive old value
// is its chunk. The job's owner claims too, so no job depends on the movers being resident. A job
// stays in place until every claimed chunk is counted in `chunks_done`.
#pragma once

#include "engine/state.cuh"

namespace genever {
namespace engine {

// Eight 16-byte loads a lane keep 4 KiB a warp in flight.
constexpr u32 kUnroll = 8;
constexpr u32 kChunkBytes = 8 << 10;
// A longer copy asks for the movers. The host's staging copies, which PCIe limits, are no longer.
constexpr u64 kWideBytes = 256 << 10;

// A copy that is short and aligned enough for one lane. Its load can be under way during other work.
struct LaneCopy {
  u32 words[8];

  __device__ static bool fits(u64 source, u64 target, u64 length) {
    return length <= sizeof(words) && (source | target | length) % 4 == 0;
  }

  __device__ void load(u64 source, u32 length) {
#pragma unroll
    for (u32 i = 0; i < 8; i++) words[i] = 4 * i < length ? load_fresh(reinterpret_cast<const u32*>(source) + i) : 0;
  }

  // Aligned 8-byte values are stored whole, since kernels poll them.
  __device__ void store(u64 target, u32 length) const {
    if ((target | length) % 8 == 0) {
#pragma unroll
      for (u32 i = 0; i < 4; i++)
        if (8 * i < length) reinterpret_cast<u64*>(target)[i] = u64(words[2 * i + 1]) << 32 | words[2 * i];
    } else {
#pragma unroll
      for (u32 i = 0; i < 8; i++)
        if (4 * i < length) reinterpret_cast<u32*>(target)[i] = words[i];
    }
  }
};

// Copies with accesses of type T, toward which both addresses are equally misaligned.
template <typename T>
__device__ inline void warp_copy_as(const u8* source, u8* target, u32 length) {
  const u32 misalignment = -reinterpret_cast<u64>(target) % sizeof(T);
  const u32 head = misalignment < length ? misalignment : length;
  const u32 count = (length - head) / sizeof(T);
  const u32 tail = head + count * sizeof(T);
  const T* from = reinterpret_cast<const T*>(source + head);
  T* to = reinterpret_cast<T*>(target + head);
#pragma unroll 1
  for (u32 at = lane(); at < count; at += kUnroll * kWarp) {
    T values[kUnroll];
#pragma unroll
    for (u32 i = 0; i < kUnroll; i++) values[i] = at + i * kWarp < count ? load_fresh(from + at + i * kWarp) : T{};
#pragma unroll
    for (u32 i = 0; i < kUnroll; i++)
      if (at + i * kWarp < count) to[at + i * kWarp] = values[i];
  }
  if (lane() < head) target[lane()] = load_fresh(source + lane());
  if (tail + lane() < length) target[tail + lane()] = load_fresh(source + tail + lane());
}

__device__ inline void warp_copy(u64 source, u64 target, u32 length) {
  const u8* from = reinterpret_cast<const u8*>(source);
  u8* to = reinterpret_cast<u8*>(target);
  __builtin_assume(__isGlobal(from) && __isGlobal(to));
  if ((source ^ target) % 16 == 0) {
    warp_copy_as<Segment>(from, to, length);
  } else if ((source ^ target) % 4 == 0) {
    warp_copy_as<u32>(from, to, length);
  } else {
    warp_copy_as<u8>(from, to, length);
  }
}

// Copies up to `most` chunks of the job in `place`.
__device__ inline void work_on(Board* board, u32 place, u32 most) {
  int* left = &board->chunks_left[place];
  int claim = __shfl_sync(kAllLanes, lane() == 0 ? atomicSub(left, 1) : 0, 0);
  if (claim <= 0) return;
  fence_gpu();  // Pairs with the fence in `spread_copy`.
  const Job job = snapshot(&board->jobs[place]);
  const u32 chunks = (job.length + kChunkBytes - 1) / kChunkBytes;
  u32 copied = 0;
  while (claim > 0) {
    copied++;
    // The next claim travels while this chunk is copied.
    const int next = lane() == 0 && copied < most ? atomicSub(left, 1) : 0;
    const u64 at = u64(chunks - claim) * kChunkBytes;
    warp_copy(job.source + at, job.target + at, job.length - at < kChunkBytes ? job.length - at : kChunkBytes);
    claim = __shfl_sync(kAllLanes, next, 0);
  }
  publish(job.other_gpu);
  if (lane() == 0) atomicAdd(&board->jobs[place].chunks_done, copied);
}

// Each of the first lanes looks at one place.
__device__ inline u32 chunks_left(Board* board) {
  return load_relaxed(reinterpret_cast<const u32*>(board->chunks_left) + lane() % kWarps);
}

// A mask of the places whose jobs have unclaimed chunks.
__device__ inline u32 open_jobs(u32 left) { return __ballot_sync(kAllLanes, lane() < kWarps && int(left) > 0); }

// Works on one of the `open` jobs, if there is any. Warps start their search at different places.
__device__ inline bool help(Board* board, u32 open, u32 most) {
  if (!open) return false;
  const u32 later = open & ~0u << warp() % kWarps;
  work_on(board, __ffs(later ? later : open) - 1, most);
  return true;
}

// Returns when the whole copy is done and fenced by those who made it.
__device__ inline void spread_copy(const Parameters& engine, u64 source, u64 target, u64 length,
                                   bool other_gpu) {
  Board* board = engine.board;
  Job* job = &board->jobs[warp()];
  const u32 chunks = (length + kChunkBytes - 1) / kChunkBytes;
  if (lane() == 0) {
    *job = Job{source, target, length, 0, other_gpu};
    fence_gpu();
    atomicExch(&board->chunks_left[warp()], chunks);
    if (length > kWideBytes && load_relaxed(&board->movers) == 0)
      store_relaxed(&engine.control->movers_wanted, 1);
  }
  __syncwarp();
  work_on(board, warp(), chunks);
  while (load_acquire(&job->chunks_done) != chunks) continue;
  __syncwarp();
}

}  // namespace engine
}  // namespace genever
