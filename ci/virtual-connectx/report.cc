#include "report.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdarg>
#include <cstring>

#include "step.h"

namespace connectx {
namespace {

// This process's file in the record folder, or -1 if nothing is recorded.
int open_record(const char* extension) {
  if (settings().record.empty()) return -1;
  mkdir(settings().record.c_str(), 0777);
  const int file = open(text("%s/%d.%s", settings().record.c_str(), getpid(), extension).c_str(),
                        O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (file < 0) bad_setting("RECORD", text("a folder to write in (%m)"));
  return file;
}

constexpr const char* kCountNames[kCounts] = {
    "wqes",         "wqe_bytes",    "requests",     "request_bytes", "gpu_bytes",    "atomics",
    "doorbells",    "blueflames",   "steps",        "refused",       "errors",       "violations",
    "live",         "leaked",       "with_ece",     "queries",       "sent_bytes_0", "sent_bytes_1",
    "sent_bytes_2", "sent_bytes_3", "sent_bytes_4", "sent_bytes_5",  "sent_bytes_6", "sent_bytes_7"};
constexpr size_t kCountLine = 36;
uint64_t counts[kCounts];

// The counts are a mapped text file, so they are current whenever and however the process ends.
char* map_counts() {
  const int file = open_record("counts");
  if (file < 0) return nullptr;
  for (const char* name : kCountNames) dprintf(file, "%-15s%20d\n", name, 0);
  void* lines = mmap(nullptr, kCounts * kCountLine, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (lines == MAP_FAILED) bad_setting("RECORD", text("a folder whose files can be mapped (%m)"));
  close(file);
  return static_cast<char*>(lines);
}

}  // namespace

std::string text(const char* format, ...) {
  char buffer[1024];
  va_list values;
  va_start(values, format);
  vsnprintf(buffer, sizeof buffer, format, values);
  va_end(values);
  return buffer;
}

void count(Count which, int64_t amount) {
  static char* const lines = map_counts();
  counts[which] += amount;
  if (lines) memcpy(lines + which * kCountLine + 15, text("%20lu", counts[which]).data(), 20);
}

void record(const std::string& line) {
  static const int file = open_record("calls");
  if (file >= 0) dprintf(file, "%s\n", line.c_str());
}

void complain(Count which, const std::string& what) {
  const char* kind = which == kErrors ? "error" : which == kLeaked ? "leaked" : "violation";
  count(which);
  record(text("# %s: ", kind) + what);
  fprintf(stderr, "virtual ConnectX (process %d): %s: %s\n", getpid(), kind, what.c_str());
}

extern "C" int64_t virtual_connectx_count(const char* name) {
  std::lock_guard guard(big_lock());
  for (int which = 0; which < kCounts; which++)
    if (!strcmp(name, kCountNames[which])) return counts[which];
  return -1;
}

}  // namespace connectx
