// Copies, fills and memory operations of the stand-in driver.
#include <sched.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "driver.h"

using namespace emulated;

namespace {

// `CUDA_MEMCPY2D`
struct Rows {
  struct End {
    size_t x, y;
    int type;
    void* host;
    char* address;
    void* array;
    size_t pitch;
  } source, target;
  size_t width, height;
};

// `CUstreamBatchMemOpParams`, for a write.
struct Write {
  int operation;
  void* address;
  uint64_t value, unused[3];
};

constexpr int kWrite32 = 2, kWrite64 = 5;

// Writes the aligned 8-byte words whole, as a copy engine does, and everything else by bytes.
void copy(char* target, const char* source, size_t length) {
  for (size_t at = 0; at < length;) {
    uint64_t word;
    if (reinterpret_cast<uintptr_t>(target + at) % 8 || length - at < 8) {
      __atomic_store_n(target + at, source[at], __ATOMIC_RELEASE);
      at++;
    } else {
      memcpy(&word, source + at, 8);
      __atomic_store_n(reinterpret_cast<uint64_t*>(target + at), word, __ATOMIC_RELEASE);
      at += 8;
    }
  }
}

}  // namespace

extern "C" {

int cuMemcpyAsync(char* target, const char* source, size_t length, void* stream) {
  REQUIRE_CONTEXT();
  return enqueue(stream, [=] { copy(target, source, length); });
}

int cuMemcpyHtoDAsync_v2(void* target, const void* source, size_t length, void* stream) {
  return enqueue(stream, [=] { memcpy(target, source, length); });
}

int cuMemcpyDtoHAsync_v2(void* target, const void* source, size_t length, void* stream) {
  hold("copies");
  return cuMemcpyHtoDAsync_v2(target, source, length, stream);
}

// Rows land apart, and in no promised order.
int cuMemcpy2DAsync_v2(const Rows* given, void* stream) {
  REQUIRE_CONTEXT();
  if (std::min(given->source.pitch, given->target.pitch) < given->width) return kInvalidValue;
  return enqueue(stream, [rows = *given] {
    for (size_t row = rows.height; row-- > 0; sched_yield())
      copy(rows.target.address + row * rows.target.pitch, rows.source.address + row * rows.source.pitch, rows.width);
  });
}

int cuStreamBatchMemOp_v2(void* stream, unsigned count, const Write* list, unsigned) {
  REQUIRE_CONTEXT();
  if (setting("EMULATED_CUDA_WORDS", "written") == "refused") return kNotPermitted;
  const auto is_valid = [](const Write& write) {
    const size_t size = write.operation == kWrite32 ? 4 : write.operation == kWrite64 ? 8 : 0;
    return size && reinterpret_cast<uintptr_t>(write.address) % size == 0;
  };
  if (count > 255 || !std::all_of(list, list + count, is_valid)) return kInvalidValue;
  return enqueue(stream, [writes = std::vector(list, list + count)] {
    for (const Write& write : writes) {
      if (write.operation == kWrite32) __atomic_store_n(static_cast<uint32_t*>(write.address), write.value, __ATOMIC_RELEASE);
      else __atomic_store_n(static_cast<uint64_t*>(write.address), write.value, __ATOMIC_RELEASE);
    }
  });
}

int cuMemsetD8Async(void* target, unsigned char value, size_t length, void* stream) {
  return enqueue(stream, [=] { memset(target, value, length); });
}

int cuMemsetD32Async(unsigned* target, unsigned value, size_t count, void* stream) {
  return enqueue(stream, [=] { std::fill_n(target, count, value); });
}

}  // extern "C"
