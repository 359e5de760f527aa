// A real NIC reaches GPU memory over PCIe. This one asks the process's libcuda to copy it.
#include "memory.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <map>

#include "step.h"

namespace connectx {
namespace {

constexpr int kCudaNotFound = 500, kCudaDeinitialized = 4;
constexpr int kPointerContext = 1, kPointerMemoryType = 2, kPointerDevice = 9, kDeviceMemory = 2;

// Calls the driver, if the process has loaded it.
template <typename... Arguments>
int cuda(const char* name, Arguments... arguments) {
  static std::atomic<void*> library;
  if (!library) library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* function = library ? dlsym(library, name) : nullptr;
  return function ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : kCudaNotFound;
}

template <typename... Arguments>
void must(const char* name, Arguments... arguments) {
  const int result = cuda(name, arguments...);
  if (result == 0 || result == kCudaDeinitialized) return;
  fprintf(stderr, "virtual ConnectX (process %d): %s failed with CUDA error %d\n", getpid(), name, result);
  abort();
}

bool cpu_can_read(const char* address) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC)) return false;
  const bool readable = ::write(ends[1], address, 1) == 1;
  close(ends[0]), close(ends[1]);
  return readable;
}

bool is_virtual_memory(void* address) {
  uint64_t handle;
  return cuda("cuMemRetainAllocationHandle", &handle, address) == 0 && cuda("cuMemRelease", handle) == 0;
}

}  // namespace

// A stream and a pinned buffer in one CUDA context.
class Copier {
 public:
  // Copies in the application's context stop while it frees memory or loads a kernel, so a private
  // context is better. But cudaMalloc memory belongs to the context that allocated it.
  static Copier* of(void* address) {
    static std::mutex lock;
    static auto& copiers = *new std::map<std::pair<int, void*>, Copier*>;
    int gpu = 0;
    void* context = nullptr;
    cuda("cuPointerGetAttribute", &gpu, kPointerDevice, address);
    if (!is_virtual_memory(address)) must("cuPointerGetAttribute", &context, kPointerContext, address);
    std::lock_guard guard(lock);
    Copier*& copier = copiers[{gpu, context}];
    return copier ? copier : copier = new Copier(gpu, context);
  }

  void copy(char* to, const char* from, size_t size, bool to_gpu) {
    const Entered entered(context_);
    for (size_t done = 0, part; done < size; done += part) {
      part = std::min(size - done, kStaging);
      if (to_gpu)
        must("cuMemcpyHtoDAsync_v2", to + done, memcpy(staging_, from + done, part), part, stream_);
      else
        must("cuMemcpyDtoHAsync_v2", staging_, from + done, part, stream_);
      must("cuStreamSynchronize", stream_);
      if (!to_gpu) memcpy(to + done, staging_, part);
    }
  }

 private:
  static constexpr size_t kStaging = 1 << 20;

  // Makes a context current, in the mode in which another thread's graph capture forbids nothing.
  struct Entered {
    int mode = 2;
    explicit Entered(void* context) {
      must("cuThreadExchangeStreamCaptureMode", &mode);
      must("cuCtxPushCurrent_v2", context);
    }
    ~Entered() {
      void* context;
      must("cuCtxPopCurrent_v2", &context);
      must("cuThreadExchangeStreamCaptureMode", &mode);
    }
  };

  Copier(int gpu, void* context) : context_(context) {
    if (!context) {
      must("cuCtxCreate_v2", &context_, 0u, gpu);
      must("cuCtxPopCurrent_v2", &context);
    }
    const Entered entered(context_);
    constexpr unsigned kNonBlocking = 1;
    int lowest, highest;
    must("cuCtxGetStreamPriorityRange", &lowest, &highest);
    must("cuStreamCreateWithPriority", &stream_, kNonBlocking, highest);
    must("cuMemHostAlloc", &staging_, kStaging, 0u);
  }

  void *context_, *stream_, *staging_;
};

namespace {

Memory locate(void* address, size_t length) {
  Memory memory{static_cast<char*>(address), length};
  if (length == 0 || uintptr_t(address) + length < length) return memory.error = EINVAL, memory;
  const auto on_gpu = [](char* byte) {
    unsigned type = 0;
    return cuda("cuPointerGetAttribute", &type, kPointerMemoryType, byte) == 0 ? type == kDeviceMemory
                                                                               : is_virtual_memory(byte);
  };
  char* last = memory.start + length - 1;
  const bool readable = cpu_can_read(memory.start) && cpu_can_read(last);
  memory.on_gpu = on_gpu(memory.start) && on_gpu(last);
  if (!readable && !memory.on_gpu) return memory.error = EFAULT, memory;
  // An emulated GPU's memory is readable.
  if (memory.on_gpu && (!readable || settings().copies_by_cuda)) memory.copier = Copier::of(address);
  return memory;
}

}  // namespace

Memory Memory::at(void* address, size_t length) {
  Memory memory = locate(address, length);
  if (memory.on_gpu && !has("peermem")) memory.error = EFAULT;
  return memory;
}

Memory Memory::of_dma_buf(int descriptor, uint64_t offset, size_t length, uint64_t iova) {
  const auto refused = [](int error) { return Memory{nullptr, 0, error}; };
  struct stat status;
  if (!has("dma-buf")) return refused(EOPNOTSUPP);
  if (fstat(descriptor, &status)) return refused(EBADF);
  if (fcntl(descriptor, F_GET_SEALS) < 0) {
    // Only a kernel driver can see into a real dma-buf, but most callers give its address as the iova.
    const Memory memory = locate(reinterpret_cast<void*>(iova), length);
    return memory.on_gpu ? memory : refused(EINVAL);
  }
  // A memfd stands for a dma-buf that starts at its file position.
  offset += lseek(descriptor, 0, SEEK_CUR);
  const size_t lead = offset % getpagesize(), mapped = lead + length;
  if (length == 0 || offset > uint64_t(status.st_size) || length > status.st_size - offset) return refused(EINVAL);
  void* pages = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, offset - lead);
  if (pages == MAP_FAILED) return refused(errno);
  return {static_cast<char*>(pages) + lead,
          length,
          0,
          true,
          nullptr,
          {pages, [mapped](void* pages) { munmap(pages, mapped); }}};
}

void Memory::read(uint64_t offset, void* to, size_t size) const {
  if (copier) return copier->copy(static_cast<char*>(to), start + offset, size, false);
  memcpy(to, start + offset, size);
  std::atomic_thread_fence(std::memory_order_acquire);
}

void Memory::write(uint64_t offset, const void* from, size_t size) const {
  if (copier) return copier->copy(start + offset, static_cast<const char*>(from), size, true);
  std::atomic_thread_fence(std::memory_order_release);
  // memcpy may store a byte twice, which would undo what a reader has since written to a flag.
  if (size == 8 && uintptr_t(start + offset) % 8 == 0) {
    uint64_t word;
    memcpy(&word, from, 8);
    return __atomic_store_n(reinterpret_cast<uint64_t*>(start + offset), word, __ATOMIC_RELAXED);
  }
  memcpy(start + offset, from, size);
}

}  // namespace connectx
