// Firmware commands and set-up calls that must be refused.
#include "support.h"

namespace {

// Firmware's statuses, from the kernel's device.h.
constexpr unsigned kBadParameter = 3, kBadResource = 5, kBadQpState = 0x10, kShortInput = 0x50;

struct BadField {
  const char *command, *field;
  uint64_t value;
  unsigned status;
  const char* variables = "";
};

const BadField kBadFields[] = {
    {"create_cq", "cq_umem_id", 1, kBadResource},
    {"create_cq", "cq_umem_offset", 64, kBadParameter},
    {"create_cq", "cq_context.log_cq_size", 8, kBadParameter},
    {"create_cq", "cq_context.cqe_sz", 1, kBadParameter},
    {"create_cq", "cq_context.dbr_addr", 4, kBadParameter},
    {"create_cq", "cq_context.dbr_addr", 3 * 4096, kBadParameter},
    {"create_cq", "cq_context.uar_page", 0, kBadResource},
    {"create_cq", "cq_context.c_eqn_or_apu_element", 0, kBadParameter},
    {"create_qp", "qpc.pd", 0, kBadResource},
    {"create_qp", "qpc.cqn_snd", 0, kBadResource},
    {"create_qp", "qpc.dbr_umem_id", 0, kBadResource},
    {"create_qp", "qpc.st", 1, kBadParameter},
    {"create_qp", "qpc.rq_type", 0, kBadParameter},
    {"create_qp", "qpc.log_sq_size", 8, kBadParameter},
    {"create_qp", "wq_umem_offset", 1024, kBadParameter},
    {"create_qp", "qpc.send_dbr_mode", 1, kBadParameter, "WITHOUT=no-dbr"},
    {"rst2init_qp", "qpn", 1, 0},
    {"rst2init_qp", "opcode", 0x503, kBadQpState},
    {"rst2init_qp", "opcode", 0x500, 0},
    {"rst2init_qp", "qpc.primary_address_path.vhca_port_num", 0, kBadParameter},
    {"rst2init_qp", "qpc.primary_address_path.pkey_index", 1, kBadParameter},
    {"rst2init_qp", "qpc.pm_state", 0, kBadParameter},
    {"rst2init_qp", "qpc.atomic_mode", 0, kBadParameter},
    {"rst2init_qp", "qpc.rae", 1, kBadParameter, "WITHOUT=atomics"},
    {"rst2init_qp", "qpc.lag_tx_port_affinity", 3, kBadParameter, "LAG_PORTS=2"},
    {"init2rtr_qp", "opcode", 0x504, kBadQpState},
    {"init2rtr_qp", "qpc.mtu", 0, kBadParameter},
    {"init2rtr_qp", "qpc.mtu", 5, kBadParameter, "MTU=1024"},
    {"init2rtr_qp", "qpc.log_msg_max", 31, kBadParameter},
    {"init2rtr_qp", "qpc.log_rra_max", 5, kBadParameter},
    {"init2rtr_qp", "qpc.primary_address_path.src_addr_index", 4, kBadParameter, "LINK=roce"},
    {"init2rtr_qp", "qpc.primary_address_path.udp_sport", 0, kBadParameter, "LINK=roce"},
    {"init2rtr_qp", "qpc.primary_address_path.dscp", 1, kBadParameter, "LINK=roce TRAFFIC_CLASS=104"},
    {"init2rtr_qp", "ece", 1, kBadParameter},
    {"create_qp", "ece", 1, kBadParameter},
    {"rtr2rts_qp", "qpc.log_sra_max", 5, kBadParameter},
};

void short_mailbox() {
  Host host;
  Mailbox in("create_cq_in"), out("create_cq_out");
  in.set("opcode", 0x400);
  CHECK(
      !mlx5dv_devx_obj_create(host.context, in.bytes.data(), in.bytes.size() - 4, out.bytes.data(), out.bytes.size()));
  CHECK(errno == EREMOTEIO && out.get("status") == kShortInput);
}

// A 64th of a page of 2 MiB is 32 KiB, and the completion ring starts at 4 KiB.
void ring_within_a_large_page() {
  Host host;
  constexpr size_t kHuge = 2 << 20;
  mlx5dv_devx_umem_in small{pages(kHuge), kHuge, IBV_ACCESS_LOCAL_WRITE, 4096};
  const auto* any_size = mlx5dv_devx_umem_reg(host.context, small.addr, kHuge, IBV_ACCESS_LOCAL_WRITE);
  CHECK(Queue(host, {{"create_cq", {{"cq_umem_id", any_size->umem_id}}}}).status == kBadParameter);
  const auto* of_small_pages = mlx5dv_devx_umem_reg_ex(host.context, &small);
  CHECK(Queue(host, {{"create_cq", {{"cq_umem_id", of_small_pages->umem_id}}}}).refused.empty());
}

void ends_with_other_ece_options() {
  Pair pair({{"init2rtr_qp", {{"ece", 0x10000001}}}});
  pair.first.transfer(MLX5_OPCODE_RDMA_WRITE, pair.key, 64, 0, 8);
  CHECK(pair.first.finish() == MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR && counted("with_ece") == 1);
}

void an_error_is_announced_only_if_armed() {
  for (const bool armed : {false, true}) {
    Pair pair;
    auto* channel = mlx5dv_devx_create_event_channel(pair.host.context, MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA);
    uint16_t completion = 0;
    CHECK(mlx5dv_devx_subscribe_devx_event(channel, pair.first.cq, sizeof completion, &completion, 7) == 0);
    *reinterpret_cast<uint32_t*>(pair.first.memory + Queue::kRecordAt + 64 + 4) = htobe32(MLX5_CQ_DB_REQ_NOT_SOL);
    auto* doorbell = reinterpret_cast<uint64_t*>(static_cast<char*>(pair.first.uar->base_addr) + MLX5_CQ_DOORBELL);
    if (armed) *doorbell = htobe64(uint64_t(MLX5_CQ_DB_REQ_NOT_SOL) << 32 | pair.first.cqn);
    pair.first.transfer(MLX5_OPCODE_RDMA_WRITE, 1, 64, 0, 8);
    pollfd event{channel->fd, POLLIN};
    CHECK(pair.first.finish() && poll(&event, 1, armed ? 10'000 : 50) == armed);
  }
}

void destroy_order() {
  Host host;
  Queue queue(host);
  CHECK(mlx5dv_devx_obj_destroy(queue.cq) == EBUSY && mlx5dv_devx_umem_dereg(queue.umem) == EBUSY &&
        ibv_dealloc_pd(host.pd) == EBUSY);
  CHECK(mlx5dv_devx_obj_destroy(queue.qp) == 0 && mlx5dv_devx_obj_destroy(queue.qp) == EINVAL &&
        counted("violations") == 4);
  CHECK(mlx5dv_devx_obj_destroy(queue.cq) == 0 && mlx5dv_devx_umem_dereg(queue.umem) == 0 &&
        ibv_dereg_mr(host.mr) == 0);
  CHECK(ibv_dealloc_pd(host.pd) == 0 && ibv_close_device(host.context) == 0 && counted("leaked") == 0 &&
        counted("live") == 0);
}

void leaks() {
  Host host;
  Queue queue(host);
  CHECK(ibv_close_device(host.context) == 0 && counted("leaked") == 5);
}

void bad_registrations() {
  Host host;
  CHECK(!ibv_reg_mr_iova2(host.pd, host.data + 8, 64, 0, kAllAccess) && errno == EINVAL);
  CHECK(!ibv_reg_mr_iova2(host.pd, host.data, 64, 0, IBV_ACCESS_REMOTE_WRITE) && errno == EINVAL);
  CHECK(!ibv_reg_mr_iova2(host.pd, nullptr, 64, 0, kAllAccess) && errno == EFAULT);
  CHECK(!ibv_reg_dmabuf_mr(host.pd, 0, 0, 0, -1, 0) && errno == EBADF);
}

void absent_capabilities() {
  Host host;
  CHECK(!ibv_reg_dmabuf_mr(host.pd, 0, 0, 0, -1, 0) && errno == EOPNOTSUPP);
  CHECK(!mlx5dv_devx_alloc_uar(host.context, MLX5DV_UAR_ALLOC_TYPE_BF) &&
        !mlx5dv_devx_alloc_uar(host.context, 1u << 31));
  CHECK(counted("violations") == 0);
}

void refused_on_request() {
  Host host;
  Queue first(host), second(host), third(host);
  CHECK(first.refused.empty() && third.refused.empty() && second.refused == "create_qp" && second.status == 0xf &&
        second.syndrome == 0x1234);
  CHECK(counted("refused") == 1 && counted("violations") == 0);
}

void any_step_refused() {
  ibv_context* context = ibv_open_device(ibv_get_device_list(nullptr)[0]);
  CHECK(ibv_dealloc_pd(ibv_alloc_pd(context)) == 0 && !ibv_alloc_pd(context) && errno == ENOMEM &&
        ibv_alloc_pd(context) && counted("steps") == 5);
}

}  // namespace

void add_command_tests() {
  for (const BadField& bad : kBadFields)
    tests.push_back({std::string(bad.command) + " with a bad " + bad.field, bad.variables, [bad] {
                       Host host;
                       Queue queue(host, {{bad.command, {{bad.field, bad.value}}}});
                       queue.connect(queue.address());
                       CHECK(queue.refused == bad.command && queue.status == bad.status && counted("violations") == 1);
                     }});
  tests.insert(tests.end(), {{"a short mailbox", "", short_mailbox},
                             {"a ring within a large page", "CONTIGUOUS=2097152", ring_within_a_large_page},
                             {"ends with other ECE options", "ECE=3", ends_with_other_ece_options},
                             {"an error is announced only if armed", "", an_error_is_announced_only_if_armed},
                             {"the order of destruction", "", destroy_order},
                             {"leaks", "", leaks},
                             {"bad registrations", "", bad_registrations},
                             {"absent capabilities", "WITHOUT=dma-buf,blueflame,dedicated-uar", absent_capabilities},
                             {"a command refused on request", "REFUSE=CREATE_QP:2:0xf:0x1234", refused_on_request},
                             {"any step refused on request", "REFUSE=any:4", any_step_refused}});
}
