// Copying by a lane or by a warp. Kernels poll the words that a put delivers, so every aligned word of
// 4 or 8 bytes that a copy covers is written once, by one store.
#pragma once

#include "engine/state.cuh"

namespace genever {
namespace engine {

// A copy that is short and aligned enough for one lane. Its load can be under way during other work.
struct LaneCopy {
  u32 words[8];

  __device__ static bool fits(u64 source, u64 target, u64 length) {
    return length <= sizeof(words) && (source | target | length) % 4 == 0 && (target % 8 == 0 || length == 4);
  }

  __device__ void load(u64 source, u32 length) {
#pragma unroll
    for (u32 i = 0; i < 8; i++) words[i] = 4 * i < length ? load_fresh(reinterpret_cast<const u32*>(source) + i) : 0;
  }

  __device__ void store(u64 target, u32 length) const {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      if (8 * i + 8 <= length) reinterpret_cast<u64*>(target)[i] = u64(words[2 * i + 1]) << 32 | words[2 * i];
      else if (8 * i < length) reinterpret_cast<u32*>(target)[2 * i] = words[2 * i];
    }
  }
};

// Loads a T in parts of type Part, for a source that is aligned only to those.
template <typename T, typename Part>
__device__ inline T gather(const u8* source) {
  const Part* parts = reinterpret_cast<const Part*>(source);
  if constexpr (sizeof(T) == sizeof(Part)) {
    return load_fresh(parts);
  } else {
    T value = 0;
#pragma unroll
    for (u32 i = 0; i < sizeof(T) / sizeof(Part); i++) value |= T(load_fresh(parts + i)) << 8 * sizeof(Part) * i;
    return value;
  }
}

// Stores `count` values of type T, with kUnroll loads in flight in each lane.
template <typename T, typename Part, u32 kUnroll>
__device__ inline void copy_body(const u8* source, u8* target, u32 count) {
#pragma unroll 1
  for (u32 at = lane(); at < count; at += kUnroll * kWarp) {
    T values[kUnroll];
#pragma unroll
    for (u32 i = 0; i < kUnroll; i++)
      values[i] = at + i * kWarp < count ? gather<T, Part>(source + (at + i * kWarp) * sizeof(T)) : T{};
#pragma unroll
    for (u32 i = 0; i < kUnroll; i++)
      if (at + i * kWarp < count) reinterpret_cast<T*>(target)[at + i * kWarp] = values[i];
  }
}

// Copies the at most 15 bytes before the body and the at most 15 after it, a byte in each lane. The lane
// at the start of a whole word takes the word's other bytes from its neighbours, and stores them all.
__device__ inline void copy_edges(const u8* source, u8* target, u32 head, u32 tail, u32 length) {
  constexpr u32 kHalf = kWarp / 2;
  const u32 start = lane() < kHalf ? 0 : tail, end = lane() < kHalf ? head : length, at = start + lane() % kHalf;
  u64 value = at < end ? load_fresh(source + at) : 0;
#pragma unroll
  for (u32 bytes = 1; bytes < 8; bytes *= 2) value |= __shfl_sync(kAllLanes, value, (lane() + bytes) % kWarp) << 8 * bytes;
  if (at >= end) return;
  const u32 address = reinterpret_cast<u64>(target + at);
  const auto in_word = [&](u32 size) { return address % size <= at - start && at - address % size + size <= end; };
  if (in_word(8)) {
    if (address % 8 == 0) *reinterpret_cast<u64*>(target + at) = value;
  } else if (in_word(4)) {
    if (address % 4 == 0) *reinterpret_cast<u32*>(target + at) = value;
  } else {
    target[at] = value;
  }
}

__device__ inline void warp_copy(u64 from, u64 to, u32 length) {
  const u8* source = reinterpret_cast<const u8*>(from);
  u8* target = reinterpret_cast<u8*>(to);
  __builtin_assume(__isGlobal(source) && __isGlobal(target));
  const u32 misalignment = -to % sizeof(Segment);
  const u32 head = misalignment < length ? misalignment : length, segments = (length - head) / sizeof(Segment);
  if ((from ^ to) % 16 == 0) {
    copy_body<Segment, Segment, 8>(source + head, target + head, segments);
  } else if ((from ^ to) % 4 == 0) {
    copy_body<u64, u32, 4>(source + head, target + head, 2 * segments);
  } else {
    copy_body<u64, u8, 2>(source + head, target + head, 2 * segments);
  }
  if ((to | length) % sizeof(Segment)) copy_edges(source, target, head, head + segments * sizeof(Segment), length);
}

}  // namespace engine
}  // namespace genever
