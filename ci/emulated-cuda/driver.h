// What the parts of the stand-in driver share. Functions return `CUresult` values.
#pragma once

#include <cstdlib>
#include <functional>
#include <string>

namespace emulated {

constexpr int kInvalidValue = 1, kOutOfMemory = 2, kInvalidContext = 201, kPeerAccessUnsupported = 217, kNotFound = 500, kNotReady = 600;
constexpr int kAlreadyRegistered = 712, kNotPermitted = 800, kNotSupported = 801;

constexpr int kMultiprocessors = 2;

struct Context {
  int gpu;
  bool primary;
};

// The calling thread's context, or null.
Context* current();

// Queues work on a stream, or adds it to the graph that the stream is capturing.
int enqueue(void* stream, std::function<void()> work);

// Waits while the file with this name exists in EMULATED_CUDA_HOLD.
void hold(const char* what);

inline std::string setting(const char* name, const char* otherwise) {
  const char* value = getenv(name);
  return value ? value : otherwise;
}

// The major number of the GPUs' compute capability.
inline int capability() { return std::stoi(setting("EMULATED_CUDA_CAPABILITY", "8")); }

}  // namespace emulated

#define REQUIRE_CONTEXT() \
  if (!emulated::current()) return emulated::kInvalidContext
