// Green contexts of the stand-in driver. They count SMs, and confine nothing.
#include "driver.h"

using namespace emulated;

namespace {

constexpr int kSms = 1, kWorkQueues = 1000;

// `CUdevResource`.
struct Resource {
  int type;
  char internal[92];
  unsigned count, rest[11];
};

}  // namespace

extern "C" {

int cuStreamCreateWithPriority(void**, unsigned, int);

int cuDeviceGetDevResource(int, Resource* resource, int type) {
  const std::string offered = setting("EMULATED_CUDA_GREEN", "queues");
  if (type == kSms ? offered == "none" : type != kWorkQueues || offered != "queues") return kInvalidValue;
  return *resource = {type, {}, type == kSms ? unsigned(kMultiprocessors) : 0, {}}, 0;
}

int cuDevSmResourceSplitByCount(Resource* group, unsigned* groups, const Resource* all, Resource* rest, unsigned, unsigned least) {
  if (*groups != 1 || least > all->count) return kInvalidValue;
  return *group = {kSms, {}, least, {}}, *rest = {kSms, {}, all->count - least, {}}, 0;
}

int cuDevResourceGenerateDesc(void** description, Resource* resources, unsigned) {
  return *description = resources, resources->type == kSms && resources->count > 0 ? 0 : kInvalidValue;
}

int cuGreenCtxCreate(void** green, void*, int, unsigned) { return *green = new char, 0; }
int cuGreenCtxStreamCreate(void** stream, void*, unsigned flags, int priority) { return cuStreamCreateWithPriority(stream, flags, priority); }

}  // extern "C"
