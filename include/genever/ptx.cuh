// All inline PTX, under names that state order and scope. It needs no CUDA header.
#ifndef GENEVER_PTX_CUH
#define GENEVER_PTX_CUH

#include "types.cuh"

namespace genever {

// Relaxed accesses have system scope, so they serve for GPU, peer and pinned memory alike.
__device__ inline u32 load_relaxed(const u32* at) {
  u32 value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}

__device__ inline u64 load_relaxed(const u64* at) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}

__device__ inline u32 load_acquire(const u32* at) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}

__device__ inline u64 load_acquire(const u64* at) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}

__device__ inline void store_relaxed(u32* at, u32 value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" : : "l"(at), "r"(value) : "memory");
}

__device__ inline void store_relaxed(u64* at, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" : : "l"(at), "l"(value) : "memory");
}

// Stores to a device's register (MMIO), exactly once and never merged with another store. Toolkits before
// 12.2 have no such instruction, and get a relaxed store.
__device__ inline void store_register(u64* at, u64 value) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1202
  asm volatile("st.mmio.relaxed.sys.global.u64 [%0], %1;" : : "l"(at), "l"(value) : "memory");
#else
  store_relaxed(at, value);
#endif
}

// Stores part of a work request to a write-combining register.
__device__ inline void store_register(Segment* at, Segment value) {
  asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(at), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

// System scope makes the add atomic against those of peers on NVLink.
__device__ inline void add_relaxed(u64* at, u64 value) {
  asm volatile("red.relaxed.sys.global.add.u64 [%0], %1;" : : "l"(at), "l"(value) : "memory");
}

// Stores `value` if the word is `expected`, and returns what the word was.
__device__ inline u32 compare_swap_relaxed(u32* at, u32 expected, u32 value) {
  asm volatile("atom.relaxed.sys.global.cas.b32 %0, [%1], %2, %3;" : "=r"(value) : "l"(at), "r"(expected), "r"(value) : "memory");
  return value;
}

__device__ inline u64 compare_swap_relaxed(u64* at, u64 expected, u64 value) {
  asm volatile("atom.relaxed.sys.global.cas.b64 %0, [%1], %2, %3;" : "=l"(value) : "l"(at), "l"(expected), "l"(value) : "memory");
  return value;
}

// A volatile load, which bypasses every cache that could hold an older value. It orders nothing.
__device__ inline Segment load_fresh(const Segment* at) {
  Segment value;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(at)
               : "memory");
  return value;
}

// A volatile store, for data that others poll. It orders nothing, and each of its 8-byte halves lands whole.
__device__ inline void store_fresh(Segment* at, Segment value) { store_register(at, value); }

template <typename T>
__device__ inline T load_fresh(const T* at) {
  return *static_cast<const volatile T*>(at);
}

// Orders this thread's accesses for the threads of its block.
__device__ inline void fence_block() { asm volatile("fence.acq_rel.cta;" : : : "memory"); }

// Orders this thread's accesses for the threads of this GPU.
__device__ inline void fence_gpu() { asm volatile("fence.acq_rel.gpu;" : : : "memory"); }

// Orders this thread's accesses for other GPUs and the CPU.
__device__ inline void fence_system() { asm volatile("fence.acq_rel.sys;" : : : "memory"); }

// As fence_system, and also keeps an earlier store before a later load.
__device__ inline void fence_sequential() { asm volatile("fence.sc.sys;" : : : "memory"); }

__device__ inline u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ inline void pause_ns(u32 time) { asm volatile("nanosleep.u32 %0;" : : "r"(time)); }

__device__ inline u32 swap_bytes(u32 value) {
  asm("prmt.b32 %0, %0, 0, 0x0123;" : "+r"(value));
  return value;
}

// Conversions of 16-bit floats, which round to nearest even.
__device__ inline float from_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline u16 to_f16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline u16 to_bf16(float value) {
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

}  // namespace genever

#endif
