// Completion queues and queue pairs made through verbs.
#include "objects.h"

namespace connectx {
namespace {

// The attributes that a reliable connection's state changes need and allow, as ibv_modify_qp(3) has them.
struct Change {
  ibv_qp_state from, to;
  int required, optional;
};

constexpr int kInitAttributes = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
constexpr int kRtsAttributes = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;
constexpr Change kChanges[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT, kInitAttributes, 0},
    {IBV_QPS_INIT, IBV_QPS_INIT, 0, kInitAttributes},
    {IBV_QPS_INIT, IBV_QPS_RTR,
     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
     IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {IBV_QPS_RTR, IBV_QPS_RTS,
     IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC, kRtsAttributes},
    {IBV_QPS_RTS, IBV_QPS_RTS, 0, kRtsAttributes},
};

void check_change(ibv_qp_state from, ibv_qp_state to, int mask) {
  Change change{from, to, 0, 0};
  bool known = to == IBV_QPS_RESET || to == IBV_QPS_ERR;
  for (const Change& candidate : kChanges)
    if (candidate.from == from && candidate.to == to) change = candidate, known = true;
  REQUIRE(known, EINVAL, "a queue pair cannot go from state %d to %d", from, to);
  REQUIRE(!(change.required & ~mask), EINVAL, "state %d needs the attributes %#x", to, change.required & ~mask);
  const int extra = mask & ~(change.required | change.optional | IBV_QP_STATE);
  REQUIRE(!extra, EINVAL, "state %d does not take the attributes %#x", to, extra);
}

Path changed(Path path, uint16_t port, const ibv_qp_attr& to, int mask) {
  const auto at_most = [&](int attribute, unsigned value, unsigned most, const char* name) {
    REQUIRE(!(mask & attribute) || value <= most, EINVAL, "%s is %u, and at most %u", name, value, most);
    return mask & attribute;
  };
  at_most(IBV_QP_PKEY_INDEX, to.pkey_index, kPkeys - 1, "pkey_index");
  at_most(IBV_QP_MAX_QP_RD_ATOMIC, to.max_rd_atomic, 1 << kLogMaxReads, "max_rd_atomic");
  at_most(IBV_QP_MAX_DEST_RD_ATOMIC, to.max_dest_rd_atomic, 1 << kLogMaxReads, "max_dest_rd_atomic");
  REQUIRE(!(mask & IBV_QP_PORT) || to.port_num == 1, EINVAL, "there is no port %u", to.port_num);
  if (mask & IBV_QP_ACCESS_FLAGS) path.access = to.qp_access_flags;
  if (mask & IBV_QP_AV) path.peer_port = resolve(port, to.ah_attr), path.log_max_message = kLogMaxMessage;
  if (mask & IBV_QP_PATH_MTU) path.mtu = mtu_bytes(to.path_mtu);
  REQUIRE(!(mask & IBV_QP_PATH_MTU) || path.mtu, EINVAL, "the port has no MTU with the code %d", to.path_mtu);
  if (at_most(IBV_QP_DEST_QPN, to.dest_qp_num, 0xffffff, "dest_qp_num")) path.peer_qp = to.dest_qp_num;
  if (mask & IBV_QP_RQ_PSN) path.first_receive_psn = path.receive_psn = to.rq_psn & 0xffffff;
  if (mask & IBV_QP_SQ_PSN) path.send_psn = to.sq_psn & 0xffffff;
  if (at_most(IBV_QP_MIN_RNR_TIMER, to.min_rnr_timer, 31, "min_rnr_timer")) path.rnr_timer = to.min_rnr_timer;
  if (at_most(IBV_QP_TIMEOUT, to.timeout, 31, "timeout")) path.timeout = to.timeout;
  if (at_most(IBV_QP_RETRY_CNT, to.retry_cnt, 7, "retry_cnt")) path.retries = to.retry_cnt;
  if (at_most(IBV_QP_RNR_RETRY, to.rnr_retry, 7, "rnr_retry")) path.rnr_retries = to.rnr_retry;
  return path;
}

}  // namespace

extern "C" {

ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* user_context, ibv_comp_channel* channel, int) {
  return make({__func__, text("entries=%d", entries)}, [&]() -> ibv_cq* {
    REQUIRE(entries > 0 && entries < 1 << kLogMaxCq, EINVAL, "a completion queue cannot have %d entries", entries);
    REQUIRE(!channel, EOPNOTSUPP, "completion channels are not modelled");
    Cq* cq = new Cq(context_of(context));
    cq->context = context, cq->cq_context = user_context, cq->size = cq->cqe = entries;
    return cq;
  });
}

int ibv_destroy_cq(ibv_cq* cq) {
  return call({__func__}, [&] { destroy(live<Cq>(cq)); });
}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* asked) {
  return make({__func__, text("sends=%u receives=%u", asked->cap.max_send_wr, asked->cap.max_recv_wr)},
              [&]() -> ibv_qp* {
                Pd* pd = live<Pd>(domain);
                Cq *sends = live<Cq>(asked->send_cq), *receives = live<Cq>(asked->recv_cq);
                const ibv_qp_cap& cap = asked->cap;
                REQUIRE(asked->qp_type == IBV_QPT_RC && !asked->srq, EOPNOTSUPP,
                        "only reliable connections with their own receive queue are modelled");
                REQUIRE(sends->owner == pd->owner && receives->owner == pd->owner, EINVAL,
                        "a completion queue is of another context");
                // Callers find these limits by trying.
                if (std::max(cap.max_send_wr, cap.max_recv_wr) > 1 << kLogMaxQueue ||
                    std::max(cap.max_send_sge, cap.max_recv_sge) > kMaxSpans || cap.max_inline_data > kMaxWqeBytes - 36)
                  throw Refusal{EINVAL};
                Qp* qp = new Qp(pd->owner);
                qp->context = pd->context, qp->qp_context = asked->qp_context, qp->pd = qp->use(pd),
                qp->qp_type = IBV_QPT_RC, qp->created = *asked;
                qp->send_cq = qp->sends_to = qp->use(sends), qp->recv_cq = qp->receives_to = qp->use(receives);
                return qp;
              });
}

