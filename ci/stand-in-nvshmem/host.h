// The stand-in for NVSHMEM's host library, as nvshmem.h calls it. It drives a transport in the order in which
// NVSHMEM does, and has none of NVSHMEM's own transports, teams or collectives.
//
//   GENEVER_MEMORY=host        keeps the heap in plain memory, and not on the emulated GPU
//   STAND_IN_NVSHMEM_PROXY=1   sends the kernels' calls the way of NVSHMEM's proxy thread
//   STAND_IN_NVSHMEM_WHOLE=1   keeps the program's first buffer within one piece of the heap
//   STAND_IN_NVSHMEM_RESETS=MS resets the process's TCP connections at that interval
//   STAND_IN_NVSHMEM_CLAIMS="3 9 1 7"   claims to be that release, with that version of the interface
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "device_host_transport/nvshmem_common_transport.h"

namespace stand_in {

struct Heap {
  char* base;
  size_t bytes;
  // By PE.
  void** bases;
};

// `publish` copies the IBGDA state to the kernels' constant memory. Returns false if the transport fails.
bool start(int pe, int pes, std::function<void(const void* state)> publish);
void finish();
Heap heap();
void* allocate(size_t bytes);
int register_buffer(void* address, size_t bytes);
int unregister_buffer(void* address);

// Remote addresses are symmetric ones of this PE. Only `blocking` calls and `fetch` wait.
void transfer(nvshmemi_op_t operation, void* remote, const void* local, size_t bytes, int pe, bool blocking);
void apply(nvshmemi_amo_t operation, void* word, int bytes, uint64_t value, int pe);
uint64_t fetch(nvshmemi_amo_t operation, void* word, int bytes, uint64_t value, uint64_t compare, int pe);
uint64_t get_element(void* remote, int bytes, int pe);
void put_signal(void* remote, const void* local, size_t bytes, void* signal, uint64_t value, nvshmemi_amo_t operation, int pe);
void quiet();

// Resets every TCP connection of this process at both ends. Returns how many there were.
unsigned reset_connections();

}  // namespace stand_in
