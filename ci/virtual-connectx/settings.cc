#include "settings.h"

#include <unistd.h>

#include <algorithm>

#include "report.h"

namespace connectx {
namespace {

using Words = std::vector<std::string>;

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
                     number("REFUSE", words[3])});
  }
  return rules;
}

int number_or_none(const char* name, uint64_t most) {
  return variable(name, "-1") == "-1" ? -1 : number(name, variable(name), 0, most);
}

// The devices that the list leaves out take the rails that are left, in order.
std::vector<unsigned> read_cables() {
  std::vector<unsigned> rails;
  const auto add = [&](unsigned rail) {
    return !std::count(rails.begin(), rails.end(), rail) && (rails.push_back(rail), true);
  };
  for (const auto& word : split(variable("CABLES"), ','))
    if (!add(number("CABLES", word, 0, kPortsPerNode - 1))) bad_setting("CABLES", "each rail at most once");
  for (unsigned rail = 0; rail < kPortsPerNode; rail++) add(rail);
  return rails;
}

Settings read_settings() {
  Settings read{};
  read.roce = choice("LINK", variable("LINK", "infiniband"), "infiniband|roce") == "roce";
  read.devices = number("DEVICES", variable("DEVICES", "1"), 0, 8);
  const std::string rails = choice("RAILS", variable("RAILS", "meet"), "meet|apart|subnets");
  read.rails_meet = rails == "meet", read.subnet_for_each_rail = rails == "subnets";
  for (const auto& word : split(variable("DOWN"), ',')) read.down.insert(number("DOWN", word, 0, 7));
  read.cables = read_cables();
  read.sysfs = variable("SYSFS");
  if (!read.sysfs.empty() && (read.sysfs[0] != '/' || read.sysfs.size() > 160))
    bad_setting("SYSFS", "an absolute path of at most 160 bytes");
  read.ports_per_card = number("PORTS_PER_CARD", variable("PORTS_PER_CARD", "1"), 1, 8);
  read.virtual_functions = choice("FUNCTIONS", variable("FUNCTIONS", "physical"), "physical|virtual") == "virtual";
  read.lanes = number("LANES", variable("LANES", "16"), 1, 16);
  read.numa_node = number_or_none("NUMA_NODE", 1023);
  read.traffic_class = number_or_none("TRAFFIC_CLASS", 255);
  read.ece = number("ECE", variable("ECE", "0"), 0, 0xfffffff);
  read.slow_arps = number("SLOW_ARPS", variable("SLOW_ARPS", "0"));
  read.contiguous = number("CONTIGUOUS", variable("CONTIGUOUS", "65536"), 4096);
  read.host_page = std::stoi(choice("HOST_PAGE", variable("HOST_PAGE", "4096"), "4096|65536"));
  read.lag_ports = number("LAG_PORTS", variable("LAG_PORTS", "0"), 0, 4);
  read.mtu = std::stoi(choice("MTU", variable("MTU", "4096"), "256|512|1024|2048|4096"));
  for (const auto& word : split(variable("WITHOUT"), ','))
    read.without.insert(choice("WITHOUT", word,
                               "mlx5|devx|blueflame|dedicated-uar|no-dbr|dma-buf|peermem|atomics|host-endian-atomics|"
                               "gpu-atomics|wait|page-sizes|events|live-psn"));
  read.record = variable("RECORD");
  read.copies_by_cuda = choice("COPIES", variable("COPIES", "auto"), "auto|cuda") == "cuda";
  read.deaf_queues = number("DEAF", variable("DEAF", "0"));
  read.unplug_at = number("UNPLUG", variable("UNPLUG", "0"));
  const Words broken = split(variable("BREAK", "0"), ':');
  read.break_at = number("BREAK", broken[0]);
  read.break_syndrome = number("BREAK", broken.size() > 1 ? broken[1] : "0x15", 1, 255);
  read.refusals = read_rules();
  return read;
}

}  // namespace

const Settings& settings() {
  static const Settings& read = *new Settings(read_settings());
  return read;
}

void bad_setting(const char* name, const std::string& expected) {
  fprintf(stderr, "virtual ConnectX: VIRTUAL_CONNECTX_%s: expected %s\n", name, expected.c_str());
  _exit(2);
}

}  // namespace connectx
