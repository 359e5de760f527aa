// Devices, ports and address handles.
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "objects.h"

namespace connectx {
namespace {

constexpr unsigned kGidTable = 8;
ibv_device devices[kPortsPerNode];

void require_port(unsigned port) { REQUIRE(port == 1, EINVAL, "there is no port %u", port); }

int query_port(ibv_context* context, uint8_t port, ibv_port_attr* out, size_t size) {
  return call({"ibv_query_port"}, [&] {
    require_port(port);
    ibv_port_attr whole{IBV_PORT_ACTIVE, IBV_MTU_4096, ibv_mtu(__builtin_ctz(settings().mtu) - 7), kGidTable};
    whole.max_msg_sz = 1u << kLogMaxMessage, whole.pkey_tbl_len = kPkeys;
    whole.lid = settings().roce ? 0 : context_of(context)->port;
    whole.active_width = 2, whole.active_speed = 64, whole.phys_state = 5;  // four HDR lanes, up
    if (link_of(context_of(context)->port) == Link::kDown || settings().down.count(device_of(context_of(context)->port)))
      whole.state = IBV_PORT_DOWN, whole.active_speed = 1, whole.phys_state = 2;  // SDR, polling
    whole.link_layer = settings().roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
    whole.flags = settings().roce ? IBV_QPF_GRH_REQUIRED : 0;
    memcpy(memset(out, 0, size), &whole, std::min(size, sizeof whole));
  });
}

ibv_context* open_device(ibv_device* device) {
  start_nic();
  Context* context = new Context;
  context->port = own_node() * kPortsPerNode + settings().cables[device - devices];
  contexts().insert(context);
  context->verbs.query_port = query_port, context->verbs.sz = sizeof context->verbs;
  ibv_context& visible = context->verbs.context;
  visible.device = device, visible.ops = data_path, visible.cmd_fd = -1, visible.num_comp_vectors = 1;
  visible.async_fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE), visible.abi_compat = __VERBS_ABI_IS_EXTENDED;
  return &visible;
}

}  // namespace