int ibv_modify_qp(ibv_qp* handle, ibv_qp_attr* to, int mask) {
  return call({__func__, text("state=%d mask=%#x", to->qp_state, mask)}, [&] {
    Qp* qp = live<Qp>(handle);
    const ibv_qp_state state = mask & IBV_QP_STATE ? to->qp_state : qp->state;
    check_change(qp->state, state, mask);
    qp->path = changed(qp->path, qp->owner->port, *to, mask);
    if (state == IBV_QPS_RTR) qp->path.ece = take_ece(qp->wanted_ece);
    qp->state = state;
    if (state == IBV_QPS_RESET) reset(*qp);
    wake_nic();
  });
}

int ibv_query_qp(ibv_qp* handle, ibv_qp_attr* out, int, ibv_qp_init_attr* created) {
  return call({__func__}, [&] {
    const Qp* qp = live<Qp>(handle);
    const Path& path = qp->path;
    *created = qp->created;
    *out = {qp->state, qp->state, ibv_mtu(path.mtu ? __builtin_ctz(path.mtu) - 7 : 0)};
    out->rq_psn = has("live-psn") ? path.receive_psn : path.first_receive_psn;
    out->sq_psn = path.send_psn, out->dest_qp_num = path.peer_qp,
    out->qp_access_flags = path.access;
    out->cap = created->cap, out->port_num = 1, out->min_rnr_timer = path.rnr_timer;
    out->timeout = path.timeout, out->retry_cnt = path.retries, out->rnr_retry = path.rnr_retries;
  });
}

int ibv_destroy_qp(ibv_qp* qp) {
  return call({__func__}, [&] { destroy(live<Qp>(qp)); });
}

}  // extern "C"
}  // namespace connectx
