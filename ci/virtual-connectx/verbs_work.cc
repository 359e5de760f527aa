// Posting and polling through verbs.
#include <sched.h>

#include <algorithm>

#include "objects.h"

namespace connectx {
namespace {

struct Operation {
  ibv_wr_opcode request;
  uint8_t opcode;
  ibv_wc_opcode completion;
};

constexpr Operation kOperations[] = {
    {IBV_WR_RDMA_WRITE, MLX5_OPCODE_RDMA_WRITE, IBV_WC_RDMA_WRITE},
    {IBV_WR_RDMA_WRITE_WITH_IMM, MLX5_OPCODE_RDMA_WRITE_IMM, IBV_WC_RDMA_WRITE},
    {IBV_WR_SEND, MLX5_OPCODE_SEND, IBV_WC_SEND},
    {IBV_WR_SEND_WITH_IMM, MLX5_OPCODE_SEND_IMM, IBV_WC_SEND},
    {IBV_WR_RDMA_READ, MLX5_OPCODE_RDMA_READ, IBV_WC_RDMA_READ},
    {IBV_WR_ATOMIC_CMP_AND_SWP, MLX5_OPCODE_ATOMIC_CS, IBV_WC_COMP_SWAP},
    {IBV_WR_ATOMIC_FETCH_AND_ADD, MLX5_OPCODE_ATOMIC_FA, IBV_WC_FETCH_ADD},
};

struct Status {
  uint8_t syndrome;
  ibv_wc_status status;
  const char* name;
};

constexpr Status kStatuses[] = {
    {0, IBV_WC_SUCCESS, "success"},
    {MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, IBV_WC_LOC_LEN_ERR, "local length error"},
    {MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, IBV_WC_LOC_QP_OP_ERR, "local QP operation error"},
    {MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, IBV_WC_LOC_PROT_ERR, "local protection error"},
    {MLX5_CQE_SYNDROME_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR, "Work Request Flushed Error"},
    {MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR, IBV_WC_REM_INV_REQ_ERR, "remote invalid request error"},
    {MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR, "remote access error"},
    {MLX5_CQE_SYNDROME_REMOTE_OP_ERR, IBV_WC_REM_OP_ERR, "remote operation error"},
    {MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, IBV_WC_RETRY_EXC_ERR, "transport retry counter exceeded"},
    {MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR, IBV_WC_RNR_RETRY_EXC_ERR, "RNR retry counter exceeded"},
};

void complete(Qp& qp, Cq& cq, const Work& work, ibv_wc entry) {
  if (cq.entries.size() >= cq.size) overrun(cq);
  if (cq.overrun) return fail(qp, "its completion queue has overrun", IBV_EVENT_QP_FATAL);
  entry.wr_id = work.id, entry.qp_num = qp.number;
  for (const Status& known : kStatuses)
    if (known.syndrome == work.syndrome) entry.status = known.status;
  cq.entries.push_back(entry);
  cq.any = true;
}

Work work_of(uint64_t id, const ibv_sge* spans, int how_many, unsigned most) {
  REQUIRE(unsigned(how_many) <= most, EINVAL, "%d spans, and the queue pair takes %u", how_many, most);
  Work work{id};
  for (const ibv_sge* span = spans; span < spans + how_many; span++)
    if (span->length) work.spans.push_back(*span), work.length += span->length;
  return work;
}

void post_one(Qp& qp, const ibv_send_wr& request) {
  const ibv_qp_cap& cap = qp.created.cap;
  REQUIRE(qp.state >= IBV_QPS_RTS, EINVAL, "queue pair %#x is not ready to send", qp.number);
  REQUIRE(qp.posted - qp.freed < cap.max_send_wr, ENOMEM, "the %u send slots of queue pair %#x are full",
          cap.max_send_wr, qp.number);
  const auto* operation = std::find_if(std::begin(kOperations), std::end(kOperations),
                                       [&](auto& known) { return known.request == request.opcode; });
  REQUIRE(operation != std::end(kOperations), EINVAL, "opcode %d is not modelled", request.opcode);
  Work work = work_of(request.wr_id, request.sg_list, request.num_sge, cap.max_send_sge);
  work.opcode = operation->opcode, work.immediate = request.imm_data;
  work.signalled = qp.created.sq_sig_all || request.send_flags & IBV_SEND_SIGNALED,
  work.fenced = request.send_flags & IBV_SEND_FENCE;
  work.remote_address = request.wr.rdma.remote_addr, work.rkey = request.wr.rdma.rkey;
  if (is_atomic(work.opcode)) {
    const auto& atomic = request.wr.atomic;
    work.rkey = atomic.rkey, work.compare = atomic.compare_add,
    work.operand = work.opcode == MLX5_OPCODE_ATOMIC_FA ? atomic.compare_add : atomic.swap;
  }
  if (request.send_flags & IBV_SEND_INLINE) {
    REQUIRE(!brings_data(work.opcode) && work.length <= cap.max_inline_data, ENOMEM, "these %lu bytes cannot be inline",
            work.length);
    for (const ibv_sge& span : std::exchange(work.spans, {}))
      work.inlined.append(reinterpret_cast<char*>(span.addr), span.length);
  }
  qp.sends.push_back(std::move(work));
  qp.posted++;
}

void post_one(Qp& qp, const ibv_recv_wr& request) {
  const ibv_qp_cap& cap = qp.created.cap;
  REQUIRE(qp.state != IBV_QPS_RESET, EINVAL, "queue pair %#x is in the reset state", qp.number);
  REQUIRE(qp.receives.size() < cap.max_recv_wr, ENOMEM, "the %u receive slots of queue pair %#x are full",
          cap.max_recv_wr, qp.number);
  qp.receives.push_back(work_of(request.wr_id, request.sg_list, request.num_sge, cap.max_recv_sge));
}

template <typename Request>
int post(ibv_qp* qp, Request* request, Request** bad) {
  std::lock_guard guard(big_lock());
  wake_nic();
  try {
    for (; request; request = request->next) post_one(*live<Qp>(qp), *request);
    return 0;
  } catch (const Refusal& refusal) {
    complain(kViolations, "posting: " + refusal.violation);
    return *bad = request, refusal.error;
  }
}

int poll_cq(ibv_cq* handle, int most, ibv_wc* out) {
  Cq& cq = *static_cast<Cq*>(handle);
  // The caller spins, and the NIC's thread needs a core and the lock.
  if (!cq.any) return sched_yield(), 0;
  std::lock_guard guard(big_lock());
  int taken = 0;
  for (; taken < most && !cq.entries.empty(); cq.entries.pop_front()) {
    Qp* qp = find<Qp>(cq.entries.front().qp_num);
    const ibv_wc& entry = out[taken++] = cq.entries.front();
    if (!(entry.opcode & IBV_WC_RECV) && !qp->frees.empty()) qp->freed = qp->frees.front(), qp->frees.pop_front();
  }
  cq.any = !cq.entries.empty();
  return taken;
}

ibv_context_ops make_data_path() {
  ibv_context_ops operations{};
  operations.poll_cq = poll_cq, operations.post_send = post<ibv_send_wr>, operations.post_recv = post<ibv_recv_wr>;
  return operations;
}

}  // namespace

const ibv_context_ops data_path = make_data_path();

void complete_send(Qp& qp, const Work& work) {
  ibv_wc entry{};
  for (const Operation& known : kOperations)
    if (known.opcode == work.opcode) entry.opcode = known.completion;
  entry.byte_len = work.length;
  qp.frees.push_back(qp.retired + 1);
  complete(qp, *qp.sends_to, work, entry);
}

void complete_receive(Qp& qp, const Work& work, const Header* message) {
  ibv_wc entry{};
  entry.opcode = message && message->opcode == MLX5_OPCODE_RDMA_WRITE_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV;
  if (message) entry.byte_len = message->length, entry.src_qp = message->from_qp;
  if (message && message->opcode != MLX5_OPCODE_SEND)
    entry.wc_flags = IBV_WC_WITH_IMM, entry.imm_data = message->immediate;
  complete(qp, *qp.receives_to, work, entry);
}

extern "C" const char* ibv_wc_status_str(ibv_wc_status status) {
  for (const Status& known : kStatuses)
    if (known.status == status) return known.name;
  return "unknown";
}

}  // namespace connectx
