// The receiving half of a reliable connection. Where a real requester would send a packet again,
// the packet waits here for as long as that requester would go on trying.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "objects.h"

namespace connectx {
namespace {

struct Answer {
  uint8_t syndrome = 0;
  std::string payload = "";  // data, or the cause of the syndrome
};

void respond(Header header, const Answer& answer) {
  header.response = true, header.syndrome = answer.syndrome, header.payload = answer.payload.size();
  if (char* payload = send_to(header.from_port / kPortsPerNode, header))
    memcpy(payload, answer.payload.data(), header.payload);
}

// A real NIC drops such a packet, and the requester's retries run out.
Answer dropped(std::string why) { return {MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, std::move(why)}; }

Answer rejected(Qp& qp, uint8_t syndrome, std::string why) {
  fail(qp, "as a responder: " + why,
       syndrome == MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
  return {syndrome, std::move(why)};
}

std::string disagreement(const Qp& qp, const Header& header) {
  if (header.from_port != qp.path.peer_port || header.from_qp != qp.path.peer_qp)
    return text("it is connected to queue pair %#x on port %u, not %#x on %u", qp.path.peer_qp, qp.path.peer_port,
                header.from_qp, header.from_port);
  if (header.ece != qp.path.ece) return text("its ECE options are %#x, not %#x", qp.path.ece, header.ece);
  if (header.psn != qp.path.receive_psn) return text("it expects PSN %#x, not %#x", qp.path.receive_psn, header.psn);
  return "";
}

Answer apply_atomic(const Header& header, const Memory& memory, uint64_t at) {
  const auto ordered = [](uint64_t value) { return has("host-endian-atomics") ? value : htobe64(value); };
  uint64_t stored;
  memory.read(at, &stored, 8);
  const uint64_t old = ordered(stored),
                 changed = ordered(header.opcode == MLX5_OPCODE_ATOMIC_FA ? old + header.operand : header.operand);
  if (header.opcode == MLX5_OPCODE_ATOMIC_FA || old == header.compare) memory.write(at, &changed, 8);
  return {0, std::string(reinterpret_cast<char*>(&stored), 8)};
}

Answer access_memory(Qp& qp, const Packet& packet) {
  const Header& header = packet.header;
  const unsigned right = is_atomic(header.opcode)     ? IBV_ACCESS_REMOTE_ATOMIC
                         : brings_data(header.opcode) ? IBV_ACCESS_REMOTE_READ
                                                      : IBV_ACCESS_REMOTE_WRITE;
  if (!(qp.path.access & right))
    return rejected(qp, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR,
                    text("the queue pair lacks the access right %#x", right));
  if (header.length == 0) return {};
  if (is_atomic(header.opcode) && header.address % 8)
    return rejected(qp, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR, "an atomic's address is not a multiple of 8");
  const Mr* mr;
  if (auto wrong = reach(qp, header.rkey, header.address, header.length, right, &mr); !wrong.empty())
    return rejected(qp, MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR, wrong);
  const uint64_t at = header.address - mr->iova + header.offset;
  if (is_atomic(header.opcode) && mr->memory.on_gpu && !has("gpu-atomics"))
    return rejected(qp, MLX5_CQE_SYNDROME_REMOTE_OP_ERR, "atomics do not reach GPU memory");
  if (is_atomic(header.opcode)) return apply_atomic(header, mr->memory, at);
  if (mr->memory.on_gpu) count(kGpuBytes, header.size);
  Answer answer{0, std::string(right == IBV_ACCESS_REMOTE_READ ? header.size : 0, 0)};
  count_sent(header.to_port, answer.payload.size());
  if (right == IBV_ACCESS_REMOTE_READ)
    mr->memory.read(at, answer.payload.data(), header.size);
  else
    mr->memory.write(at, packet.payload.data(), header.size);
  return answer;
}

Answer fill_receive(Qp& qp, Packet& packet) {
  Work& receive = qp.receives.front();
  const Header& header = packet.header;
  if (header.length > receive.length)
    receive.fails(MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR,
                  text("%lu bytes came for a receive of %lu", header.length, receive.length));
  else if (auto wrong = copy_spans(qp, receive, header.offset, packet.payload.data(), header.size, true);
           !wrong.empty())
    receive.fails(MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, wrong);
  if (!receive.syndrome) return {};
  fail(qp, "as a responder: " + receive.cause);
  const bool too_long = receive.syndrome == MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
  return {uint8_t(too_long ? MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR : MLX5_CQE_SYNDROME_REMOTE_OP_ERR), receive.cause};
}

// The RNR timer's code n stands for about 10 us times 2^(n/2), and 0 for the longest.
bool rnr_retries_are_over(const Qp& qp, const Packet& packet) {
  const std::chrono::duration<double, std::micro> timer(10 *
                                                        std::exp2((qp.path.rnr_timer ? qp.path.rnr_timer : 32) / 2.0));
  return packet.header.rnr_retries != 7 && Clock::now() - packet.arrived >= timer * packet.header.rnr_retries;
}

// Nothing if the packet has to wait.
std::optional<Answer> execute(Qp& qp, Packet& packet) {
  const Header& header = packet.header;
  if (qp.state == IBV_QPS_ERR || qp.gave_up) return dropped("its queue pair has failed or is gone");
  const bool is_cut_off = !passes_requests(qp.owner->port);
  if (qp.state < IBV_QPS_RTR || is_cut_off) {
    if (Clock::now() - packet.arrived < std::chrono::nanoseconds(header.patience_ns)) return {};
    return dropped(is_cut_off ? "its port is down" : "its queue pair is not ready to receive");
  }
  if (auto wrong = disagreement(qp, header); !wrong.empty()) return dropped(wrong);
  if (header.mtu != qp.path.mtu)
    return rejected(qp, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR, text("its MTU is %u, not %u", qp.path.mtu, header.mtu));

  const bool is_send = header.opcode == MLX5_OPCODE_SEND || header.opcode == MLX5_OPCODE_SEND_IMM;
  const bool last = header.offset + header.size == header.length;
  const bool needs_receive = is_send || (last && header.opcode == MLX5_OPCODE_RDMA_WRITE_IMM);
  if (needs_receive && qp.uar)
    return rejected(qp, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR, "the queue pair has no receive queue");
  if (needs_receive && qp.receives.empty()) {
    if (!rnr_retries_are_over(qp, packet)) return {};
    qp.gave_up = true;
    return Answer{MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR, "no receive is posted"};
  }
  const Answer answer = is_send ? fill_receive(qp, packet) : access_memory(qp, packet);
  qp.path.receive_psn = psn_after(header);
  if (needs_receive && last && !answer.syndrome)
    complete_receive(qp, qp.receives.front(), &header), qp.receives.pop_front();
  return answer;
}

}  // namespace

void take_request(Packet request) {
  const Header& header = request.header;
  Qp* qp = find<Qp>(header.to_qp);
  if (!qp || qp->owner->port != header.to_port || header.roce != settings().roce)
    return respond(header, dropped(text("port %u has no queue pair %#x", header.to_port, header.to_qp)));
  qp->inbox.push_back(std::move(request));
}

bool serve(Qp& qp) {
  bool busy = false;
  for (; !qp.inbox.empty(); qp.inbox.pop_front(), busy = true) {
    const auto answer = execute(qp, qp.inbox.front());
    if (!answer) break;
    respond(qp.inbox.front().header, *answer);
  }
  for (; qp.state == IBV_QPS_ERR && !qp.receives.empty(); qp.receives.pop_front(), busy = true) {
    Work& receive = qp.receives.front();
    if (!receive.syndrome) receive.syndrome = MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
    complete_receive(qp, receive, nullptr);
  }
  return busy;
}

}  // namespace connectx
