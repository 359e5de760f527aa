// Memory calls of the stand-in driver. An allocation is an anonymous file, so it can be passed to
// another process, and an access after unmapping crashes.
//
// An allocation may be located on the host. The driver then records whether the CPU was granted access, but
// cannot enforce that, since kernels are CPU threads. Like some real drivers, it gives no start address for it.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "driver.h"

using namespace emulated;

namespace {

constexpr size_t kGranule = 2 << 20;

constexpr int kDevice = 1, kHostNuma = 3, kByDescriptor = 1;

// `CUmemLocation`.
struct Location {
  int type, id;
};

// The start of `CUmemAllocationProp`.
struct Properties {
  int type, handle_types;
  Location location;
};

// `CUmemAccessDesc`.
struct Access {
  Location location;
  int flags;
};

// A `CUmemGenericAllocationHandle` points to one of these. Each mapping holds a reference.
struct File {
  int descriptor;
  Properties properties;
  bool imported;
  std::atomic<int> references{1};

  File* retain() { return references++, this; }

  void release() {
    if (--references) return;
    close(descriptor);
    delete this;
  }
};

struct Mapping {
  size_t length;
  File* file;
  int gpu_access = 0, cpu_access = 0;
};

std::mutex lock;
auto& mappings = *new std::map<char*, Mapping>;
auto& registered = *new std::map<char*, size_t>;
auto& registers = *new std::set<char*>;

// Call with the lock held.
std::pair<char* const, Mapping>* find(char* address) {
  auto after = mappings.upper_bound(address);
  if (after == mappings.begin()) return nullptr;
  --after;
  return address < after->first + after->second.length ? &*after : nullptr;
}

int reserve(char* address, size_t length, char** out) {
  *out = static_cast<char*>(mmap(address, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0));
  return *out == MAP_FAILED ? kInvalidValue : 0;
}

}  // namespace

