// What NVSHMEM's and GPUNetIO's device headers need of CUDA, beyond what Genever's own kernels do.
//
// The emulated GPU cannot see threads diverge. So in a block of whole warps, all threads of a warp must make
// the same calls into those headers. In any other block each thread counts as running alone.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cassert>
#include <cstdio>

#define __CUDA_ARCH__ 900
#define __constant__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))

using std::max;

constexpr int warpSize = 32;

inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence() { __threadfence_system(); }
inline void __threadfence_block() { __threadfence_system(); }
inline unsigned __activemask() { return blockDim.x % warpSize == 0 ? ~0u : 1u << threadIdx.x % warpSize; }
inline bool __all_sync(unsigned mask, bool value) { return __ballot_sync(mask, value) == ~0u; }
inline void __syncwarp(unsigned) { __syncwarp(); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) { return (uint64_t(high) << 32 | low) >> shift % 32; }
// Only templates that our programs do not use need this.
unsigned __reduce_max_sync(unsigned mask, unsigned value);

template <typename T>
unsigned __match_all_sync(unsigned mask, T value, int* all_match) {
  const T first = __shfl_sync(mask, value, 0);
  *all_match = __all_sync(mask, value == first);
  return *all_match ? mask : 0;
}

template <typename T>
T __ldg(const T* at) {
  return *at;
}

template <typename T, typename U>
void store_release(T* at, U value) {
  __atomic_store_n(at, T(value), __ATOMIC_RELEASE);
}

// The headers spin on this, so a thread that loses lets the others run.
template <typename T, typename U, typename V>
T yielding_compare_swap(T* at, U expected, V value) {
  const T old = atomicCAS(at, T(expected), T(value));
  if (old != T(expected)) emulated::yield();
  return old;
}

#define atomicCAS yielding_compare_swap
#define atomicCAS_block atomicCAS
#define atomicAdd_block atomicAdd
#define atomicMax_block atomicMax
#define atomicMax_system atomicMax

// NVSHMEM polls through this macro, and defines it only if nobody has.
#define READ_ONCE(word) (emulated::yield(), *(volatile __typeof__(word)*)&(word))
