#include "host.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "../emulated-cuda/driver.h"
#include "device_host_transport/nvshmem_common_ibgda.h"
#include "interface.h"

extern "C" {
int cuMemCreate(void** handle, size_t bytes, const void* properties, uint64_t flags);
int cuMemAddressReserve(char** address, size_t bytes, size_t alignment, char* wanted, uint64_t flags);
int cuMemMap(char* address, size_t bytes, size_t offset, void* handle, uint64_t flags);
int cuMemSetAccess(char* address, size_t bytes, const void* grants, size_t count);
}

namespace stand_in {

namespace {

using emulated::setting;

constexpr size_t kLog2Chunk = 21, kChunk = 1 << kLog2Chunk, kHeapBytes = 128 * kChunk;
// The program's memory starts just before the first chunk whose lkey is not in constant memory.
constexpr size_t kBoundary = NVSHMEMI_IBGDA_MAX_CONST_LKEYS * kChunk, kBytesBeforeBoundary = 64 << 10;
// NVSHMEM's transport for mapped peers comes first, so the remote one's handles are every second.
constexpr int kIndex = 1, kTransports = 2;

struct Claims {
  int release[3] = {NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION, NVSHMEM_VENDOR_PATCH_VERSION};
  int major = NVSHMEM_TRANSPORT_PLUGIN_MAJOR_VERSION;

  Claims() { sscanf(setting("STAND_IN_NVSHMEM_CLAIMS", "").c_str(), "%d %d %d %d", release, release + 1, release + 2, &major); }
};

void* library;
nvshmem_transport* transport;
bootstrap_handle_t bootstrap;
nvshmemi_ibgda_device_state_t device_state;
std::function<void(const void*)> publish;
char* base;
std::vector<void*> bases;
std::vector<int> capabilities;
size_t next_offset = kBoundary - (setting("STAND_IN_NVSHMEM_WHOLE", "0") == "1" ? 0 : kBytesBeforeBoundary);
// By chunk, which is registered as a piece of its own: every PE's handles.
std::map<size_t, std::vector<nvshmem_mem_handle_t>> pieces;
std::map<const char*, nvshmem_mem_handle_t> buffers;
std::atomic<bool> is_finishing;
// Never destroyed, since NVSHMEM's threads also run on in a process that exits.
auto& threads = *new std::vector<std::thread>;
std::mutex fetching;

void require(bool condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "stand-in NVSHMEM: %s failed\n", what);
  _Exit(255);
}

void pause_ms(int milliseconds) { std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds)); }