extern "C" {

int cuMemGetAllocationGranularity(size_t* granule, const Properties*, int) { return *granule = kGranule, 0; }

int cuMemCreate(File** handle, size_t length, const Properties* properties, uint64_t) {
  if (capability() < 6) return kNotSupported;
  const int place = properties->location.type;
  if (length == 0 || length % kGranule || (place != kDevice && place != kHostNuma)) return kInvalidValue;
  File* file = new File{memfd_create("emulated-gpu", MFD_CLOEXEC), *properties, false};
  // New GPU memory is not zeroed.
  const std::string junk(4096, '\xa5');
  if (ftruncate(file->descriptor, length) || write(file->descriptor, junk.data(), junk.size()) < 0)
    return file->release(), kInvalidValue;
  return *handle = file, 0;
}

int cuMemRelease(File* handle) { return handle->release(), 0; }
int cuMemAddressReserve(char** address, size_t length, size_t, char*, uint64_t) { return reserve(nullptr, length, address); }
int cuMemAddressFree(char* address, size_t length) { return munmap(address, length) ? kInvalidValue : 0; }
int cuMemGetAllocationPropertiesFromHandle(Properties* properties, File* handle) { return *properties = handle->properties, 0; }

// An allocation is mapped whole, and only where nothing else is.
int cuMemMap(char* address, size_t length, size_t offset, File* handle, uint64_t) {
  std::lock_guard guard(lock);
  struct stat file;
  if (fstat(handle->descriptor, &file) || offset != 0 || length != size_t(file.st_size)) return kInvalidValue;
  if (find(address) || find(address + length - 1)) return kInvalidValue;
  const bool loses_stores = handle->imported && setting("EMULATED_CUDA_STORES", "") == "lost";
  const int sharing = loses_stores ? MAP_PRIVATE : MAP_SHARED;
  if (mmap(address, length, PROT_NONE, sharing | MAP_FIXED, handle->descriptor, 0) == MAP_FAILED) return kInvalidValue;
  return mappings[address] = {length, handle->retain()}, 0;
}

int cuMemSetAccess(char* address, size_t length, const Access* grants, size_t count) {
  std::lock_guard guard(lock);
  for (char* next = address; next < address + length;) {
    auto* found = find(next);
    if (!found) return kInvalidValue;
    Mapping& mapping = found->second;
    if (mapping.file->imported && setting("EMULATED_CUDA_PEERS", "") == "none") return kPeerAccessUnsupported;
    for (const Access* grant = grants; grant < grants + count; grant++) {
      const bool for_cpu = grant->location.type == kHostNuma;
      if (for_cpu && mapping.file->properties.location.type != kHostNuma) return kInvalidValue;
      (for_cpu ? mapping.cpu_access : mapping.gpu_access) = grant->flags;
    }
    next = found->first + mapping.length;
  }
  return mprotect(address, length, PROT_READ | PROT_WRITE) ? kInvalidValue : 0;
}

int cuMemGetAccess(uint64_t* flags, const Location* location, char* address) {
  std::lock_guard guard(lock);
  const auto* found = find(address);
  if (!found) return kInvalidValue;
  return *flags = location->type == kHostNuma ? found->second.cpu_access : found->second.gpu_access, 0;
}

int cuMemUnmap(char* address, size_t length) {
  std::lock_guard guard(lock);
  const auto found = mappings.find(address);
  if (found == mappings.end() || found->second.length != length) return kInvalidValue;
  found->second.file->release();
  mappings.erase(found);
  return reserve(address, length, &address);
}

int cuMemRetainAllocationHandle(File** handle, char* address) {
  std::lock_guard guard(lock);
  const auto* found = find(address);
  return found ? (*handle = found->second.file->retain(), 0) : kInvalidValue;
}

int cuMemGetAddressRange_v2(char** start, size_t* length, char* address) {
  REQUIRE_CONTEXT();
  std::lock_guard guard(lock);
  const auto* found = find(address);
  if (!found) return kNotFound;
  *start = found->second.file->properties.location.type == kHostNuma ? nullptr : found->first;
  return *length = found->second.length, 0;
}

// What was imported cannot be exported again.
int cuMemExportToShareableHandle(int* descriptor, File* handle, int, uint64_t) {
  if (handle->imported || !(handle->properties.handle_types & kByDescriptor)) return kInvalidValue;
  return (*descriptor = fcntl(handle->descriptor, F_DUPFD_CLOEXEC, 0)) >= 0 ? 0 : kInvalidValue;
}

// A descriptor does not say where its memory is located, so every import is taken for a GPU's.
int cuMemImportFromShareableHandle(File** handle, intptr_t descriptor, int) {
  const int copy = fcntl(int(descriptor), F_DUPFD_CLOEXEC, 0);
  return copy < 0 ? kInvalidValue : (*handle = new File{copy, {1, kByDescriptor, {kDevice, 0}}, true}, 0);
}

int cuMemAlloc_v2(void** start, size_t length) { return posix_memalign(start, 256, length) ? kInvalidValue : 0; }

int cuMemHostAlloc(void** start, size_t length, unsigned) {
  REQUIRE_CONTEXT();
  return posix_memalign(start, 4096, length) ? kInvalidValue : 0;
}

// Registered memory is reached at its host address. Like a real driver, this refuses ranges that overlap.
// A range is a device's register if the caller has ever taken it for I/O memory.
int cuMemHostRegister_v2(char* start, size_t length, unsigned flags) {
  constexpr unsigned kIoMemory = 4;
  REQUIRE_CONTEXT();
  std::lock_guard guard(lock);
  if (flags & kIoMemory) registers.insert(start);
  if (registers.count(start) && setting("EMULATED_CUDA_REGISTERS", "mapped") == "refused") return kNotPermitted;
  for (const auto& [other, bytes] : registered)
    if (start < other + bytes && other < start + length) return kAlreadyRegistered;
  return registered[start] = length, 0;
}

int cuMemHostGetDevicePointer_v2(char** address, char* start, unsigned) {
  alignas(4096) static char nowhere[4096];
  std::lock_guard guard(lock);
  return *address = registers.count(start) && setting("EMULATED_CUDA_REGISTERS", "mapped") == "lost" ? nowhere : start, 0;
}

int cuMemHostUnregister(char* start) {
  std::lock_guard guard(lock);
  registers.erase(start);
  return registered.erase(start) ? 0 : kInvalidValue;
}

int cuMemFreeHost(void* start) { return free(start), 0; }

}  // extern "C"
