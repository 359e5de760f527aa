// Memory calls of the stand-in driver. An allocation is an anonymous file, so it can be passed to
// another process, and an access after unmapping crashes.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "driver.h"

using namespace emulated;

namespace {

constexpr size_t kGranule = 2 << 20;

struct File {
  int descriptor;
  bool shareable, imported;
  ~File() { close(descriptor); }
};

// A `CUmemGenericAllocationHandle` points to one of these.
using Reference = std::shared_ptr<File>;

struct Mapping {
  size_t length;
  Reference file;
};

// The start of `CUmemAllocationProp`.
struct Properties {
  int type, handle_types;
};

std::mutex lock;
auto& mappings = *new std::map<char*, Mapping>;
auto& registered = *new std::map<char*, size_t>;

// Call with the lock held.
const std::pair<char* const, Mapping>* find(char* address) {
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

int cuMemCreate(Reference** handle, size_t length, const Properties* properties, uint64_t) {
  if (length == 0 || length % kGranule) return kInvalidValue;
  Reference file(new File{memfd_create("emulated-gpu", MFD_CLOEXEC), (properties->handle_types & 1) != 0, false});
  // New GPU memory is not zeroed.
  const std::string junk(4096, '\xa5');
  if (ftruncate(file->descriptor, length) || write(file->descriptor, junk.data(), junk.size()) < 0) return kInvalidValue;
  return *handle = new Reference(file), 0;
}

int cuMemRelease(Reference* handle) { return delete handle, 0; }
int cuMemAddressReserve(char** address, size_t length, size_t, char*, uint64_t) { return reserve(nullptr, length, address); }
int cuMemAddressFree(char* address, size_t length) { return munmap(address, length) ? kInvalidValue : 0; }

int cuMemMap(char* address, size_t length, size_t, Reference* handle, uint64_t) {
  if (mmap(address, length, PROT_NONE, MAP_SHARED | MAP_FIXED, (*handle)->descriptor, 0) == MAP_FAILED) return kInvalidValue;
  std::lock_guard guard(lock);
  return mappings[address] = {length, *handle}, 0;
}

int cuMemSetAccess(char* address, size_t length, const void*, size_t) {
  std::lock_guard guard(lock);
  const auto* mapping = find(address);
  if (!mapping) return kInvalidValue;
  if (mapping->second.file->imported && setting("EMULATED_CUDA_PEERS", "") == "none") return kPeerAccessUnsupported;
  return mprotect(address, length, PROT_READ | PROT_WRITE) ? kInvalidValue : 0;
}

int cuMemUnmap(char* address, size_t length) {
  std::lock_guard guard(lock);
  return mappings.erase(address) ? reserve(address, length, &address) : kInvalidValue;
}

int cuMemRetainAllocationHandle(Reference** handle, char* address) {
  std::lock_guard guard(lock);
  const auto* mapping = find(address);
  return mapping ? (*handle = new Reference(mapping->second.file), 0) : kInvalidValue;
}

int cuMemGetAddressRange_v2(char** start, size_t* length, char* address) {
  REQUIRE_CONTEXT();
  std::lock_guard guard(lock);
  const auto* mapping = find(address);
  return mapping ? (*start = mapping->first, *length = mapping->second.length, 0) : kNotFound;
}

int cuMemExportToShareableHandle(int* descriptor, Reference* handle, int, uint64_t) {
  return (*handle)->shareable && (*descriptor = fcntl((*handle)->descriptor, F_DUPFD_CLOEXEC, 0)) >= 0 ? 0 : kInvalidValue;
}

int cuMemImportFromShareableHandle(Reference** handle, intptr_t descriptor, int) {
  return *handle = new Reference(new File{fcntl(int(descriptor), F_DUPFD_CLOEXEC, 0), false, true}), 0;
}

int cuMemAlloc_v2(void** start, size_t length) { return posix_memalign(start, 256, length) ? kInvalidValue : 0; }

int cuMemHostAlloc(void** start, size_t length, unsigned) {
  REQUIRE_CONTEXT();
  return posix_memalign(start, 4096, length) ? kInvalidValue : 0;
}

// Registered memory is reached at its host address. Like a real driver, this refuses ranges that overlap.
int cuMemHostRegister_v2(char* start, size_t length, unsigned) {
  REQUIRE_CONTEXT();
  if (setting("EMULATED_CUDA_REGISTERS", "mapped") == "refused") return kNotPermitted;
  std::lock_guard guard(lock);
  for (const auto& [other, bytes] : registered)
    if (start < other + bytes && other < start + length) return kAlreadyRegistered;
  return registered[start] = length, 0;
}

int cuMemHostGetDevicePointer_v2(char** address, char* start, unsigned) {
  alignas(4096) static char nowhere[4096];
  return *address = setting("EMULATED_CUDA_REGISTERS", "mapped") == "lost" ? nowhere : start, 0;
}

int cuMemHostUnregister(char* start) {
  std::lock_guard guard(lock);
  return registered.erase(start) ? 0 : kInvalidValue;
}

int cuMemFreeHost(void* start) { return free(start), 0; }

}  // extern "C"
