// WQEs and CQEs in the caller's rings. Their layouts are those of rdma-core's mlx5dv.h.
#include <algorithm>
#include <cstring>

#include "objects.h"

namespace connectx {
namespace {

constexpr unsigned kSegment = 16;

template <typename T>
T load(const char* bytes) {
  T value;
  memcpy(&value, bytes, sizeof value);
  return value;
}

void malformed(Work& work, std::string why) { work.fails(MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, std::move(why)); }

void decode_data(Work& work, const char* next, const char* end) {
  for (; next < end; next += kSegment) {
    const auto segment = load<mlx5_wqe_data_seg>(next);
    const uint32_t size = be32toh(segment.byte_count) & ~MLX5_INLINE_SEG;
    if (be32toh(segment.byte_count) & MLX5_INLINE_SEG) {
      if (brings_data(work.opcode) || work.length) return malformed(work, "inline data is out of place");
      if ((4 + size + kSegment - 1) / kSegment * kSegment != size_t(end - next))
        return malformed(work, text("%u inline bytes do not match ds", size));
      work.inlined.assign(next + 4, size), work.length = size;
      return;
    }
    // A byte count of 0 means 2 GiB.
    work.spans.push_back({be64toh(segment.addr), size ? size : 1u << 31, be32toh(segment.lkey)});
    work.length += work.spans.back().length;
  }
}

void decode(Work& work, const char* wqe) {
  const auto control = load<mlx5_wqe_ctrl_seg>(wqe);
  const unsigned segments = be32toh(control.qpn_ds) & 0x3f;
  const char *next = wqe + kSegment, *end = wqe + segments * kSegment;
  work.opcode = be32toh(control.opmod_idx_opcode), work.immediate = control.imm;
  work.signalled = control.fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE, work.fenced = control.fm_ce_se >> 5;
  if (be32toh(control.opmod_idx_opcode) >> 24) return malformed(work, "its opcode modifier is not 0");
  const auto sized = [&](unsigned least, unsigned most) {
    if (segments < least || segments > most)
      malformed(work, text("ds is %u, and this opcode takes %u to %u", segments, least, most));
    return !work.syndrome;
  };
  const auto take_remote = [&] {
    const auto remote = load<mlx5_wqe_raddr_seg>(std::exchange(next, next + kSegment));
    work.remote_address = be64toh(remote.raddr), work.rkey = be32toh(remote.rkey);
  };
  switch (work.opcode) {
    case MLX5_OPCODE_NOP: return;
    case kOpcodeWait:
      if (sized(2, 2))
        work.wait_index = be32toh(load<uint32_t>(next + 8)), work.wait_cq = be32toh(load<uint32_t>(next + 12));
      return;
    case kOpcodeDump: sized(2, 2); break;
    case MLX5_OPCODE_SEND:
    case MLX5_OPCODE_SEND_IMM: sized(1, kMaxWqeBytes / kSegment); break;
    case MLX5_OPCODE_RDMA_WRITE:
    case MLX5_OPCODE_RDMA_WRITE_IMM:
    case MLX5_OPCODE_RDMA_READ:
      if (sized(2, kMaxWqeBytes / kSegment)) take_remote();
      break;
    case MLX5_OPCODE_ATOMIC_FA:
    case MLX5_OPCODE_ATOMIC_CS:
      if (sized(4, 4)) {
        take_remote();
        const auto atomic = load<mlx5_wqe_atomic_seg>(std::exchange(next, next + kSegment));
        work.operand = be64toh(atomic.swap_add), work.compare = be64toh(atomic.compare);
      }
      break;
    default: return malformed(work, "its opcode is unknown");
  }
  if (!work.syndrome) decode_data(work, next, end);
}

std::string read_announced(const Qp& qp) {
  std::string bytes(uint16_t(qp.announced - qp.fetched) * kSlot, 0);
  const size_t start = qp.fetched % qp.depth * kSlot, first = std::min(bytes.size(), qp.depth * kSlot - start);
  qp.ring.umem->memory.read(qp.ring.offset + start, bytes.data(), first);
  if (first < bytes.size()) qp.ring.umem->memory.read(qp.ring.offset, &bytes[first], bytes.size() - first);
  return bytes;
}

}  // namespace

unsigned slots_of(const Qp& qp, uint16_t index, const char* control) {
  const uint32_t first = be32toh(load<uint32_t>(control)), second = be32toh(load<uint32_t>(control + 4));
  return uint16_t(first >> 8) == index && second >> 8 == qp.number ? ((second & 0x3f) * kSegment + kSlot - 1) / kSlot
                                                                   : 0;
}

bool fetch(Qp& qp) {
  if (qp.fetched == qp.announced) return false;
  // A GPU fences only at its own scope before a doorbell. Its stores to its own memory are then
  // visible to a copy, but those to a ring in host memory may still be on their way.
  const std::string bytes = read_announced(qp);
  if (!qp.ring.umem->memory.copier && bytes != read_announced(qp)) return true;
  for (size_t at = 0; at < bytes.size();) {
    static uint64_t fetched_in_all;
    Work work{qp.fetched};
    work.slots = slots_of(qp, qp.fetched, &bytes[at]);
    if (work.slots && at + work.slots * kSlot <= bytes.size()) {
      decode(work, &bytes[at]);
    } else {
      if (!qp.unreadable_since) qp.unreadable_since = Clock::now();
      if (qp.state != IBV_QPS_ERR && Clock::now() - *qp.unreadable_since < std::chrono::milliseconds(100))
        return at > 0;
      malformed(work, text("the control segment %016lx has the wrong index, queue pair or size",
                           be64toh(load<uint64_t>(&bytes[at]))));
      work.slots = 1;
    }
    if (++fetched_in_all == settings().break_at) work.fails(settings().break_syndrome, "broken on request");
    if (fetched_in_all == settings().unplug_at) plug(false);
    if (!work.syndrome) qp.unreadable_since.reset();
    qp.fetched += work.slots, at += work.slots * kSlot;
    qp.sends.push_back(std::move(work));
  }
  return true;
}

void write_cqe(Qp& qp, const Work& work) {
  Cq& cq = *qp.sends_to;
  if (!cq.ignores_overrun && !cq.overrun) {
    uint32_t consumed;
    cq.doorbell_record.umem->memory.read(cq.doorbell_record.offset, &consumed, 4);
    if (((cq.produced - be32toh(consumed)) & 0xffffff) >= cq.size) overrun(cq);
  }
  if (cq.overrun) return fail(qp, "its completion queue has overrun", IBV_EVENT_QP_FATAL);
  union {
    mlx5_cqe64 good;
    mlx5_err_cqe bad;
    char bytes[kSlot];
  } cqe{};
  if (work.syndrome)
    cqe.bad.syndrome = work.syndrome;
  else
    cqe.good.byte_cnt = htobe32(work.length);
  cqe.good.sop_drop_qpn = htobe32(work.opcode << 24 | qp.number);
  cqe.good.wqe_counter = htobe16(work.id);
  cqe.good.op_own = (work.syndrome ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ) << 4 | (cq.produced / cq.size & 1);
  // The last word holds the counter and the owner bit, and publishes the rest.
  const uint64_t at = cq.ring.offset + (cq.collapsed ? 0 : cq.produced % cq.size * kSlot);
  cq.ring.umem->memory.write(at, cqe.bytes, kSlot - 8);
  cq.ring.umem->memory.write(at + kSlot - 8, cqe.bytes + kSlot - 8, 8);
  cq.produced++;
  if (work.syndrome) announce_error(cq);
}

}  // namespace connectx