int all_gather(const void* mine, void* all, int bytes, bootstrap_handle_t*) {
  static int round;
  const std::string stem = setting("HARNESS_FOLDER", "") + "/gather-" + std::to_string(round++) + "-";
  std::ofstream(stem + std::to_string(bootstrap.pg_rank)).write(static_cast<const char*>(mine), bytes);
  for (int pe = 0, tries = 0; pe < bootstrap.pg_size; pe++) {
    while (!std::ifstream(stem + std::to_string(pe)).read(static_cast<char*>(all) + pe * bytes, bytes)) {
      if (++tries == 60'000) return 1;
      pause_ms(1);
    }
  }
  return 0;
}

void gather(const void* mine, void* all, int bytes) { require(all_gather(mine, all, bytes, &bootstrap) == 0, "the bootstrap"); }
void barrier() { gather("", std::vector<char>(bootstrap.pg_size).data(), 1); }

void add_piece(size_t chunk) {
  char* const start = base + chunk * kChunk;
  if (setting("GENEVER_MEMORY", "") == "host") {
    require(mprotect(start, kChunk, PROT_READ | PROT_WRITE) == 0, "mprotect");
  } else {
    // Pinned memory that can be exported as a file, on GPU 0, which may read and write it.
    const int properties[8] = {1, 1, 1, 0}, grant[3] = {1, 0, 3};
    void* memory;
    require(!cuMemCreate(&memory, kChunk, properties, 0) && !cuMemMap(start, kChunk, 0, memory, 0) &&
                !cuMemSetAccess(start, kChunk, grant, 1), "mapping the heap");
  }
  nvshmem_mem_handle_t own[kTransports] = {};
  require(transport->host_ops.get_mem_handle(&own[kIndex], start, kChunk, transport, false) == 0, "get_mem_handle");
  std::vector<nvshmem_mem_handle_t>& all = pieces[chunk];
  all.resize(kTransports * bootstrap.pg_size);
  gather(own, all.data(), sizeof own);
  require(transport->host_ops.add_device_remote_mem_handles(transport, kTransports, all.data(), chunk * kChunk, kChunk) == 0,
          "add_device_remote_mem_handles");
  publish(&device_state);
}

// Describes `pe`'s side of an address of this PE, and shortens `bytes` to the end of its piece of the heap.
rma_memdesc_t describe(const void* address, int pe, size_t& bytes) {
  const size_t offset = static_cast<const char*>(address) - base;
  rma_memdesc_t end{};
  if (offset >= kHeapBytes) {
    end.ptr = const_cast<void*>(address);
    end.handle = &std::prev(buffers.upper_bound(static_cast<const char*>(address)))->second;
    return end;
  }
  end.ptr = static_cast<char*>(bases[pe]) + offset;
  end.handle = &pieces.at(offset / kChunk)[pe * kTransports + kIndex];
  bytes = std::min(bytes, kChunk - offset % kChunk);
  return end;
}

// A transfer, cut wherever either side's registration ends.
struct Parts {
  rma_verb_t verb{};
  std::vector<rma_memdesc_t> remote, local;
  std::vector<rma_bytesdesc_t> sizes;

  Parts(nvshmemi_op_t operation, void* there, const void* here, size_t bytes, int pe, bool blocking) {
    verb.desc = operation, verb.is_nbi = !blocking;
    for (size_t done = 0, part; done < bytes; done += part) {
      part = bytes - done;
      remote.push_back(describe(static_cast<char*>(there) + done, pe, part));
      local.emplace_back();
      sizes.emplace_back();
      if (operation == NVSHMEMI_OP_P) {
        local.back().ptr = const_cast<void*>(here);
        sizes.back().nelems = 1, sizes.back().elembytes = part;
      } else {
        local.back() = describe(static_cast<const char*>(here) + done, bootstrap.pg_rank, part);
        sizes.back().nelems = part, sizes.back().elembytes = 1;
      }
    }
  }
};

struct Atomic {
  amo_verb_t verb{};
  amo_memdesc_t target{};
  amo_bytesdesc_t size{};

  Atomic(nvshmemi_amo_t operation, void* word, size_t bytes, uint64_t value, int pe) {
    verb.desc = operation, size.elembytes = bytes;
    target.remote_memdesc = describe(word, pe, bytes), target.val = value;
  }

  void post(int pe) { require(transport->host_ops.amo(transport, pe, nullptr, verb, &target, size, 1) == 0, "amo"); }
};

bool open_transport() {
  const int major = Claims().major;
  require(setting("NVSHMEM_IB_ENABLE_IBGDA", "") == "1", "finding IBGDA enabled");
  require(setting("NVSHMEM_REMOTE_TRANSPORT", "ibrc") == "none", "opening the remote transport");
  library = dlopen(("nvshmem_transport_ibgda.so." + std::to_string(major)).c_str(), RTLD_NOW);
  require(library, "opening the transport");
  const auto init = reinterpret_cast<int (*)(nvshmem_transport**, void*, int)>(dlsym(library, "nvshmemt_init"));
  require(init, "finding nvshmemt_init");
  if (init(&transport, nullptr, major * 10000)) return false;
  require(transport->api_version / 100 <= major * 100, "the check of the version");
  require(transport->is_successfully_initialized && transport->type == NVSHMEM_TRANSPORT_LIB_CODE_IBGDA &&
              transport->attr & NVSHMEM_TRANSPORT_ATTR_CONNECTED && !transport->no_proxy && !transport->n_devices &&
              transport->atomics_complete_on_quiet && transport->max_op_len >= kChunk && !transport->host_ops.fence,
          "the check of the transport's kind");
  return true;
}

bool connect() {
  int device = -1;
#if NVSHMEM_TRANSPORT_PLUGIN_MAJOR_VERSION == 3
  return transport->host_ops.connect_endpoints(transport, &device, 1) == 0;
#else
  if (transport->host_ops.connect_endpoints(transport, &device, 1, nullptr, 0)) {
    require(transport->host_ops.finalize(transport) == 0, "finalize");
    return false;
  }
  // This is the call of nvshmemx_qp_create, where 1 names the default queues.
  int queue = 1;
  return transport->host_ops.connect_endpoints(transport, nullptr, 0, &queue, 1) == 0 && queue == 1;
#endif
}

void reset_until_finished(int interval_ms) {
  unsigned resets = 0;
  for (pause_ms(interval_ms); !is_finishing; pause_ms(interval_ms)) resets += reset_connections();
  printf("resets: %u\n", resets);
}

}  // namespace

