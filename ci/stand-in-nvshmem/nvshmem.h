// The part of NVSHMEM's API that our programs use, for one source file on the emulated GPU. In a kernel each call
// goes to NVSHMEM's own IBGDA device code, which ci/device-on-cpu has translated. Elsewhere it goes to host.h.
#pragma once

#include <builtins.h>

// This leaves out a header that needs CUDA's 16-bit floats, and includes what the device code needs of it.
#define _NVSHMEM_COMMON_H_
#define __CUDACC_RDC__
#include "device/nvshmem_device_macros.h"
#include "device_host/nvshmem_types.h"
#include "device_host_transport/nvshmem_common_transport.h"
#include "device_host_transport/nvshmem_constants.h"
#include "non_abi/device/pt-to-pt/ibgda_device.cuh"
#include "non_abi/nvshmem_version.h"

#include "host.h"

nvshmemi_device_host_state_t nvshmemi_device_state_d;
nvshmemi_ibgda_device_state_t nvshmemi_ibgda_device_state_d;

namespace stand_in {

constexpr threadgroup_t kThread = NVSHMEMI_THREADGROUP_THREAD, kBlock = NVSHMEMI_THREADGROUP_BLOCK;

inline bool is_in_kernel() { return blockDim.x != 0; }

inline bool posts_itself() {
  static const bool uses_proxy = emulated::setting("STAND_IN_NVSHMEM_PROXY", "0") == "1";
  return is_in_kernel() && !uses_proxy;
}

template <threadgroup_t kScope, nvshmemi_op_t kOperation>
void rma(const void* remote, const void* local, size_t bytes, int pe) {
  void* const there = const_cast<void*>(remote);
  if (posts_itself()) return nvshmemi_ibgda_rma<kScope, kOperation>(there, const_cast<void*>(local), bytes, pe);
  if (kScope == kThread || threadIdx.x == 0) transfer(kOperation, there, local, bytes, pe, true);
}

template <typename T>
void put_one(T* at, T value, int pe) {
  posts_itself() ? nvshmemi_ibgda_rma_p(at, value, pe) : transfer(NVSHMEMI_OP_P, at, &value, sizeof value, pe, false);
}

template <typename T>
T get_one(T* at, int pe) {
  return posts_itself() ? nvshmemi_ibgda_rma_g<T>(at, pe) : T(get_element(at, sizeof(T), pe));
}

template <typename T>
void amo(nvshmemi_amo_t operation, T* at, T value, int pe) {
  posts_itself() ? nvshmemi_ibgda_amo_nonfetch(at, value, pe, operation) : apply(operation, at, sizeof(T), value, pe);
}

template <typename T>
T fetching_amo(nvshmemi_amo_t operation, T* at, T value, T compare, int pe) {
  if (posts_itself()) return nvshmemi_ibgda_amo_fetch(at, value, compare, pe, operation);
  return T(fetch(operation, at, sizeof(T), value, compare, pe));
}

}  // namespace stand_in

#define STAND_IN_UPDATE(name, T, call, OPERATION)                                                                  \
  inline void nvshmem_##name##_atomic_##call(T* at, T value, int pe) { stand_in::amo(NVSHMEMI_AMO_##OPERATION, at, value, pe); }
#define STAND_IN_FETCH(name, T, call, OPERATION, parameters, value, compare)                                       \
  inline T nvshmem_##name##_atomic_##call parameters { return stand_in::fetching_amo<T>(NVSHMEMI_AMO_##OPERATION, at, value, compare, pe); }
