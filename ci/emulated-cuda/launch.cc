// Streams and kernels of the stand-in driver. PTX serves only to find a kernel's parameter size; its
// code is the same source, compiled into this library.
#include <dlfcn.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>

#include "driver.h"
#include "grid.h"

using namespace emulated;

namespace {

// Any structure that is too large for registers is passed like the start of this one.
struct Parameters {
  alignas(8) char bytes[4096];
};

struct Kernel {
  std::string name;
  void (*entry)(Parameters);
  size_t parameter_bytes;
};

struct Module {
  std::string ptx;
  std::deque<Kernel> kernels;
};

class Stream {
 public:
  ~Stream() {
    add(nullptr);
    worker_.join();
  }

  int add(std::function<void()> work) {
    std::lock_guard guard(lock_);
    queue_.push_back(std::move(work));
    changed_.notify_all();
    return 0;
  }

  int query() {
    std::lock_guard guard(lock_);
    return queue_.empty() ? 0 : kNotReady;
  }

  int synchronize() {
    std::unique_lock guard(lock_);
    changed_.wait(guard, [&] { return queue_.empty(); });
    return 0;
  }

 private:
  void run() {
    for (std::unique_lock guard(lock_);; changed_.notify_all()) {
      changed_.wait(guard, [&] { return !queue_.empty(); });
      const auto work = queue_.front();
      if (!work) return;
      guard.unlock();
      work();
      guard.lock();
      queue_.pop_front();
    }
  }

  std::mutex lock_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::thread worker_{&Stream::run, this};
};

}  // namespace

extern "C" {

int cuCtxGetStreamPriorityRange(int* lowest, int* highest) { return *lowest = 0, *highest = -5, 0; }

int cuStreamCreateWithPriority(void** stream, unsigned, int) {
  REQUIRE_CONTEXT();
  return *stream = new Stream, 0;
}

int cuStreamDestroy_v2(void* stream) { return delete static_cast<Stream*>(stream), 0; }
int cuStreamQuery(void* stream) { return static_cast<Stream*>(stream)->query(); }
int cuStreamSynchronize(void* stream) { return static_cast<Stream*>(stream)->synchronize(); }

int cuMemcpyHtoDAsync_v2(void* target, const void* source, size_t length, void* stream) {
  return static_cast<Stream*>(stream)->add([=] { memcpy(target, source, length); });
}

int cuMemcpyDtoHAsync_v2(void* target, const void* source, size_t length, void* stream) {
  return cuMemcpyHtoDAsync_v2(target, source, length, stream);
}

int cuMemsetD8Async(void* target, unsigned char value, size_t length, void* stream) {
  return static_cast<Stream*>(stream)->add([=] { memset(target, value, length); });
}

int cuModuleLoadData(void** module, const char* ptx) {
  REQUIRE_CONTEXT();
  return *module = new Module{ptx, {}}, 0;
}

int cuModuleUnload(void* module) { return delete static_cast<Module*>(module), 0; }
int cuFuncLoad(void*) { return 0; }

int cuModuleGetFunction(void** kernel, void* opaque, const char* name) {
  Module& module = *static_cast<Module*>(opaque);
  const std::string parameter = std::string(name) + "_param_0[";
  const size_t at = module.ptx.find(parameter);
  void* entry = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  if (at == std::string::npos || !entry) return kNotFound;
  const size_t bytes = atoi(module.ptx.c_str() + at + parameter.size());
  return *kernel = &module.kernels.emplace_back(Kernel{name, reinterpret_cast<void (*)(Parameters)>(entry), bytes}), 0;
}

int cuLaunchKernel(void* opaque, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned,
                   void* stream, void** arguments, void**) {
  REQUIRE_CONTEXT();
  const Kernel& kernel = *static_cast<Kernel*>(opaque);
  if (current()->primary && kernel.name == "genever_engine")
    std::this_thread::sleep_for(std::chrono::milliseconds(std::stoi(setting("EMULATED_CUDA_STUCK_MS", "0"))));
  Parameters parameters{};
  memcpy(parameters.bytes, arguments[0], kernel.parameter_bytes);
  return static_cast<Stream*>(stream)->add([=, entry = kernel.entry] { run_grid(blocks, threads, [&] { entry(parameters); }); });
}

}  // extern "C"
