// What a test asks of the virtual ConnectX, through the environment.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace connectx {

// Which calls of a step fail, and how.
struct Rule {
  std::string step;
  uint64_t first, last, status, syndrome;
};

struct Settings {
  bool roce, copies_by_cuda, rails_meet, subnet_for_each_rail, virtual_functions;
  unsigned devices, lag_ports, mtu, ports_per_card, lanes, ece, slow_arps, host_page;
  int numa_node, traffic_class;  // -1 for none
  std::vector<unsigned> cables;  // the rail of each device
  std::set<std::string> without;
  std::set<unsigned> down;
  std::string record, sysfs;
  uint64_t contiguous, deaf_queues, break_at, break_syndrome, unplug_at;
  std::vector<Rule> refusals;
};

const Settings& settings();
inline bool has(const char* capability) { return !settings().without.count(capability); }

// Ends the process.
[[noreturn]] void bad_setting(const char* name, const std::string& expected);

}  // namespace connectx
