// Devices and contexts of the stand-in driver. Its "GPU memory" is shared host memory.
//
// Settings:
//   EMULATED_CUDA_GPUS=N         how many GPUs there are (1)
//   EMULATED_CUDA_VERSION=N      the CUDA version that the driver reports (12040)
//   EMULATED_CUDA_CAPABILITY=N   the major number of the compute capability (8). Below 6, cuMemCreate fails
//   EMULATED_CUDA_PEERS=KIND     between GPUs: nvlink (the default), pcie (no atomics) or none (no mapping)
//   EMULATED_CUDA_PATH=KIND      the PCIe path between GPUs that NVML reports: PIX (the default), PXB, PHB, NODE or SYS
//   EMULATED_CUDA_NVML=absent    NVML cannot be initialised
//   EMULATED_CUDA_VISIBLE=N      CUDA shows only GPU N, as number 0, as it does with CUDA_VISIBLE_DEVICES=N
//   EMULATED_CUDA_STORES=lost    stores to imported memory never reach its owner
//   EMULATED_CUDA_GREEN=KIND     what green contexts can have: queues (the default; SMs too), sms or none
//   EMULATED_CUDA_STUCK_MS=N     each launch of the engine in a primary context blocks for this long
//   EMULATED_CUDA_HOLD=FOLDER    no kernel starts while FOLDER/kernels exists, and no cuMemcpyDtoHAsync
//                                returns while FOLDER/copies does. With a process id after a dot, the
//                                file holds that process alone
//   EMULATED_CUDA_MEMORY=full    no further context can be created
//   EMULATED_CUDA_WORDS=refused  streams have no memory operations
//   EMULATED_CUDA_REGISTERS=KIND a device's registers are: mapped (the default), refused, or lost (stores go nowhere)
#include "driver.h"

#include <cstdio>
#include <cstring>
#include <vector>

using namespace emulated;

namespace {

constexpr int kMaxGpus = 8;
thread_local std::vector<Context*> stack;

// Returns the only visible GPU, or -1 if all are visible.
int sole_visible() { return std::stoi(setting("EMULATED_CUDA_VISIBLE", "-1")); }

}  // namespace

Context* emulated::current() { return stack.empty() ? nullptr : stack.back(); }

extern "C" {

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return *version = std::stoi(setting("EMULATED_CUDA_VERSION", "12040")), 0; }
int cuDeviceGetCount(int* count) { return *count = sole_visible() >= 0 ? 1 : std::stoi(setting("EMULATED_CUDA_GPUS", "1")), 0; }
int cuDeviceGet(int* gpu, int index) { return *gpu = index, index < kMaxGpus ? 0 : kInvalidValue; }
int cuDeviceGetName(char* name, int length, int) { return snprintf(name, length, "emulated GPU (CPU threads)"), 0; }
int cuDeviceGetUuid_v2(char* uuid, int gpu) { return memset(uuid, (sole_visible() >= 0 ? sole_visible() : gpu) + 1, 16), 0; }
int cuThreadExchangeStreamCaptureMode(int*) { return 0; }

int cuGetErrorName(int error, const char** name) {
  *name = error == kInvalidValue   ? "CUDA_ERROR_INVALID_VALUE"
          : error == kOutOfMemory  ? "CUDA_ERROR_OUT_OF_MEMORY"
          : error == kNotPermitted ? "CUDA_ERROR_NOT_PERMITTED"
                                   : nullptr;
  return *name ? 0 : kInvalidValue;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  constexpr int kMultiprocessorCount = 16, kCapabilityMajor = 75, kVirtualMemory = 102;
  *value = attribute == kMultiprocessorCount ? kMultiprocessors : attribute == kCapabilityMajor ? capability() : attribute == kVirtualMemory;
  return 0;
}

int cuDeviceGetP2PAttribute(int* value, int, int, int) {
  return *value = setting("EMULATED_CUDA_PEERS", "nvlink") == "nvlink", 0;
}

int cuDevicePrimaryCtxRetain(Context** context, int gpu) {
  static Context primaries[kMaxGpus] = {{0, true}, {1, true}, {2, true}, {3, true}, {4, true}, {5, true}, {6, true}, {7, true}};
  return *context = &primaries[gpu], 0;
}

int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxPushCurrent_v2(Context* context) { return stack.push_back(context), 0; }
int cuCtxSetCurrent(Context* context) { return stack.assign(1, context), 0; }
int cuCtxSetLimit(int, size_t) { return 0; }
int cuCtxDestroy_v2(Context* context) { return delete context, 0; }
int cuCtxGetCurrent(Context** context) { return *context = current(), 0; }

int cuCtxCreate_v2(Context** context, unsigned, int gpu) {
  if (setting("EMULATED_CUDA_MEMORY", "free") == "full") return kOutOfMemory;
  return cuCtxPushCurrent_v2(*context = new Context{gpu, false});
}

int cuCtxPopCurrent_v2(Context** context) {
  REQUIRE_CONTEXT();
  if (context) *context = current();
  return stack.pop_back(), 0;
}

int cuCtxGetDevice(int* gpu) {
  REQUIRE_CONTEXT();
  return *gpu = current()->gpu, 0;
}

}  // extern "C"
