// NVSHMEM's interface to transports. Where NVSHMEM's own header is on the include path, this is that header.
//
// No package has the header of version 3. So it is declared here too, as far as the stand-in uses it.
#pragma once

#if __has_include("internal/host_transport/transport.h")
#include "internal/host_transport/transport.h"
#else
#include <cstddef>
#include <cstdint>
#include <vector>

#include "device_host_transport/nvshmem_common_transport.h"
#include "non_abi/nvshmem_version.h"

#define SINCE_4 (NVSHMEM_TRANSPORT_PLUGIN_MAJOR_VERSION >= 4)

enum {
  NVSHMEM_TRANSPORT_LIB_CODE_IBGDA = 1,
  NVSHMEM_TRANSPORT_ATTR_CONNECTED = 2,
  NVSHMEM_TRANSPORT_CAP_CPU_WRITE = 16,
  NVSHMEM_TRANSPORT_CAP_CPU_ATOMICS = 64,
  NVSHMEM_TRANSPORT_CAP_GPU_ATOMICS = 512,
};

struct bootstrap_handle_t {
  int version, pg_rank, pg_size, unused[2];
  int (*allgather)(const void*, void*, int, bootstrap_handle_t*);
};

struct nvshmem_mem_handle_t { char bytes[512]; };
struct rma_verb_t { nvshmemi_op_t desc; int is_nbi; uint64_t unused[2]; };
struct rma_memdesc_t { void* ptr; uint64_t unused; nvshmem_mem_handle_t* handle; };
struct rma_bytesdesc_t { size_t nelems; int elembytes; uint64_t unused[2]; };
struct amo_verb_t { nvshmemi_amo_t desc; int unused[3]; };
struct amo_bytesdesc_t { int unused, elembytes; };

struct amo_memdesc_t {
  rma_memdesc_t remote_memdesc;
  uint64_t unused;
  void *retptr, *more_unused[2];
  uint64_t val, cmp;
  nvshmem_mem_handle_t* ret_handle;
};

struct nvshmem_transport {
  using Self = nvshmem_transport*;
  using Ends = std::vector<rma_memdesc_t>&;

  struct Operations {
    int (*can_reach_peer)(int*, void*, Self);
#if SINCE_4
    int (*connect_endpoints)(Self, int*, int, int*, int);
#else
    int (*connect_endpoints)(Self, int*, int);
#endif
    int (*get_mem_handle)(nvshmem_mem_handle_t*, void*, size_t, Self, bool);
    int (*release_mem_handle)(nvshmem_mem_handle_t*, Self);
    int (*finalize)(Self), (*show_info)(Self, int), (*progress)(Self);
    int (*rma)(Self, int, rma_verb_t, rma_memdesc_t*, rma_memdesc_t*, rma_bytesdesc_t, int);
    int (*amo)(Self, int, void*, amo_verb_t, amo_memdesc_t*, amo_bytesdesc_t, int);
    void* fence;
    int (*quiet)(Self, int, int);
#if SINCE_4
    int (*put_signal)(Self, int, rma_verb_t, Ends, Ends, std::vector<rma_bytesdesc_t>&, amo_verb_t, amo_memdesc_t*, amo_bytesdesc_t, int);
#endif
    void* unused[2];
    int (*add_device_remote_mem_handles)(Self, int, nvshmem_mem_handle_t*, uint64_t, size_t);
  };

  int api_version, type;
  int* cap;
#if !SINCE_4
  Operations host_ops;
#endif
  bootstrap_handle_t* boot_handle;
  void *state, *type_specific_shared_state, *unused[2];
  int attr, n_devices;
  bool atomics_complete_on_quiet, is_successfully_initialized, no_proxy;
  void* heap_base;
  size_t log2_cumem_granularity;
  uint64_t max_op_len;
  uint32_t atomic_host_endian_min_size;
  int index, my_pe, n_pes;
  void* more_unused[2];
#if SINCE_4
  Operations host_ops;
#endif
};
#endif
