// Entry points: their lock, and how they fail.
#pragma once

#include <cerrno>
#include <functional>
#include <mutex>

#include "report.h"
#include "settings.h"

namespace connectx {

// The kernel's names, less their MLX5_.
enum : uint32_t {
#include "kernel_constants.inc"
};

// Guards every object. Entry points hold it, and so does the NIC's thread while it works.
std::timed_mutex& big_lock();

// Thrown to fail an entry point.
struct Refusal {
  int error;
  std::string violation;  // empty if the caller did nothing wrong
  uint8_t status = 0;     // of a firmware command
  uint32_t syndrome = 0;
};

#define REQUIRE(condition, error, ...)        \
  if (!(condition)) throw connectx::Refusal { \
      error, connectx::text(__VA_ARGS__)      \
    }

inline void require_capability(const char* capability) {
  if (!has(capability)) throw Refusal{EOPNOTSUPP};
}

// One call of an entry point.
struct Step {
  const char* function;
  std::string details = "";
  std::string command = "";                               // the firmware command that it carries
  std::function<void(const Refusal&)> refused = nullptr;  // writes that command's status
};

// Runs `body` under the lock unless the step is to be refused, and records it. Returns and sets errno.
int call(const Step& step, const std::function<void()>& body);

// The same for an entry point that returns a new object, or null.
template <typename Body>
auto make(const Step& step, Body body) {
  decltype(body()) made = nullptr;
  call(step, [&] { made = body(); });
  return made;
}

}  // namespace connectx
