// Sharing the copies of a batch among all warps that are free.
//
// The copies become one job. A short job goes in the block's shared memory. A long one goes on the board in
// GPU memory, where the copy kernel and the other blocks find it too. A warp claims a chunk by decrementing
// `chunks_left`; a positive old value is its chunk. The job's owner claims too, so no job depends on another
// warp. A job stays in place until every claimed chunk is counted in `chunks_done`.
#pragma once

#include "engine/copy.cuh"

namespace genever {
namespace engine {

constexpr u32 kChunkBytes = 8 << 10;
// A batch with a copy longer than this goes on the board. The host's staging copies, which PCIe limits, never
// exceed it.
constexpr u32 kWideBytes = 256 << 10;
// A queue's batch of more chunks than this also goes on the board. It would take one block over 25 us.
constexpr u32 kWideChunks = 128;
// A warp that helps with a job on the board returns to its own work after this many chunks. A supervisor does
// so for any job.
constexpr u32 kChunksPerVisit = 2;

// Who must see the effects of a batch.
enum class Scope { kThisGpu, kOtherGpu, kHost };

// Chunks are counted from the segment that holds the target's first byte, so that none ends within a word.
__device__ inline u32 count_chunks(u64 target, u32 length) {
  return length ? (length + target % sizeof(Segment) + kChunkBytes - 1) / kChunkBytes : 0;
}

// Returns to lane i the number of unclaimed chunks of the job in place i.
template <u32 kPlaces>
__device__ inline int chunks_left(const Jobs<kPlaces>& jobs) {
  return lane() < kPlaces ? load_fresh(&jobs.chunks_left[lane()]) : 0;
}

template <u32 kPlaces>
__device__ inline void fence_for(const Jobs<kPlaces>&) {
  kPlaces == kWarps ? fence_block() : fence_gpu();
}

// Copies up to `most` chunks of the job in `place`.
template <u32 kPlaces>
__device__ inline void work_on(Jobs<kPlaces>& jobs, u32 place, u32 most) {
  int* left = &jobs.chunks_left[place];
  int claim = __shfl_sync(kAllLanes, lane() == 0 ? atomicSub(left, 1) : 0, 0);
  if (claim <= 0) return;
  fence_for(jobs);  // Pairs with the fence in `share`.
  Job& job = jobs.jobs[place];
  // A thousand warps may read the job of one long put at once, so they read no more of it than they must.
  const auto read = [&](u32 lane) { return kPlaces == kWarps ? job.copies[lane] : snapshot(&job.copies[lane]); };
  Copy mine = read(0);
  if (mine.has_more_lanes) mine = read(lane());
  else if (lane() != 0) mine.first_chunk = ~0u;
  u32 copied = 0;
  while (claim > 0) {
    copied++;
    // Claim the next chunk now, so that the atomic overlaps with this chunk's copy.
    const int next = lane() == 0 && copied < most ? atomicSub(left, 1) : 0;
    const u32 chunk = mine.chunks - claim, copy = leading(mine.first_chunk <= chunk) - 1;
    const u64 source = __shfl_sync(kAllLanes, mine.source, copy), target = __shfl_sync(kAllLanes, mine.target, copy);
    const u32 length = __shfl_sync(kAllLanes, mine.length, copy), index = chunk - __shfl_sync(kAllLanes, mine.first_chunk, copy);
    const u32 cut = (index + 1) * kChunkBytes - target % sizeof(Segment);
    const u32 start = index ? cut - kChunkBytes : 0, end = cut < length ? cut : length;
    warp_copy(source + start, target + start, end - start);
    claim = __shfl_sync(kAllLanes, next, 0);
  }
  // Within a block, the owner's later fence covers these stores.
  __syncwarp();
  kPlaces != kWarps && mine.other_gpu ? fence_system() : fence_for(jobs);
  if (lane() == 0) atomicAdd(&job.chunks_done, copied);
}

// Works on a job that `left` shows to be open, if there is any. Warps start their search at different places.
template <u32 kPlaces>
__device__ inline bool help(Jobs<kPlaces>& jobs, int left, u32 most) {
  const u32 open = __ballot_sync(kAllLanes, left > 0);
  if (!open) return false;
  const u32 later = open & ~0u << (warp() + blockIdx.x) % kPlaces;
  work_on(jobs, __ffs(later ? later : open) - 1, most);
  return true;
}

// A block's access to the jobs, through which its warps make their copies.
struct Copier {
  const Parameters& engine;
  Jobs<kWarps>& in_block;
  // In shared memory: 1 while a warp has the block's place on the board.
  u32& is_on_board;

  // Makes each lane's copy, or none for a length of 0. The calling warp must then publish them with a fence.
  __device__ void copy(u64 source, u64 target, u32 length, Scope scope) const {
    const u32 copies = __ballot_sync(kAllLanes, length != 0);
    if (!copies) return;
    const u32 mine = count_chunks(target, length);
    u32 end = mine;
#pragma unroll
    for (u32 distance = 1; distance < kWarp; distance *= 2) {
      const u32 before = __shfl_sync(kAllLanes, end, (lane() - distance) % kWarp);
      if (lane() >= distance) end += before;
    }
    const u32 chunks = __shfl_sync(kAllLanes, end, kWarp - 1);
    if (chunks == 1) {
      const u32 only = __ffs(copies) - 1;
      return warp_copy(__shfl_sync(kAllLanes, source, only), __shfl_sync(kAllLanes, target, only),
                       __shfl_sync(kAllLanes, length, only));
    }
    const auto share = [&](auto& jobs, u32 place, auto once_open) {
      Job& job = jobs.jobs[place];
      job.copies[lane()] = {source, target, length, end - mine, chunks, scope != Scope::kThisGpu, copies != 1};
      if (lane() == 0) job.chunks_done = 0;
      __syncwarp();
      fence_for(jobs);
      if (lane() == 0) atomicExch(&jobs.chunks_left[place], chunks), once_open();
      work_on(jobs, place, chunks);
      while (__shfl_sync(kAllLanes, load_fresh(&job.chunks_done), 0) != chunks) continue;
    };
    const bool is_wide = __ballot_sync(kAllLanes, length > kWideBytes) || (scope != Scope::kHost && chunks > kWideChunks);
    if (!is_wide) return share(in_block, warp(), [] {});

    while (__shfl_sync(kAllLanes, lane() == 0 ? atomicExch(&is_on_board, 1u) : 0, 0)) pause_ns(64);
    share(engine.board->jobs, engine.block(), [&] {
      if (load_relaxed(&engine.board->copy_blocks) == 0) store_relaxed(&engine.control->movers_wanted, 1);
    });
    // The next warp on the board must not overwrite the job before this warp has seen it done.
    fence_block();
    if (lane() == 0) atomicExch(&is_on_board, 0u);
  }

  // Helps with another warp's job. `on_board` is what `chunks_left` has shown of the board.
  __device__ bool help_others(int on_board) const {
    return help(in_block, chunks_left(in_block), warp() < kQueueWarps ? ~0u : kChunksPerVisit) || help(engine.board->jobs, on_board, kChunksPerVisit);
  }
};

}  // namespace engine
}  // namespace genever
