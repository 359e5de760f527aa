// The sending half of a reliable connection: work is issued and completed in order.
#include <algorithm>
#include <cstring>

#include "objects.h"

namespace connectx {
namespace {

constexpr uint64_t kWindow = 8 * kMaxPacket;

bool stays_local(uint8_t opcode) { return opcode == MLX5_OPCODE_NOP || opcode == kOpcodeWait || opcode == kOpcodeDump; }

void check(const Qp& qp, Work& work) {
  if (work.length > 1ull << qp.path.log_max_message)
    return work.fails(MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR,
                      text("%lu bytes exceed the largest message, 2^%u", work.length, qp.path.log_max_message));
  if (is_atomic(work.opcode) && !has("atomics"))
    return work.fails(MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, "this NIC has no atomics");
  if (is_atomic(work.opcode) && work.length != 8)
    return work.fails(MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, "an atomic's result needs 8 bytes");
  if (auto wrong = check_spans(qp, work, brings_data(work.opcode) ? IBV_ACCESS_LOCAL_WRITE : 0); !wrong.empty())
    return work.fails(MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, wrong);
  if (work.opcode == kOpcodeWait && !has("wait"))
    return work.fails(MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, "this NIC cannot WAIT");
  const Cq* awaited = find<Cq>(work.wait_cq, qp.owner);
  if (work.opcode == kOpcodeWait && !awaited)
    work.fails(MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, text("WAIT names no completion queue: %#x", work.wait_cq));
}

// A completion queue counts in 24 bits.
bool must_wait(const Qp& qp, const Work& work) {
  if (work.fenced && work.sent == 0 && qp.in_flight) return true;
  return work.opcode == kOpcodeWait && int32_t((find<Cq>(work.wait_cq)->produced - work.wait_index) << 8) <= 0;
}

// How long a request is sent again before its retries have run out.
uint64_t patience_ns(const Path& path) { return path.timeout ? (4096ull << path.timeout) * (path.retries + 1) : INT64_MAX; }

// Fails a request that its port holds up when its retries would have run out.
void hold(const Qp& qp, Work& work) {
  if (!work.held_since) work.held_since = Clock::now();
  if (!work.syndrome && Clock::now() - *work.held_since >= std::chrono::nanoseconds(patience_ns(qp.path)))
    work.fails(MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, "its port is down");
}

bool is_held(const Qp& qp, Work& work) {
  if (passes_requests(qp.owner->port) || stays_local(work.opcode)) return false;
  return hold(qp, work), true;
}

// Responses that come while the port takes none wait, where a real requester would ask again.
void take_waiting_responses(Qp& qp) {
  if (link_of(qp.owner->port) == Link::kUp)
    for (const Packet& response : std::exchange(qp.responses, {})) take_response(response);
  else if (!qp.responses.empty() && !qp.sends.empty())
    hold(qp, qp.sends.front());
}

void send_packet(Qp& qp, Work& work) {
  const Path& path = qp.path;
  Header header{};
  header.size = std::min<uint64_t>(work.length - work.sent, kMaxPacket);
  header.payload = brings_data(work.opcode) ? 0 : header.size;
  header.roce = settings().roce, header.opcode = work.opcode, header.rnr_retries = path.rnr_retries;
  header.from_port = qp.owner->port, header.to_port = path.peer_port, header.from_qp = qp.number,
  header.to_qp = path.peer_qp;
  header.psn = path.send_psn, header.mtu = path.mtu, header.rkey = work.rkey, header.immediate = work.immediate;
  header.work = qp.retired + qp.issued, header.address = work.remote_address, header.length = work.length,
  header.offset = work.sent;
  header.operand = work.operand, header.compare = work.compare, header.ece = path.ece;
  header.patience_ns = patience_ns(path);

  const uint16_t node = path.peer_port / kPortsPerNode;
  if (node && !has_path(header.from_port, header.to_port))
    return work.fails(MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR,
                      text("no path leads from rail %u to rail %u", rail_of(header.from_port), rail_of(header.to_port)));
  char* payload = node ? send_to(node, header) : nullptr;
  if (!payload)
    return work.fails(MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, "nobody has the address that it was connected to");
  if (!work.inlined.empty()) {
    memcpy(payload, work.inlined.data(), header.payload);
  } else if (auto wrong = copy_spans(qp, work, work.sent, payload, header.payload, false); !wrong.empty()) {
    unsend(node, header);
    return work.fails(MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, wrong);
  }
  count_sent(header.from_port, header.payload);
  qp.path.send_psn = psn_after(header);
  qp.in_flight += sizeof header + header.size;
  work.sent += header.size, work.unanswered++;
}

bool issue(Qp& qp) {
  bool busy = false;
  while (qp.issued < qp.sends.size() && qp.in_flight < kWindow) {
    Work& work = qp.sends[qp.issued];
    if (!work.syndrome && work.sent == 0) check(qp, work);
    if (work.syndrome || must_wait(qp, work) || is_held(qp, work)) break;
    if (!stays_local(work.opcode)) send_packet(qp, work);
    if (!work.syndrome && (stays_local(work.opcode) || work.sent == work.length)) qp.issued++;
    busy = true;
  }
  return busy;
}

void account(const Qp& qp, const Work& work) {
  count(qp.uar ? kWqes : kRequests);
  if (is_atomic(work.opcode))
    count(kAtomics);
  else if (!stays_local(work.opcode))
    count(qp.uar ? kWqeBytes : kRequestBytes, work.length);
}

bool retire(Qp& qp) {
  const uint64_t before = qp.retired;
  while (!qp.sends.empty()) {
    Work& work = qp.sends.front();
    if (qp.state == IBV_QPS_ERR)
      work.syndrome = MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
    else if (work.syndrome)
      fail(qp, text("request %lu (opcode %#x) has syndrome %#x: ", work.id, work.opcode, work.syndrome) + work.cause);
    else if (qp.issued == 0 || work.unanswered)
      break;
    else
      account(qp, work);
    qp.completed += work.slots;
    if (work.signalled || work.syndrome) qp.uar ? write_cqe(qp, work) : complete_send(qp, work);
    qp.sends.pop_front();
    qp.retired++, qp.issued -= qp.issued > 0;
  }
  return qp.retired != before;
}

}  // namespace

bool advance(Qp& qp) {
  take_waiting_responses(qp);
  const bool issued = qp.state == IBV_QPS_RTS && issue(qp);
  return retire(qp) || issued;
}

void take_response(const Packet& response) {
  const Header& header = response.header;
  Qp* qp = find<Qp>(header.from_qp);
  if (!qp || qp->state != IBV_QPS_RTS || header.work - qp->retired >= qp->sends.size()) return;
  if (link_of(qp->owner->port) != Link::kUp || !qp->responses.empty()) return qp->responses.push_back(response);
  Work& work = qp->sends[header.work - qp->retired];
  qp->in_flight -= sizeof header + header.size;
  work.unanswered--;
  if (work.syndrome) return;
  if (header.syndrome) return work.fails(header.syndrome, "the responder says: " + response.payload);
  char* bytes = const_cast<char*>(response.payload.data());
  if (auto wrong = copy_spans(*qp, work, header.offset, bytes, header.payload, true); !wrong.empty())
    work.fails(MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, wrong);
}

void lose_node(uint16_t node) {
  for (Qp* qp : queue_pairs())
    for (Work& work : qp->sends)
      if (qp->path.peer_port / kPortsPerNode == node && work.unanswered && !work.syndrome)
        work.fails(MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, "the peer's process has ended");
}

void fail(Qp& qp, const std::string& cause, std::optional<ibv_event_type> event) {
  if (std::exchange(qp.state, IBV_QPS_ERR) == IBV_QPS_ERR) return;
  if (!cause.empty()) complain(kErrors, text("queue pair %#x: ", qp.number) + cause);
  if (event) raise_event(qp, *event);
  wake_nic();
}

void reset(Qp& qp) {
  qp.state = IBV_QPS_RESET;
  qp.path = {};
  qp.retired += qp.sends.size();
  qp.freed = qp.posted = qp.retired;
  qp.sends.clear(), qp.receives.clear(), qp.responses.clear(), qp.frees.clear();
  qp.issued = qp.in_flight = qp.announced = qp.fetched = qp.completed = qp.gave_up = 0;
}

extern "C" int virtual_connectx_break(uint32_t number) {
  std::lock_guard guard(big_lock());
  int broken = 0;
  for (Qp* qp : queue_pairs())
    if (qp->state == IBV_QPS_RTS && (number == 0 || number == qp->number))
      fail(*qp, "broken on request", IBV_EVENT_QP_FATAL), broken++;
  return broken;
}

}  // namespace connectx
