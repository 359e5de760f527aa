// What firmware says about the NIC.
#include <cstring>

#include "command.h"

namespace connectx {

void query_capabilities(Request& request) {
  // The kernel's `enum mlx5_cap_type`. The lowest bit of op_mod chooses between current and greatest.
  enum { kGeneral = 0, kAtomic = 3, kRoce = 4, kGeneral2 = 0x20 };
  const Fields all = request.out.inner("capability");
  const bool roce = settings().roce, bond = settings().lag_ports;
  switch (request.in["op_mod"] >> 1) {
    case kGeneral:
      return set_all(all.inner("cmd_hca_cap"), {{"hca_cap_2", 1},
                                                {"rc", 1},
                                                {"cd", 1},
                                                {"cq_oi", 1},
                                                {"ece_support", settings().ece != 0},
                                                {"cqe_version", 1},
                                                {"atomic", has("atomics")},
                                                {"port_type", roce ? CAP_PORT_TYPE_ETH : CAP_PORT_TYPE_IB},
                                                {"roce", roce},
                                                {"num_ports", 1},
                                                {"log_max_qp", 17},
                                                {"log_max_qp_sz", kLogMaxQueue},
                                                {"log_max_cq", 17},
                                                {"log_max_cq_sz", kLogMaxCq},
                                                {"log_max_msg", kLogMaxMessage},
                                                {"log_max_ra_req_qp", kLogMaxReads},
                                                {"log_max_ra_res_qp", kLogMaxReads},
                                                {"max_wqe_sz_sq", kMaxWqeBytes},
                                                {"max_wqe_sz_rq", kMaxWqeBytes},
                                                {"max_qp_cnt", 255},
                                                {"log_pg_sz", 12},
                                                {"bf", has("blueflame")},
                                                {"log_bf_reg_size", has("blueflame") ? 9 : 0},
                                                {"num_lag_ports", settings().lag_ports},
                                                {"lag_master", bond},
                                                {"lag_tx_port_affinity", bond},
                                                {"init2_lag_tx_port_affinity", bond}});
    case kAtomic:
      // The operations are compare-swap and fetch-add, and the size is 8 bytes.
      if (has("atomics"))
        set_all(all.inner("atomic_caps"), {{"atomic_operations", 3},
                                           {"atomic_size_qp", 1 << 3},
                                           {"atomic_req_8B_endianness_mode", has("host-endian-atomics")},
                                           {"supported_atomic_req_8B_endianness_mode_1", has("host-endian-atomics")}});
      return;
    case kRoce:
      // NCCL asks on InfiniBand too.
      if (roce)
        set_all(all.inner("roce_cap"), {{"sw_r_roce_src_udp_port", 1},
                                        {"l3_type", 3},
                                        {"roce_version", 1 << ROCE_VERSION_1 | 1 << ROCE_VERSION_2},
                                        {"r_roce_dest_udp_port", 4791},
                                        {"r_roce_min_src_udp_port", kMinUdpPort},
                                        {"r_roce_max_src_udp_port", 0xffff},
                                        {"roce_address_table_size", 8}});
      return;
    case kGeneral2: return all.inner("cmd_hca_cap_2").set("send_dbr_mode_no_dbr_ext", has("no-dbr"));
  }
}

void query_roce_address(Request& request) {
  const unsigned index = request.in["roce_address_index"];
  const Fields address = request.out.inner("roce_address");
  ibv_gid gid;
  FIRMWARE(settings().roce && gid_of(request.context->port, index, &gid), BAD_PARAM, "there is no RoCE address %u",
           index);
  memcpy(address.bytes("source_l3_address"), &gid, sizeof gid);
  mac_of(request.context->port, address.bytes("source_mac_47_32"));
  set_all(address,
          {{"roce_version", is_roce_v2(index) ? ROCE_VERSION_2 : ROCE_VERSION_1}, {"roce_l3_type", index < 2}});
}

void query_lag(Request& request) {
  if (settings().lag_ports)
    set_all(request.out.inner("ctx"), {{"lag_state", 1}, {"tx_remap_affinity_1", 1}, {"tx_remap_affinity_2", 2}});
}

// The counters of a set all stay 0.
void allocate_counters(Request& request) {
  request.object = new DevxObject("counter set", request.context);
  request.out.set("counter_set_id", request.object->number % 255 + 1);
}

}  // namespace connectx
