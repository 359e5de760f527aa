#include "step.h"

#include <cstring>

namespace connectx {
namespace {

void refuse_if_asked(const Step& step) {
  const auto& rules = settings().refusals;
  static auto& seen = *new std::vector<uint64_t>(rules.size());
  bool sets_up = true;
  for (const char* word : {"destroy", "dereg", "dealloc", "free", "close"}) sets_up &= !strstr(step.function, word);
  if (sets_up) count(kSteps);
  const Rule* due = nullptr;
  for (size_t i = 0; i < rules.size(); i++) {
    const Rule& rule = rules[i];
    const bool named = rule.step == step.function || rule.step == step.command || (rule.step == "any" && sets_up);
    if (named && ++seen[i] >= rule.first && seen[i] <= rule.last) due = &rule;
  }
  if (!due) return;
  count(kRefused);
  throw step.refused ? Refusal{EREMOTEIO, "", uint8_t(due->status), uint32_t(due->syndrome)} : Refusal{ENOMEM};
}

}  // namespace

std::timed_mutex& big_lock() {
  static std::timed_mutex lock;
  return lock;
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

}  // namespace connectx
