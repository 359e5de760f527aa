// What device code needs to compile as C++: CUDA's built-ins, and ptx.cuh written for a CPU.
#pragma once

#include <chrono>
#include <cmath>
#include <cstring>

#include "grid.h"
#include "types.cuh"

#define __device__
#define __global__
#define __grid_constant__
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define __builtin_assume(condition)
#define threadIdx emulated::position.thread
#define blockIdx emulated::position.block

// Not macros: a launch configuration has members of these names.
inline thread_local const emulated::Index& blockDim = emulated::position.block_size;
inline thread_local const emulated::Index& gridDim = emulated::position.grid_size;

inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline int __ffs(unsigned value) { return __builtin_ffs(value); }
inline void __syncwarp() { emulated::warp_exchange(0); }
inline void __syncthreads() { emulated::block_barrier(false); }
inline int __syncthreads_or(int value) { return emulated::block_barrier(value); }

// Warp functions take the whole warp, whatever their mask says.
template <typename T>
T __shfl_sync(unsigned, T value, unsigned lane) {
  return T(emulated::warp_exchange(uint64_t(value))[lane % 32]);
}

inline unsigned __ballot_sync(unsigned, bool value) {
  const uint64_t* values = emulated::warp_exchange(value);
  unsigned mask = 0;
  for (unsigned lane = 0; lane < 32; lane++) mask |= unsigned(values[lane]) << lane;
  return mask;
}

template <typename T, typename U>
T atomicAdd(T* at, U value) {
  return __atomic_fetch_add(at, value, __ATOMIC_SEQ_CST);
}

template <typename T, typename U>
T atomicSub(T* at, U value) {
  return __atomic_fetch_sub(at, value, __ATOMIC_SEQ_CST);
}

template <typename T, typename U>
T atomicExch(T* at, U value) {
  return __atomic_exchange_n(at, value, __ATOMIC_SEQ_CST);
}

template <typename T>
T atomicCAS(T* at, T expected, T value) {
  __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
  return expected;
}

template <typename T>
T atomicMax(T* at, T value) {
  T old = __atomic_load_n(at, __ATOMIC_RELAXED);
  while (old < value && !__atomic_compare_exchange_n(at, &old, value, false, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)) continue;
  return old;
}

#define GENEVER_PTX_CUH

namespace genever {

// A GPU faults on a misaligned access, which most CPUs would let pass.
template <typename T>
T* aligned(T* at) {
  if (reinterpret_cast<u64>(at) % alignof(T)) __builtin_trap();
  return at;
}

template <typename T>
T load_acquire(const T* at) {
  emulated::yield();
  return __atomic_load_n(aligned(at), __ATOMIC_ACQUIRE);
}

template <typename T>
T load_relaxed(const T* at) {
  return load_acquire(at);
}

template <typename T>
T load_fresh(const T* at) {
  asm volatile("" : : : "memory");
  return *aligned(at);
}

// Each 8-byte half is read whole, as on a GPU.
inline Segment load_fresh(const Segment* at) {
  const u64* halves = reinterpret_cast<const u64*>(aligned(at));
  const u64 low = __atomic_load_n(halves, __ATOMIC_RELAXED), high = __atomic_load_n(halves + 1, __ATOMIC_RELAXED);
  return {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
}

inline void store_relaxed(u32* at, u32 value) { __atomic_store_n(aligned(at), value, __ATOMIC_RELEASE); }
inline void store_relaxed(u64* at, u64 value) { __atomic_store_n(aligned(at), value, __ATOMIC_RELEASE); }
inline void store_register(u64* at, u64 value) { store_relaxed(at, value); }
inline void store_register(Segment* at, Segment value) { *aligned(at) = value; }
inline void store_fresh(Segment* at, Segment value) {
  u64* halves = reinterpret_cast<u64*>(aligned(at));
  store_relaxed(halves, u64(value.y) << 32 | value.x);
  store_relaxed(halves + 1, u64(value.w) << 32 | value.z);
}
inline void add_relaxed(u64* at, u64 value) { atomicAdd(aligned(at), value); }
inline u32 compare_swap_relaxed(u32* at, u32 expected, u32 value) { return atomicCAS(aligned(at), expected, value); }
inline u64 compare_swap_relaxed(u64* at, u64 expected, u64 value) { return atomicCAS(aligned(at), expected, value); }
inline void fence_block() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }
inline void fence_gpu() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }
inline void fence_system() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }
inline void fence_sequential() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline u64 now_ns() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }
inline void pause_ns(u32) { emulated::yield(); }
inline u32 swap_bytes(u32 value) { return __builtin_bswap32(value); }
inline float from_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline u16 to_f16(float value) { return __builtin_bit_cast(u16, _Float16(value)); }

inline u16 to_bf16(float value) {
  const u32 bits = __builtin_bit_cast(u32, value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace genever
