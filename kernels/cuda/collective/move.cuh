// Loading, storing and copying bytes at any alignment, with a whole block.
#pragma once

#include "collective/job.cuh"

namespace genever {
namespace collective {

// Four 16-byte loads a thread keep 32 KiB a block in flight.
constexpr u32 kUnroll = 4;

template <typename T>
__device__ inline bool is_aligned(const void* at) {
  return reinterpret_cast<u64>(at) % sizeof(T) == 0;
}

__device__ __noinline__ inline Segment load_ragged(const u8* at, u32 bytes) {
  if (bytes >= sizeof(Segment) && is_aligned<u32>(at)) {
    const u32* words = reinterpret_cast<const u32*>(at);
    return {load_fresh(words), load_fresh(words + 1), load_fresh(words + 2), load_fresh(words + 3)};
  }
  u32 words[4] = {};
#pragma unroll
  for (u32 i = 0; i < sizeof(Segment); i++) words[i / 4] |= u32(i < bytes ? load_fresh(at + i) : 0) << i % 4 * 8;
  return {words[0], words[1], words[2], words[3]};
}

__device__ __noinline__ inline void store_ragged(u8* at, u32 bytes, Segment value) {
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

// The next 16 bytes, of which only the first `bytes` may be touched. The others read as 0.
__device__ inline Segment load(const u8* at, u32 bytes) {
  if (bytes < sizeof(Segment) || !is_aligned<Segment>(at)) return load_ragged(at, bytes);
  return load_fresh(reinterpret_cast<const Segment*>(at));
}

__device__ inline void store(u8* at, u32 bytes, Segment value) {
  if (bytes < sizeof(Segment) || !is_aligned<Segment>(at)) return store_ragged(at, bytes, value);
  *reinterpret_cast<Segment*>(at) = value;
}

// The whole block sees the copy when this returns.
__device__ __noinline__ inline void copy(u8* to, const u8* from, u32 bytes) {
  constexpr u32 kRow = kThreads * sizeof(Segment);
  if (to == from) return;
  u32 at = threadIdx.x * sizeof(Segment);
  if (is_aligned<Segment>(to) && is_aligned<Segment>(from)) {
#pragma unroll 1
    for (; at + (kUnroll - 1) * kRow + sizeof(Segment) <= bytes; at += kUnroll * kRow) {
      Segment values[kUnroll];
#pragma unroll
      for (u32 i = 0; i < kUnroll; i++) values[i] = load_fresh(reinterpret_cast<const Segment*>(from + at + i * kRow));
#pragma unroll
      for (u32 i = 0; i < kUnroll; i++) *reinterpret_cast<Segment*>(to + at + i * kRow) = values[i];
    }
  }
#pragma unroll 1
  for (; at < bytes; at += kRow) store(to + at, bytes - at, load(from + at, bytes - at));
  __syncthreads();
}

}  // namespace collective
}  // namespace genever
