// Loading, storing and copying bytes at any alignment, with a whole block or a warp.
#pragma once

#include "collective/job.cuh"

namespace genever {
namespace collective {

constexpr u32 kRow = kThreads * sizeof(Segment);
// With eight 16-byte loads in each thread, a block keeps 64 KiB in flight.
constexpr u32 kUnroll = 8;

template <typename T>
__device__ inline bool is_aligned(const void* at) {
  return reinterpret_cast<u64>(at) % sizeof(T) == 0;
}

__device__ __noinline__ inline Segment load_unaligned(const u8* at, u32 bytes) {
  if (bytes >= sizeof(Segment) && is_aligned<u32>(at)) {
    const u32* words = reinterpret_cast<const u32*>(at);
    return {load_fresh(words), load_fresh(words + 1), load_fresh(words + 2), load_fresh(words + 3)};
  }
  u32 words[4] = {};
#pragma unroll
  for (u32 i = 0; i < sizeof(Segment); i++) words[i / 4] |= u32(i < bytes ? load_fresh(at + i) : 0) << i % 4 * 8;
  return {words[0], words[1], words[2], words[3]};
}

__device__ __noinline__ inline void store_unaligned(u8* at, u32 bytes, Segment value) {
  const u32 words[4] = {value.x, value.y, value.z, value.w};
  if (bytes >= sizeof(Segment) && is_aligned<u32>(at)) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) reinterpret_cast<u32*>(at)[i] = words[i];
    return;
  }
#pragma unroll
  for (u32 i = 0; i < sizeof(Segment); i++)
    if (i < bytes) at[i] = words[i / 4] >> i % 4 * 8;
}

// Loads 16 bytes at any alignment. Only the first `bytes` of them are accessed, and the others read as 0.
__device__ inline Segment load(const u8* at, u32 bytes) {
  if (bytes < sizeof(Segment) || !is_aligned<Segment>(at)) return load_unaligned(at, bytes);
  return load_fresh(reinterpret_cast<const Segment*>(at));
}

__device__ inline void store(u8* at, u32 bytes, Segment value) {
  if (bytes < sizeof(Segment) || !is_aligned<Segment>(at)) return store_unaligned(at, bytes, value);
  *reinterpret_cast<Segment*>(at) = value;
}

// A thread's part of `Count` rows, each of one segment for every thread of the block or of a warp. The
// addresses are aligned, and nothing from `end` on is touched.
template <u32 Count, u32 Row = kRow>
struct Rows {
  static constexpr u32 kBytes = Count * Row;

  Segment segments[Count];

  __device__ void load(const u8* start, u32 at, u32 end) {
#pragma unroll
    for (u32 i = 0; i < Count; i++)
      segments[i] = at + i * Row < end ? load_fresh(reinterpret_cast<const Segment*>(start + at + i * Row)) : Segment{};
  }

  __device__ void store(u8* start, u32 at, u32 end) const {
    __builtin_assume(__isGlobal(start));
#pragma unroll
    for (u32 i = 0; i < Count; i++)
      if (at + i * Row < end) *reinterpret_cast<Segment*>(start + at + i * Row) = segments[i];
  }
};

// The addresses to which the same bytes are stored. It lies in shared memory, and null entries are skipped.
struct Targets {
  static constexpr u32 kMaxCount = 64;

  u8* starts[kMaxCount];
  u32 count;

  // Each of the first `total` threads sets one target. The block must synchronise before it uses them.
  // Returns true if this thread's target is misaligned.
  __device__ bool set(u32 total, u8* mine) {
    if (threadIdx.x < total) starts[threadIdx.x] = mine;
    if (threadIdx.x == 0) count = total;
    return threadIdx.x < total && !is_aligned<Segment>(mine);
  }

  template <typename Store>
  __device__ void for_each(Store store) const {
#pragma unroll 1
    for (u32 index = 0; index < count; index++)
      if (u8* start = starts[index]) store(start);
  }
};

// Copies `bytes` bytes to `count` targets, of which each of the first `count` threads passes one. The whole
// block calls this, and sees the copies when it returns.
__device__ __noinline__ inline void copy(Targets& targets, u32 count, u8* my_target, const u8* from, u32 bytes) {
  const bool unaligned = __syncthreads_or(targets.set(count, my_target) || !is_aligned<Segment>(from));
  const u32 whole = unaligned ? 0 : bytes / sizeof(Segment) * sizeof(Segment), mine = threadIdx.x * sizeof(Segment);
#pragma unroll 1
  for (u32 at = mine; at < whole; at += Rows<kUnroll>::kBytes) {
    Rows<kUnroll> rows;
    rows.load(from, at, whole);
    targets.for_each([&](u8* to) { rows.store(to, at, whole); });
  }
#pragma unroll 1
  for (u32 at = whole + mine; at < bytes; at += kRow) {
    const Segment value = load(from + at, bytes - at);
    targets.for_each([&](u8* to) { store(to + at, bytes - at, value); });
  }
  __syncthreads();
}

constexpr u32 kWarpRow = kWarp * sizeof(Segment);
using WarpRows = Rows<kUnroll, kWarpRow>;

// Copies at most WarpRows::kBytes. All lanes of a warp call this, and it does not synchronise them.
__device__ __noinline__ inline void copy_by_warp(u8* to, const u8* from, u32 bytes) {
  const bool aligned = is_aligned<Segment>(to) && is_aligned<Segment>(from);
  const u32 whole = aligned ? bytes / sizeof(Segment) * sizeof(Segment) : 0, mine = threadIdx.x % kWarp * sizeof(Segment);
  WarpRows rows;
  rows.load(from, mine, whole);
  rows.store(to, mine, whole);
#pragma unroll 1
  for (u32 at = whole + mine; at < bytes; at += kWarpRow) store(to + at, bytes - at, load(from + at, bytes - at));
}

}  // namespace collective
}  // namespace genever