#define STAND_IN_BOTH(name, T, call, OPERATION)                                                                    \
  inline void nvshmem_##name##_atomic##call(T* at, T value, int pe) { stand_in::amo(NVSHMEMI_AMO##OPERATION, at, value, pe); } \
  STAND_IN_FETCH(name, T, fetch##call, FETCH##OPERATION, (T * at, T value, int pe), value, 0)
#define STAND_IN_ELEMENTS(name, T)                                                                                 \
  inline void nvshmem_##name##_p(T* at, T value, int pe) { stand_in::put_one(at, value, pe); }                     \
  inline T nvshmem_##name##_g(T* at, int pe) { return stand_in::get_one(at, pe); }
#define STAND_IN_ATOMICS(name, T)                                                                                  \
  STAND_IN_BOTH(name, T, _add, _ADD) STAND_IN_BOTH(name, T, _and, _AND)                                            \
  STAND_IN_BOTH(name, T, _or, _OR) STAND_IN_BOTH(name, T, _xor, _XOR)                                              \
  STAND_IN_UPDATE(name, T, set, SET)                                                                               \
  inline void nvshmem_##name##_atomic_inc(T* at, int pe) { stand_in::amo<T>(NVSHMEMI_AMO_INC, at, 1, pe); }        \
  STAND_IN_FETCH(name, T, fetch, FETCH, (T * at, int pe), 0, 0)                                                    \
  STAND_IN_FETCH(name, T, fetch_inc, FETCH_INC, (T * at, int pe), 1, 0)                                            \
  STAND_IN_FETCH(name, T, swap, SWAP, (T * at, T value, int pe), value, 0)                                         \
  STAND_IN_FETCH(name, T, compare_swap, COMPARE_SWAP, (T * at, T compare, T value, int pe), value, compare)
STAND_IN_ELEMENTS(uchar, unsigned char)
STAND_IN_ELEMENTS(uint, unsigned)
STAND_IN_ELEMENTS(ulonglong, unsigned long long)
STAND_IN_ATOMICS(uint, unsigned)
STAND_IN_ATOMICS(ulonglong, unsigned long long)

inline int nvshmem_my_pe() { return nvshmemi_device_state_d.mype; }
inline int nvshmem_n_pes() { return nvshmemi_device_state_d.npes; }
inline void nvshmem_putmem(void* to, const void* from, size_t bytes, int pe) { stand_in::rma<stand_in::kThread, NVSHMEMI_OP_PUT>(to, from, bytes, pe); }
inline void nvshmem_getmem(void* to, const void* from, size_t bytes, int pe) { stand_in::rma<stand_in::kThread, NVSHMEMI_OP_GET>(from, to, bytes, pe); }
inline void nvshmemx_putmem_block(void* to, const void* from, size_t bytes, int pe) { stand_in::rma<stand_in::kBlock, NVSHMEMI_OP_PUT>(to, from, bytes, pe); }
inline void nvshmemx_getmem_block(void* to, const void* from, size_t bytes, int pe) { stand_in::rma<stand_in::kBlock, NVSHMEMI_OP_GET>(from, to, bytes, pe); }
inline void nvshmemx_signal_op(uint64_t* at, uint64_t value, int operation, int pe) { stand_in::amo(nvshmemi_amo_t(operation), at, value, pe); }

inline void nvshmem_putmem_nbi(void* to, const void* from, size_t bytes, int pe) {
  if (!stand_in::posts_itself()) return stand_in::transfer(NVSHMEMI_OP_PUT, to, from, bytes, pe, false);
  nvshmemi_ibgda_rma_nbi<stand_in::kThread, NVSHMEMI_OP_PUT>(to, const_cast<void*>(from), bytes, pe);
}

inline void nvshmem_putmem_signal(void* to, const void* from, size_t bytes, uint64_t* signal, uint64_t value, int operation, int pe,
                                  bool is_nbi = false) {
  if (!stand_in::posts_itself()) return stand_in::put_signal(to, from, bytes, signal, value, nvshmemi_amo_t(operation), pe);
  nvshmemi_ibgda_put_signal<stand_in::kThread>(to, const_cast<void*>(from), bytes, signal, value, nvshmemi_amo_t(operation), pe, is_nbi);
}

inline void nvshmem_putmem_signal_nbi(void* to, const void* from, size_t bytes, uint64_t* signal, uint64_t value, int operation, int pe) {
  nvshmem_putmem_signal(to, from, bytes, signal, value, operation, pe, true);
}

inline void nvshmem_signal_wait_until(uint64_t* signal, int comparison, uint64_t value) {
  const auto holds = [&](uint64_t found) { return comparison == NVSHMEM_CMP_EQ ? found == value : found >= value; };
  while (!holds(genever::load_acquire(signal))) continue;
}

inline void nvshmem_quiet() {
  if (!stand_in::posts_itself()) return stand_in::quiet();
#if NVSHMEM_TRANSPORT_PLUGIN_MAJOR_VERSION == 3
  nvshmemi_ibgda_quiet<stand_in::kThread>();
#else
  nvshmemi_ibgda_qp_quiet<stand_in::kThread>(true, NVSHMEMX_PE_ANY, nullptr, NVSHMEMX_QP_ALL);
#endif
}

// As in NVSHMEM, a kernel completes the PE's operations and then sets a signal on every PE.
inline void nvshmem_barrier_all() {
  static uint64_t barriers;
  uint64_t* const arrivals = static_cast<uint64_t*>(nvshmemi_device_state_d.heap_base) + 1;
  nvshmem_quiet();
  barriers++;
  emulated::run_grid(1, 1, [=] {
    nvshmem_quiet();
    for (int pe = 0; pe < nvshmem_n_pes(); pe++) nvshmemx_signal_op(arrivals + nvshmem_my_pe(), barriers, NVSHMEM_SIGNAL_SET, pe);
    for (int pe = 0; pe < nvshmem_n_pes(); pe++) nvshmem_signal_wait_until(arrivals + pe, NVSHMEM_CMP_GE, barriers);
  });
}

inline void* nvshmem_calloc(size_t count, size_t bytes) { return stand_in::allocate(count * bytes); }
inline int nvshmemx_buffer_register(void* address, size_t bytes) { return stand_in::register_buffer(address, bytes); }
inline int nvshmemx_buffer_unregister(void* address) { return stand_in::unregister_buffer(address); }
inline int nvshmemx_get_uniqueid(nvshmemx_uniqueid_t*) { return 0; }

constexpr unsigned NVSHMEMX_INIT_WITH_UNIQUEID = 8;

inline void nvshmemx_set_attr_uniqueid_args(int pe, int pes, const nvshmemx_uniqueid_t*, nvshmemx_init_attr_t*) {
  nvshmemi_device_state_d.mype = pe, nvshmemi_device_state_d.npes = pes;
}

inline int nvshmemx_init_attr(unsigned, nvshmemx_init_attr_t*) {
  const auto publish = [](const void* state) { memcpy(&nvshmemi_ibgda_device_state_d, state, sizeof nvshmemi_ibgda_device_state_d); };
  if (!stand_in::start(nvshmem_my_pe(), nvshmem_n_pes(), publish)) return 1;
  const stand_in::Heap heap = stand_in::heap();
  nvshmemi_device_state_d.heap_base = heap.base, nvshmemi_device_state_d.heap_size = heap.bytes;
  nvshmemi_device_state_d.peer_heap_base_remote = heap.bases;
  nvshmem_barrier_all();
  return 0;
}

inline void nvshmem_finalize() {
  nvshmem_barrier_all();
  emulated::run_grid(1, 1, nvshmem_quiet);
  stand_in::finish();
}
