// What a test is told: counts, records and complaints.
#pragma once

#include <cstdint>
#include <string>

#include "wire.h"

namespace connectx {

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
  kEceQueuePairs,
  kQueries,
  kSentBytes,  // the first of one count for each port
  kCounts = kSentBytes + kPortsPerNode
};

void count(Count which, int64_t amount = 1);
void record(const std::string& line);
// Counts an error, a violation or a leak, and says so in the record and on standard error.
void complain(Count which, const std::string& what);

}  // namespace connectx
