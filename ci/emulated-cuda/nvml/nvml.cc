// A stand-in for NVML, which describes the GPUs of the stand-in driver. Like the real library, it also knows
// the GPUs that are hidden from CUDA. driver.cc lists the settings.
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>

#include "../driver.h"

using emulated::setting;

namespace {

// `nvmlReturn_t`, `nvmlGpuP2PCapsIndex_t` and `nvmlGpuP2PStatus_t`.
constexpr int kUninitialized = 1, kInvalidArgument = 2, kNoSuchGpu = 6, kDriverNotLoaded = 9;
constexpr int kRead = 0, kWrite = 1, kAtomics = 3;
constexpr int kOk = 0, kNotSupported = 5;

std::atomic<int> users;

}  // namespace

extern "C" {

int nvmlInit_v2() { return setting("EMULATED_CUDA_NVML", "present") == "absent" ? kDriverNotLoaded : (users++, 0); }
int nvmlShutdown() { return users ? (users--, 0) : kUninitialized; }

const char* nvmlErrorString(int error) {
  return error == kDriverNotLoaded ? "Driver Not Loaded" : error == kNoSuchGpu ? "Not Found" : "Unknown Error";
}

// A handle is its GPU's number plus one, which is also each byte of the UUID.
int nvmlDeviceGetHandleByUUID(const char* uuid, uintptr_t* handle) {
  if (!users) return kUninitialized;
  for (int byte = 1; byte <= std::stoi(setting("EMULATED_CUDA_GPUS", "1")); byte++) {
    std::string its = "GPU";
    char digits[9];
    snprintf(digits, sizeof digits, "%02x", byte);
    for (int bytes : {4, 2, 2, 2, 6})
      for (its += '-'; bytes--;) its += digits;
    if (its == uuid) return *handle = byte, 0;
  }
  return kNoSuchGpu;
}

int nvmlDeviceGetP2PStatus(uintptr_t first, uintptr_t second, int capability, int* status) {
  if (!users) return kUninitialized;
  if (!first || !second || capability < kRead || capability > kAtomics) return kInvalidArgument;
  const std::string peers = setting("EMULATED_CUDA_PEERS", "nvlink");
  return *status = peers == "nvlink" || (peers == "pcie" && capability <= kWrite) ? kOk : kNotSupported, 0;
}

int nvmlDeviceGetTopologyCommonAncestor(uintptr_t first, uintptr_t second, int* level) {
  // `nvmlGpuTopologyLevel_t`, by the names that `nvidia-smi topo -m` prints.
  const std::map<std::string, int> levels = {{"PIX", 10}, {"PXB", 20}, {"PHB", 30}, {"NODE", 40}, {"SYS", 50}};
  if (!users) return kUninitialized;
  const auto found = levels.find(setting("EMULATED_CUDA_PATH", "PIX"));
  return !first || !second || found == levels.end() ? kInvalidArgument : (*level = found->second, 0);
}

}  // extern "C"
