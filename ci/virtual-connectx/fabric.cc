// Addresses. A port's number on the fabric is its LID, and the last two bytes of its GIDs and its MAC.
#include <cstring>

#include "objects.h"

namespace connectx {

// RoCE has the usual table: link-local and then IPv4, each as version 1 and version 2.
bool gid_of(uint16_t port, unsigned index, ibv_gid* gid) {
  *gid = {};
  if (index >= (settings().roce ? kRoceGids : 1)) return false;
  if (index < 2)
    memcpy(gid->raw, "\xfe\x80\0\0\0\0\0\0\0\x02\xc9\x03", 12);
  else
    memcpy(gid->raw + 10, "\xff\xff\x0a", 3);
  if (settings().subnet_for_each_rail && !settings().roce) gid->raw[7] = rail_of(port);
  if (settings().subnet_for_each_rail && index >= 2) gid->raw[13] = rail_of(port);
  gid->raw[14] = port >> 8, gid->raw[15] = port;
  return true;
}

void mac_of(uint16_t port, uint8_t mac[6]) {
  memcpy(mac, "\x02\x11\x22\x33", 4);
  mac[4] = port >> 8, mac[5] = port;
}

uint16_t port_with(const ibv_gid& gid, unsigned source_index) {
  const uint16_t port = gid.raw[14] << 8 | gid.raw[15];
  ibv_gid expected;
  return gid_of(port, source_index, &expected) && !memcmp(&gid, &expected, sizeof gid) ? port : 0;
}

bool has_path(uint16_t from, uint16_t to) {
  return !settings().down.count(device_of(from)) && (settings().rails_meet || rail_of(from) == rail_of(to));
}

Link& device_link(unsigned device) {
  static Link links[kPortsPerNode];
  return links[device];
}

uint16_t resolve(uint16_t from, const ibv_ah_attr& address) {
  ibv_gid source;
  REQUIRE(address.port_num == 1, EINVAL, "there is no port %u", address.port_num);
  REQUIRE(address.is_global || !settings().roce, EINVAL, "a RoCE address needs a GID");
  if (!address.is_global) return address.dlid;
  REQUIRE(gid_of(0, address.grh.sgid_index, &source), EINVAL, "there is no GID %u", address.grh.sgid_index);
  const uint16_t port = port_with(address.grh.dgid, address.grh.sgid_index);
  if (settings().roce && link_of(from) == Link::kDown) throw Refusal{ENETUNREACH};
  static unsigned lookups;
  if (settings().roce && lookups++ < settings().slow_arps) throw Refusal{ETIMEDOUT};
  if (settings().roce && !(port && has_path(from, port))) throw Refusal{ETIMEDOUT};
  return settings().roce || port == address.dlid ? port : 0;
}

}  // namespace connectx