extern "C" {

int ibv_fork_init() { return 0; }

ibv_device** ibv_get_device_list(int* how_many) {
  return make({__func__}, [&] {
    auto** list = new ibv_device*[settings().devices + 1]();
    for (unsigned i = 0; i < settings().devices; i++) {
      ibv_device* device = list[i] = &devices[i];
      device->node_type = IBV_NODE_CA, device->transport_type = IBV_TRANSPORT_IB;
      sprintf(device->name, "mlx5_virtual%u", i), sprintf(device->dev_name, "uverbs_virtual%u", i);
      if (!*device->ibdev_path) strcpy(device->ibdev_path, publish(i, device->name).c_str());
    }
    if (how_many) *how_many = settings().devices;
    return list;
  });
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }
const char* ibv_get_device_name(ibv_device* device) { return device->name; }
bool mlx5dv_is_supported(ibv_device*) { return has("mlx5"); }

ibv_context* ibv_open_device(ibv_device* device) {
  return make({__func__}, [&] { return open_device(device); });
}

ibv_context* mlx5dv_open_device(ibv_device* device, mlx5dv_context_attr* attributes) {
  return make({__func__}, [&] {
    require_capability("mlx5");
    if (attributes && attributes->flags & MLX5DV_CONTEXT_FLAGS_DEVX) require_capability("devx");
    return open_device(device);
  });
}

int ibv_close_device(ibv_context* visible) {
  return call({__func__}, [&] {
    Context* context = context_of(visible);
    report_leaks(context);
    // As the kernel does. An object uses only older ones.
    const auto all = objects();
    for (auto object = all.rbegin(); object != all.rend(); ++object)
      if (object->second->owner == context) delete object->second;
    close(visible->async_fd);
    contexts().erase(context);
    delete context;
  });
}

int ibv_query_device(ibv_context* context, ibv_device_attr* out) {
  return call({__func__}, [&] {
    *out = {"0.0.0-virtual"};
    // A card's functions share the system image GUID. A virtual one has no node GUID until somebody assigns it.
    const uint64_t host = 0x0002c90300000000 + own_node() * kPortsPerNode, device = device_of(context_of(context)->port);
    out->sys_image_guid = htobe64(host + card_of(device) * settings().ports_per_card);
    out->node_guid = settings().virtual_functions ? 0 : htobe64(host + device);
    out->vendor_id = 0x02c9, out->vendor_part_id = 4129;
    out->max_mr_size = ~0ull, out->page_size_cap = ~uint64_t(kPage - 1);
    out->max_qp = out->max_cq = out->max_mr = out->max_pd = out->max_ah = 1 << 17;
    out->max_qp_wr = 1 << kLogMaxQueue, out->max_cqe = (1 << kLogMaxCq) - 1, out->max_sge = out->max_sge_rd = kMaxSpans;
    out->max_qp_rd_atom = out->max_qp_init_rd_atom = 1 << kLogMaxReads;
    out->atomic_cap = has("atomics") && has("host-endian-atomics") ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE;
    out->max_pkeys = kPkeys, out->phys_port_cnt = 1;
  });
}

int mlx5dv_query_device(ibv_context*, mlx5dv_context* out) {
  return call({__func__}, [&] {
    require_capability("mlx5");
    out->version = 0, out->flags = MLX5DV_CONTEXT_FLAGS_CQE_V1;
    out->comp_mask &= settings().lag_ports ? MLX5DV_CONTEXT_MASK_NUM_LAG_PORTS : 0;
    if (out->comp_mask) out->num_lag_ports = settings().lag_ports;
  });
}

int ibv_query_port(ibv_context* context, uint8_t port, _compat_ibv_port_attr* out) {
  return query_port(context, port, reinterpret_cast<ibv_port_attr*>(out), offsetof(ibv_port_attr, port_cap_flags2));
}

int _ibv_query_gid_ex(ibv_context* context, uint32_t port, uint32_t index, ibv_gid_entry* out, uint32_t, size_t) {
  return call({__func__}, [&] {
    require_port(port);
    *out = {{},
            index,
            port,
            uint32_t(!settings().roce    ? IBV_GID_TYPE_IB
                     : is_roce_v2(index) ? IBV_GID_TYPE_ROCE_V2
                                         : IBV_GID_TYPE_ROCE_V1)};
    if (!gid_of(context_of(context)->port, index, &out->gid)) throw Refusal{index < kGidTable ? ENODATA : EINVAL};
  });
}

int ibv_query_gid(ibv_context* context, uint8_t port, int index, ibv_gid* out) {
  return -!!call({__func__}, [&] {
    require_port(port);
    if (!gid_of(context_of(context)->port, index, out) && unsigned(index) >= kGidTable) throw Refusal{EINVAL};
  });
}

int ibv_query_pkey(ibv_context*, uint8_t port, int index, __be16* out) {
  return -!!call({__func__}, [&] {
    require_port(port);
    if (unsigned(index) >= kPkeys) throw Refusal{EINVAL};
    *out = 0xffff;
  });
}

ibv_ah* ibv_create_ah(ibv_pd* domain, ibv_ah_attr* address) {
  return make({__func__}, [&]() -> ibv_ah* {
    Pd* pd = live<Pd>(domain);
    const uint16_t peer = resolve(pd->owner->port, *address);
    Ah* ah = new Ah(pd->owner);
    ah->context = pd->context, ah->pd = ah->use(pd);
    if (settings().roce) mac_of(peer, ah->vector.rmac);
    // On RoCE v2 this field holds the UDP source port.
    ah->vector.rlid = htobe16(settings().roce ? kMinUdpPort | (ah->number & 0x3fff) : address->dlid);
    ah->vector.tclass = address->grh.traffic_class, ah->vector.hop_limit = address->grh.hop_limit;
    memcpy(ah->vector.rgid, &address->grh.dgid, sizeof ah->vector.rgid);
    return ah;
  });
}

int ibv_destroy_ah(ibv_ah* ah) {
  return call({__func__}, [&] { destroy(live<Ah>(ah)); });
}

// DOCA GPUNetIO requires these two to exist.
ibv_srq* ibv_create_srq(ibv_pd*, ibv_srq_init_attr*) { return errno = EOPNOTSUPP, nullptr; }
int ibv_destroy_srq(ibv_srq*) { return EINVAL; }

}  // extern "C"
}  // namespace connectx
