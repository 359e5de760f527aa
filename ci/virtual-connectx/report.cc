#include "report.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstring>

namespace connectx {
namespace {

using Words = std::vector<std::string>;

[[noreturn]] void bad_setting(const char* name, const std::string& expected) {
  fprintf(stderr, "virtual ConnectX: VIRTUAL_CONNECTX_%s: expected %s\n", name, expected.c_str());
  _exit(2);
}

Words split(const std::string& list, char separator) {
  Words words;
  for (size_t start = 0, end; start < list.size(); start = end + 1) {
    end = std::min(list.find(separator, start), list.size());
    words.push_back(list.substr(start, end - start));
  }
  return words;
}

std::string variable(const char* name, const char* otherwise = "") {
  const char* value = getenv(text("VIRTUAL_CONNECTX_%s", name).c_str());
  return value && *value ? value : otherwise;
}

uint64_t number(const char* name, const std::string& word, uint64_t least = 0, uint64_t most = UINT32_MAX) {
  char* end;
  const uint64_t value = strtoull(word.c_str(), &end, 0);
  if (word.empty() || *end || value < least || value > most)
    bad_setting(name, text("%lu to %lu, not '%s'", least, most, word.c_str()));
  return value;
}

std::string choice(const char* name, const std::string& word, const char* choices) {
  const Words words = split(choices, '|');
  if (!std::count(words.begin(), words.end(), word)) bad_setting(name, text("%s, not '%s'", choices, word.c_str()));
  return word;
}

Settings read_settings() {
  Settings read{};
  read.roce = choice("LINK", variable("LINK", "infiniband"), "infiniband|roce") == "roce";
  read.devices = number("DEVICES", variable("DEVICES", "1"), 0, 8);
  read.lag_ports = number("LAG_PORTS", variable("LAG_PORTS", "0"), 0, 4);
  read.mtu = std::stoi(choice("MTU", variable("MTU", "4096"), "256|512|1024|2048|4096"));
  for (const auto& word : split(variable("WITHOUT"), ','))
    read.without.insert(choice("WITHOUT", word,
                               "mlx5|devx|blueflame|dedicated-uar|no-dbr|dma-buf|peermem|atomics|host-endian-atomics"));
  read.record = variable("RECORD");
  read.copies_by_cuda = choice("COPIES", variable("COPIES", "auto"), "auto|cuda") == "cuda";
  const std::string deaf = variable("DEAF", "0");
  if (deaf.rfind("uars:", 0) == 0)
    read.deaf_uars = number("DEAF", deaf.substr(5));
  else
    read.deaf_queues = deaf == "all" ? UINT64_MAX : number("DEAF", deaf);
  const Words broken = split(variable("BREAK", "0"), ':');
  read.break_at = number("BREAK", broken[0]);
  read.break_syndrome = number("BREAK", broken.size() > 1 ? broken[1] : "0x15", 1, 255);
  return read;
}

// STEP[:N[+][:STATUS[:SYNDROME]]]
struct Rule {
  std::string step;
  uint64_t first, last, status, syndrome, seen;
};

std::vector<Rule> read_rules() {
  std::vector<Rule> rules;
  for (const auto& rule : split(variable("REFUSE"), ',')) {
    Words words = split(rule, ':');
    if (words.empty() || words.size() > 4) bad_setting("REFUSE", "STEP[:N[+][:STATUS[:SYNDROME]]]");
    const Words defaults = {"", "1+", "3", "0x5eed"};
    words.insert(words.end(), defaults.begin() + words.size(), defaults.end());
    const bool onwards = !words[1].empty() && words[1].back() == '+';
    const uint64_t first = number("REFUSE", words[1].substr(0, words[1].size() - onwards), 1);
    rules.push_back({words[0], first, onwards ? UINT64_MAX : first, number("REFUSE", words[2], 1, 255),
                     number("REFUSE", words[3]), 0});
  }
  return rules;
}

void refuse_if_asked(const Step& step) {
  static auto& rules = *new std::vector<Rule>(read_rules());
  bool sets_up = true;
  for (const char* word : {"destroy", "dereg", "dealloc", "free", "close"}) sets_up &= !strstr(step.function, word);
  if (sets_up) count(kSteps);
  const Rule* due = nullptr;
  for (Rule& rule : rules) {
    const bool named = rule.step == step.function || rule.step == step.command || (rule.step == "any" && sets_up);
    if (named && ++rule.seen >= rule.first && rule.seen <= rule.last) due = &rule;
  }
  if (!due) return;
  count(kRefused);
  throw step.refused ? Refusal{EREMOTEIO, "", uint8_t(due->status), uint32_t(due->syndrome)} : Refusal{ENOMEM};
}

// This process's file in the record folder, or -1 if nothing is recorded.
int open_record(const char* extension) {
  if (settings().record.empty()) return -1;
  mkdir(settings().record.c_str(), 0777);
  const int file = open(text("%s/%d.%s", settings().record.c_str(), getpid(), extension).c_str(),
                        O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (file < 0) bad_setting("RECORD", text("a folder to write in (%m)"));
  return file;
}

constexpr const char* kCountNames[kCounts] = {"wqes",    "wqe_bytes",  "requests",   "request_bytes", "gpu_bytes",
                                              "atomics", "doorbells",  "blueflames", "steps",         "refused",
                                              "errors",  "violations", "live",       "leaked"};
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

const Settings& settings() {
  static const Settings& read = *new Settings(read_settings());
  return read;
}

std::timed_mutex& big_lock() {
  static std::timed_mutex lock;
  return lock;
}

std::string text(const char* format, ...) {
  char buffer[1024];
  va_list values;
  va_start(values, format);
  vsnprintf(buffer, sizeof buffer, format, values);
  va_end(values);
  return buffer;
}

uint64_t count(Count which, int64_t amount) {
  static char* const lines = map_counts();
  counts[which] += amount;
  if (lines) memcpy(lines + which * kCountLine + 15, text("%20lu", counts[which]).data(), 20);
  return counts[which];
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

int call(const Step& step, const std::function<void()>& body) {
  std::lock_guard guard(big_lock());
  const std::string name = step.command.empty() ? step.function : step.command;
  const std::string line = step.details.empty() ? name : name + " " + step.details;
  try {
    refuse_if_asked(step);
    body();
    record(line);
    return 0;
  } catch (const Refusal& refusal) {
    if (step.refused) step.refused(refusal);
    record(line + text(" -> errno %d", refusal.error) + (refusal.status ? text(" status %#x", refusal.status) : ""));
    if (!refusal.violation.empty()) complain(kViolations, name + ": " + refusal.violation);
    return errno = refusal.error;
  }
}

extern "C" int64_t virtual_connectx_count(const char* name) {
  std::lock_guard guard(big_lock());
  for (int which = 0; which < kCounts; which++)
    if (!strcmp(name, kCountNames[which])) return counts[which];
  return -1;
}

}  // namespace connectx
