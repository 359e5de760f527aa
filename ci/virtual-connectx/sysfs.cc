// A sysfs of the devices' own. Each card is in a root port of PCI domain 00fe, and has a function for each device.
// Several processes may write the same tree at once.
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "objects.h"

namespace connectx {
namespace {

void require_written(bool done, const std::string& path) {
  if (!done) bad_setting("SYSFS", text("a folder to write in (%s: %m)", path.c_str()));
}

// Returns the whole path of a file of the tree, after making the folders above it.
std::string prepare(const std::string& name) {
  const std::string path = settings().sysfs + "/" + name;
  for (size_t end = 0; (end = path.find('/', end + 1)) != std::string::npos;) mkdir(path.substr(0, end).c_str(), 0777);
  return path;
}

void put_file(const std::string& name, const std::string& line) {
  const std::string path = prepare(name), draft = text("%s.%d", path.c_str(), getpid());
  FILE* file = fopen(draft.c_str(), "we");
  require_written(file && fprintf(file, "%s\n", line.c_str()) > 0 && !fclose(file), path);
  require_written(!rename(draft.c_str(), path.c_str()), path);
}

void put_link(const std::string& name, const std::string& target) {
  const std::string path = prepare(name);
  prepare(target + "/");
  require_written(!symlink((settings().sysfs + "/" + target).c_str(), path.c_str()) || errno == EEXIST, path);
}

void put_pci_device(const std::string& folder, const char* pci_class, const char* vendor, const char* device) {
  put_link(folder + "/subsystem", "bus/pci");
  put_file(folder + "/class", pci_class);
  for (const std::string prefix : {"/", "/subsystem_"})
    put_file(folder + prefix + "vendor", vendor), put_file(folder + prefix + "device", device);
  put_file(folder + "/max_link_speed", "32.0 GT/s PCIe");
  put_file(folder + "/max_link_width", std::to_string(settings().lanes));
  put_file(folder + "/numa_node", std::to_string(settings().numa_node));
}

}  // namespace

std::string publish(unsigned device, const char* name) {
  const std::string folder = text("class/infiniband/%s", name);
  if (settings().sysfs.empty()) return "/sys/" + folder;
  const unsigned card = card_of(device);
  const std::string bus = text("00fe:%02x", card + 1), root_port = text("devices/pci00fe:00/00fe:00:%02x.0", card);
  const std::string function = text("%s/%s:00.%u", root_port.c_str(), bus.c_str(), device % settings().ports_per_card);
  put_pci_device(root_port, "0x060400", "0x8086", "0x352a");
  put_pci_device(function, settings().roce ? "0x020000" : "0x020700", "0x15b3", "0x1021");
  put_link("class/pci_bus/" + bus, root_port + "/pci_bus/" + bus);
  put_link(folder + "/device", function);
  for (unsigned index = 0; index < (settings().roce ? kRoceGids : 1); index++)
    put_file(folder + text("/ports/1/gid_attrs/types/%u", index), is_roce_v2(index) ? "RoCE v2" : "IB/RoCE v1");
  if (settings().traffic_class >= 0)
    put_file(folder + "/tc/1/traffic_class", text("Global tclass=%d", settings().traffic_class));
  return settings().sysfs + "/" + folder;
}

}  // namespace connectx
