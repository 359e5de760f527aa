// Kernels of the stand-in driver. PTX serves only to find a kernel's parameter size; its
// code is the same source, compiled into this library.
#include <dlfcn.h>

#include <cstring>
#include <deque>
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

thread_local unsigned long long collective_launches;

}  // namespace

extern "C" {

// For tests: returns how often the calling thread has launched a kernel of the collectives.
unsigned long long emulated_cuda_collective_launches() { return collective_launches; }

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
  if (kernel.name.rfind("genever_collective", 0) == 0) collective_launches++;
  Parameters parameters{};
  memcpy(parameters.bytes, arguments[0], kernel.parameter_bytes);
  return enqueue(stream, [=, entry = kernel.entry] {
    hold("kernels");
    run_grid(blocks, threads, [&] { entry(parameters); });
  });
}

}  // extern "C"
