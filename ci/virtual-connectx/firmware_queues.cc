// The firmware commands for completion queues and queue pairs.
#include <cstring>

#include "command.h"

namespace connectx {
namespace {

template <typename T>
T* named(const Request& request, const Fields& fields, const char* name) {
  T* object = find<T>(fields[name], request.context);
  FIRMWARE(object, BAD_RES, "%s=%#lx names no such object of this context", name, fields[name]);
  return object;
}

uint64_t at_most(const Fields& fields, const char* name, uint64_t most) {
  FIRMWARE(fields[name] <= most, BAD_PARAM, "%s is %lu, and at most %lu", name, fields[name], most);
  return fields[name];
}

void exactly(const Fields& fields, const char* name, uint64_t value) {
  FIRMWARE(fields[name] == value, BAD_PARAM, "%s is %lu, and must be %lu", name, fields[name], value);
}

Place place(const Umem* umem, const Fields& fields, const char* name, uint64_t size, unsigned alignment) {
  const uint64_t offset = fields[name];
  FIRMWARE(umem->memory.holds(offset, size), BAD_PARAM, "%lu bytes at %s=%#lx pass the end of a umem of %zu", size,
           name, offset, umem->memory.length);
  FIRMWARE((uintptr_t(umem->memory.start) + offset) % alignment == 0, BAD_PARAM, "%s=%#lx is not aligned to %u bytes",
           name, offset, alignment);
  return {umem, offset};
}

// Firmware holds a ring's offset in 64ths of the umem's page.
Place ring_in(const Umem* umem, const Fields& fields, const char* name, uint64_t size) {
  const Place ring = place(umem, fields, name, size, kPage);
  FIRMWARE(ring.offset % (umem->page_size / 64) == 0, BAD_PARAM, "%s=%#lx is no multiple of a 64th of a page of %lu",
           name, ring.offset, umem->page_size);
  return ring;
}

// The kernel compares the command's number with the object's.
template <typename T>
T& subject(const Request& request, const char* name) {
  T* object = dynamic_cast<T*>(request.object);
  REQUIRE(object && object->number == request.in[name], EINVAL, "%s=%#lx is not this object", name, request.in[name]);
  return *object;
}

void take_access(Path& path, const Fields& qpc, uint32_t mask) {
  const auto take = [&](uint32_t option, const char* name, unsigned right) {
    if (mask & option) path.access = qpc[name] ? path.access | right : path.access & ~right;
  };
  take(QP_OPTPAR_RRE, "rre", IBV_ACCESS_REMOTE_READ);
  take(QP_OPTPAR_RWE, "rwe", IBV_ACCESS_REMOTE_WRITE);
  take(QP_OPTPAR_RAE, "rae", IBV_ACCESS_REMOTE_ATOMIC);
  if (!(mask & QP_OPTPAR_RAE) || !qpc["rae"]) return;
  FIRMWARE(has("atomics"), BAD_PARAM, "rae is set, and this NIC has no atomics");
  FIRMWARE(at_most(qpc, "atomic_mode", QPC_ATOMIC_MODE_UP_TO_8B), BAD_PARAM, "rae is set without an atomic_mode");
}

// A wrong address is accepted, as by a card: it shows when nobody answers.
uint16_t peer_port(const Fields& address) {
  ibv_gid gid, source;
  memcpy(&gid, address.bytes("rgid_rip"), sizeof gid);
  const unsigned index = address["src_addr_index"];
  if (!settings().roce && !address["grh"]) return address["rlid"];
  FIRMWARE(gid_of(0, index, &source), BAD_PARAM, "src_addr_index=%u names no GID", index);
  const uint16_t port = port_with(gid, index);
  if (!settings().roce) return port == address["rlid"] ? port : 0;
  FIRMWARE(!is_roce_v2(index) || address["udp_sport"] >= kMinUdpPort, BAD_PARAM,
           "udp_sport is below r_roce_min_src_udp_port");
  // The kernel forces the site's class on verbs, but it does not see into these commands.
  const int forced = settings().traffic_class;
  FIRMWARE(forced < 0 || !is_roce_v2(index) || address["dscp"] == unsigned(forced) >> 2, BAD_PARAM,
           "dscp is %lu, and the site's traffic class is %d", address["dscp"], forced);
  uint8_t mac[6];
  mac_of(port, mac);
  return address["hop_limit"] && !memcmp(mac, address.bytes("rmac_47_32"), sizeof mac) ? port : 0;
}

void to_init(Path&, const Fields& qpc) {
  exactly(qpc, "primary_address_path.vhca_port_num", 1);
  exactly(qpc, "pm_state", QPC_PM_STATE_MIGRATED);
}

void to_rtr(Path& path, const Fields& qpc) {
  FIRMWARE(path.mtu = mtu_bytes(qpc["mtu"]), BAD_PARAM, "the port has no MTU with the code %lu", qpc["mtu"]);
  at_most(qpc, "log_rra_max", kLogMaxReads);
  path.log_max_message = at_most(qpc, "log_msg_max", kLogMaxMessage);
  path.peer_port = peer_port(qpc.inner("primary_address_path"));
  path.peer_qp = qpc["remote_qpn"], path.receive_psn = qpc["next_rcv_psn"], path.rnr_timer = qpc["min_rnr_nak"];
}

void to_rts(Path& path, const Fields& qpc) {
  at_most(qpc, "log_sra_max", kLogMaxReads);
  path.send_psn = qpc["next_send_psn"], path.timeout = qpc["primary_address_path.ack_timeout"];
  path.retries = qpc["retry_count"], path.rnr_retries = qpc["rnr_retry"];
}

struct Transition {
  uint32_t opcode;
  ibv_qp_state from, to;
  void (*apply)(Path&, const Fields&);
};

constexpr Transition kTransitions[] = {
    {CMD_OP_RST2INIT_QP, IBV_QPS_RESET, IBV_QPS_INIT, to_init},
    {CMD_OP_INIT2INIT_QP, IBV_QPS_INIT, IBV_QPS_INIT, nullptr},
    {CMD_OP_INIT2RTR_QP, IBV_QPS_INIT, IBV_QPS_RTR, to_rtr},
    {CMD_OP_RTR2RTS_QP, IBV_QPS_RTR, IBV_QPS_RTS, to_rts},
    {CMD_OP_RTS2RTS_QP, IBV_QPS_RTS, IBV_QPS_RTS, nullptr},
};

}  // namespace

// The kernel sets the umem_valid bits of both commands itself.
void create_cq(Request& request) {
  const Fields &in = request.in, cqc = in.inner("cq_context");
  exactly(cqc, "cqe_sz", 0), exactly(cqc, "cqe_comp_en", 0), exactly(cqc, "page_offset", 0),
      exactly(cqc, "c_eqn_or_apu_element", kEqn);
  const uint32_t size = 1u << at_most(cqc, "log_cq_size", kLogMaxCq);
  Uar* uar = named<Uar>(request, cqc, "uar_page");
  Umem *ring = named<Umem>(request, in, "cq_umem_id"), *record = named<Umem>(request, cqc, "dbr_umem_id");
  FIRMWARE(ring->writable, BAD_PARAM, "the ring's umem lacks local write access");
  const Place ring_place = ring_in(ring, in, "cq_umem_offset", size * kSlot),
              record_place = place(record, cqc, "dbr_addr", 8, 8);

  Cq* cq = new Cq(request.context);
  cq->uar = cq->use(uar), cq->use(ring), cq->use(record);
  cq->size = size, cq->ring = ring_place, cq->doorbell_record = record_place, cq->ignores_overrun = cqc["oi"],
  cq->collapsed = cqc["cc"];
  request.out.set("cqn", cq->number);
  request.object = cq;
}

void query_cq(Request& request) {
  constexpr unsigned kOverflow = 9;
  const Cq& cq = subject<Cq>(request, "cqn");
  const Fields cqc = request.out.inner("cq_context");
  cqc.set("status", cq.overrun ? kOverflow : 0), cqc.set("log_cq_size", __builtin_ctz(cq.size)),
      cqc.set("producer_counter", cq.produced);
}

void create_qp(Request& request) {
  constexpr unsigned kNoReceiveQueue = 3;
  static uint64_t made;
  const Fields &in = request.in, qpc = in.inner("qpc");
  exactly(qpc, "st", QPC_ST_RC), exactly(qpc, "rq_type", kNoReceiveQueue), exactly(qpc, "no_sq", 0);
  exactly(qpc, "wq_signature", 0), exactly(qpc, "page_offset", 0), exactly(qpc, "cs_req", 0);
  if (!settings().ece) exactly(in, "ece", 0);
  const bool recordless = at_most(qpc, "send_dbr_mode", has("no-dbr"));
  const uint32_t depth = 1u << at_most(qpc, "log_sq_size", kLogMaxQueue);
  Pd* pd = named<Pd>(request, qpc, "pd");
  Cq* cq = named<Cq>(request, qpc, "cqn_snd");
  if (qpc["cqn_rcv"]) named<Cq>(request, qpc, "cqn_rcv");
  Uar* uar = named<Uar>(request, qpc, "uar_page");
  Umem *ring = named<Umem>(request, in, "wq_umem_id"), *record = named<Umem>(request, qpc, "dbr_umem_id");
  const Place ring_place = ring_in(ring, in, "wq_umem_offset", depth * kSlot),
              record_place = place(record, qpc, "dbr_addr", 8, 4);

  Qp* qp = new Qp(request.context);
  qp->pd = qp->use(pd), qp->sends_to = qp->use(cq), qp->uar = qp->use(uar), qp->use(ring), qp->use(record);
  qp->depth = depth, qp->ring = ring_place, qp->doorbell_record = record_place, qp->recordless = recordless;
  qp->deaf = made++ < settings().deaf_queues;
  qp->firmware_context.assign(qpc.bytes(), qpc.bytes() + qpc.size());
  uar->queues.push_back(qp);
  request.out.set("qpn", qp->number), request.out.set("ece", in["ece"] ? offered_ece() : 0);
  request.object = qp;
  wake_nic();
}

void change_qp(Request& request) {
  Qp& qp = subject<Qp>(request, "qpn");
  const uint32_t opcode = request.in["opcode"];
  if (opcode == CMD_OP_2ERR_QP) return fail(qp, "");
  if (opcode == CMD_OP_2RST_QP) return reset(qp);
  const Transition* transition = kTransitions;
  while (transition->opcode != opcode) transition++;
  FIRMWARE(qp.state == transition->from, BAD_QP_STATE, "the queue pair is in state %d", qp.state);
  const Fields qpc = request.in.inner("qpc");
  at_most(qpc, "primary_address_path.pkey_index", kPkeys - 1);
  at_most(qpc, "lag_tx_port_affinity", settings().lag_ports);
  // The first change sets every right, and later ones only those that their mask names.
  Path path = qp.path;
  take_access(path, qpc, opcode == CMD_OP_RST2INIT_QP ? ~0u : request.in["opt_param_mask"]);
  if (transition->apply) transition->apply(path, qpc);
  if (opcode == CMD_OP_INIT2RTR_QP) {
    if (!settings().ece) exactly(request.in, "ece", 0);
    request.out.set("ece", path.ece = take_ece(request.in["ece"]));
  }
  qp.path = path, qp.state = transition->to;
}

void query_qp(Request& request) {
  const Qp& qp = subject<Qp>(request, "qpn");
  count(kQueries);
  const Path& path = qp.path;
  const Fields qpc = request.out.inner("qpc");
  memcpy(qpc.bytes(), qp.firmware_context.data(), qpc.size());
  // Firmware numbers these states as verbs does. NCCL needs a valid MTU even in the reset state.
  static_assert(QPC_STATE_RTS == int(IBV_QPS_RTS) && QPC_STATE_ERR == int(IBV_QPS_ERR));
  set_all(qpc, {{"state", qp.state},
                {"mtu", path.mtu ? __builtin_ctz(path.mtu) - 7 : 1},
                {"remote_qpn", path.peer_qp},
                {"next_send_psn", path.send_psn},
                {"next_rcv_psn", path.receive_psn},
                {"log_msg_max", path.log_max_message},
                {"retry_count", path.retries},
                {"rnr_retry", path.rnr_retries},
                {"primary_address_path.ack_timeout", path.timeout},
                {"hw_sq_wqebb_counter", qp.completed},
                {"sw_sq_wqebb_counter", qp.announced}});
}

}  // namespace connectx
