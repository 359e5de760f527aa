// What a test asks of the virtual ConnectX, and what it is told: settings, refusals, records, counts.
#pragma once

#include <cerrno>
#include <cstdint>
#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace connectx {

// The kernel's names, less their MLX5_.
enum : uint32_t {
#include "kernel_constants.inc"
};

struct Settings {
  bool roce, copies_by_cuda;
  unsigned devices, lag_ports, mtu;
  std::set<std::string> without;
  std::string record;
  uint64_t deaf_queues, deaf_uars, break_at, break_syndrome;
};

const Settings& settings();
inline bool has(const char* capability) { return !settings().without.count(capability); }

// Guards every object. Entry points hold it, and so does the NIC's thread while it works.
std::timed_mutex& big_lock();

std::string text(const char* format, ...) __attribute__((format(printf, 1, 2)));

enum Count {
  kWqes,
  kWqeBytes,
  kRequests,
  kRequestBytes,
  kGpuBytes,
  kAtomics,
  kDoorbells,
  kBlueflames,
  kSteps,
  kRefused,
  kErrors,
  kViolations,
  kLive,
  kLeaked,
  kCounts
};

uint64_t count(Count which, int64_t amount = 1);
void record(const std::string& line);
// Counts an error, a violation or a leak, and says so in the record and on standard error.
void complain(Count which, const std::string& what);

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

inline void require_capability(const char* capability, int error = EOPNOTSUPP) {
  if (!has(capability)) throw Refusal{error};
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