bool start(int pe, int pes, std::function<void(const void*)> publish_state) {
  publish = publish_state;
  bootstrap.pg_rank = pe, bootstrap.pg_size = pes, bootstrap.allgather = all_gather;
  // Each PE's heap lies at another address.
  require(cuMemAddressReserve(&base, kHeapBytes + pe * kChunk, kChunk, nullptr, 0) == 0, "reserving the heap");
  base += pe * kChunk;
  if (!open_transport()) return false;
  capabilities.resize(pes);
  transport->boot_handle = &bootstrap, transport->heap_base = base, transport->log2_cumem_granularity = kLog2Chunk;
  transport->cap = capabilities.data(), transport->index = kIndex, transport->my_pe = pe, transport->n_pes = pes;
  nvshmemi_init_ibgda_device_state(device_state);
  transport->type_specific_shared_state = &device_state;
  for (int& reach : capabilities) {
    constexpr int kNeeded = NVSHMEM_TRANSPORT_CAP_CPU_WRITE | NVSHMEM_TRANSPORT_CAP_CPU_ATOMICS | NVSHMEM_TRANSPORT_CAP_GPU_ATOMICS;
    require(transport->host_ops.can_reach_peer(&reach, nullptr, transport) == 0 && (reach & kNeeded) == kNeeded, "can_reach_peer");
  }
  if (!connect()) return false;
  barrier();
  publish(&device_state);
  bases.resize(pes);
  gather(&base, bases.data(), sizeof base);
  add_piece(0);
  require(transport->host_ops.show_info(transport, 0) == 0, "show_info");

  threads.emplace_back([] {
    while (!is_finishing) require(transport->host_ops.progress(transport) == 0, "progress");
  });
  if (const int interval_ms = std::stoi(setting("STAND_IN_NVSHMEM_RESETS", "0"))) threads.emplace_back(reset_until_finished, interval_ms);
  return true;
}

void finish() {
  barrier();
  is_finishing = true;
  for (std::thread& thread : threads) thread.join();
  for (auto& [chunk, handles] : pieces) {
    require(transport->host_ops.release_mem_handle(&handles[bootstrap.pg_rank * kTransports + kIndex], transport) == 0, "release_mem_handle");
    munmap(base + chunk * kChunk, kChunk);
  }
  require(transport->host_ops.finalize(transport) == 0, "finalize");
  dlclose(library);
}

Heap heap() { return {base, kHeapBytes, bases.data()}; }

void* allocate(size_t bytes) {
  const size_t offset = next_offset;
  next_offset += (bytes + 255) / 256 * 256;
  if (next_offset > kHeapBytes) return nullptr;
  for (size_t chunk = offset / kChunk; chunk * kChunk < next_offset; chunk++)
    if (!pieces.count(chunk)) add_piece(chunk);
  return base + offset;
}

int register_buffer(void* address, size_t bytes) {
  const int status = transport->host_ops.get_mem_handle(&buffers[static_cast<char*>(address)], address, bytes, transport, true);
  publish(&device_state);
  return status;
}

int unregister_buffer(void* address) {
  return transport->host_ops.release_mem_handle(&buffers.extract(static_cast<char*>(address)).mapped(), transport);
}

void transfer(nvshmemi_op_t operation, void* remote, const void* local, size_t bytes, int pe, bool blocking) {
  Parts parts(operation, remote, local, bytes, pe, blocking);
  for (size_t at = 0; at < parts.sizes.size(); at++)
    require(transport->host_ops.rma(transport, pe, parts.verb, &parts.remote[at], &parts.local[at], parts.sizes[at], 0) == 0, "rma");
}

void apply(nvshmemi_amo_t operation, void* word, int bytes, uint64_t value, int pe) { Atomic(operation, word, bytes, value, pe).post(pe); }

// Fetched values land in the heap's first word.
uint64_t fetch(nvshmemi_amo_t operation, void* word, int bytes, uint64_t value, uint64_t compare, int pe) {
  const std::lock_guard lock(fetching);
  Atomic atomic(operation, word, bytes, value, pe);
  atomic.target.cmp = compare, atomic.target.retptr = base;
  atomic.target.ret_handle = &pieces.at(0)[bootstrap.pg_rank * kTransports + kIndex];
  atomic.post(pe);
  quiet();
  const uint64_t old = *reinterpret_cast<volatile uint64_t*>(base);
  return unsigned(bytes) < transport->atomic_host_endian_min_size ? __builtin_bswap32(old) : old;
}

uint64_t get_element(void* remote, int bytes, int pe) {
  const std::lock_guard lock(fetching);
  transfer(NVSHMEMI_OP_G, remote, base, bytes, pe, false);
  quiet();
  return *reinterpret_cast<volatile uint64_t*>(base);
}

void put_signal(void* remote, const void* local, size_t bytes, void* word, uint64_t value, nvshmemi_amo_t operation, int pe) {
  Atomic signal(operation, word, 8, value, pe);
#if NVSHMEM_TRANSPORT_PLUGIN_MAJOR_VERSION == 3
  transfer(NVSHMEMI_OP_PUT, remote, local, bytes, pe, false);
  signal.post(pe);
#else
  Parts parts(NVSHMEMI_OP_PUT, remote, local, bytes, pe, false);
  require(transport->host_ops.put_signal(transport, pe, parts.verb, parts.remote, parts.local, parts.sizes, signal.verb,
                                         &signal.target, signal.size, 1) == 0, "put_signal");
#endif
}

void quiet() {
  for (int pe = 0; pe < bootstrap.pg_size; pe++) require(transport->host_ops.quiet(transport, pe, 0) == 0, "quiet");
}

}  // namespace stand_in

extern "C" void nvshmemx_vendor_get_version_info(int* major, int* minor, int* patch) {
  const stand_in::Claims claims;
  *major = claims.release[0], *minor = claims.release[1], *patch = claims.release[2];
}
