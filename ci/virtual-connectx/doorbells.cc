// Doorbell registers. They are ordinary memory, which the NIC's thread polls and clears, so one
// store can hide another. A store therefore stands for all the queue pairs on its page.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "objects.h"

namespace connectx {
namespace {

// The two halves of the BlueFlame register, and where DOCA GPUNetIO rings a queue that has no record.
constexpr unsigned kRegister = 0x800, kOtherHalf = 0x900, kRecordlessRegister = 0x600;
constexpr unsigned kArmRegister = MLX5_CQ_DOORBELL;
// The second word of a register while no WQE has been written to it.
constexpr uint64_t kUnwritten = ~0ull;

uint64_t* word_at(const Uar& uar, unsigned offset) {
  return reinterpret_cast<uint64_t*>(uar.start + offset);
}

uint64_t take(uint64_t* word, uint64_t blank) {
  return __atomic_load_n(word, __ATOMIC_RELAXED) == blank ? blank : __atomic_exchange_n(word, blank, __ATOMIC_ACQ_REL);
}

bool hears(const Qp& qp) { return !qp.deaf && (qp.state == IBV_QPS_RTS || qp.state == IBV_QPS_ERR); }

bool is_possible(const Qp& qp, uint16_t index) {
  const uint16_t ahead = index - qp.completed;
  return ahead <= qp.depth && ahead >= uint16_t(qp.announced - qp.completed);
}

void announce(Qp& qp, uint16_t index) {
  if (is_possible(qp, index)) {
    qp.announced = index;
  } else if (qp.state != IBV_QPS_ERR) {
    complain(kViolations, text("queue pair %#x: the producer index went from %u to %u, with %u of %u slots completed",
                               qp.number, qp.announced, index, qp.completed, qp.depth));
    fail(qp, "its producer index is impossible", IBV_EVENT_QP_FATAL);
  }
}

// A copy from a GPU takes as long for a page as for a word, so neighbouring records share one.
void read_records(const Uar& uar, const Qp& rung, uint16_t rung_index) {
  constexpr uint64_t kBlock = 16 * kPage;
  std::map<std::pair<const Umem*, uint64_t>, std::string> blocks;
  for (Qp* qp : uar.queues) {
    if (qp->recordless || !hears(*qp)) continue;
    const Memory& memory = qp->doorbell_record.umem->memory;
    const uint64_t at = qp->doorbell_record.offset + 4 * MLX5_SND_DBR, start = at - at % kBlock;
    uint32_t index;
    if (memory.copier) {
      std::string& block = blocks[{qp->doorbell_record.umem, start}];
      if (block.empty())
        block.resize(std::min(kBlock, memory.length - start)), memory.read(start, block.data(), block.size());
      memcpy(&index, &block[at - start], 4);
    } else {
      index = __atomic_load_n(reinterpret_cast<uint32_t*>(memory.start + at), __ATOMIC_ACQUIRE);
    }
    // NCCL does not clear a new record, and rings once before it first writes it.
    const bool unwritten =
        qp->retired + qp->sends.size() == 0 && (qp != &rung || uint16_t(be32toh(index)) != rung_index);
    if (!unwritten || is_possible(*qp, be32toh(index))) announce(*qp, be32toh(index));
  }
}

// Long enough for whoever has begun to write a WQE to finish it.
Clock::duration settling_time(const Qp& qp) { return std::chrono::milliseconds(qp.ring.umem->memory.copier ? 1 : 20); }

bool hear(Uar& uar, unsigned offset) {
  if (take(word_at(uar, offset + 8), kUnwritten) != kUnwritten) count(kBlueflames);
  const uint64_t value = be64toh(take(word_at(uar, offset), 0));
  if (value == 0) return false;
  count(kDoorbells);
  const uint16_t index = value >> 40;
  const uint32_t number = value >> 8 & 0xffffff;
  Qp* qp = find<Qp>(number);
  const char* wrong = !qp || qp->uar != &uar                              ? "is not on this UAR"
                      : qp->state < IBV_QPS_RTS                           ? "is not ready to send"
                      : qp->recordless != (offset == kRecordlessRegister) ? "has the other register"
                                                                          : nullptr;
  if (wrong)
    return complain(kViolations,
                    text("a doorbell at offset %#x names queue pair %#x, which %s", offset, number, wrong)),
           false;
  if (!qp->recordless) return read_records(uar, *qp, index), true;
  // Without a record, doorbells may come out of order.
  if (hears(*qp) && int16_t(index - qp->announced) > 0) announce(*qp, index);
  for (Qp* other : uar.queues)
    if (other->recordless && hears(*other) && !other->look_at) other->look_at = Clock::now() + settling_time(*other);
  return true;
}

}  // namespace

Uar::Uar(Context* owner) : Object("UAR", owner), mlx5dv_devx_uar{} {
  base_addr = mmap(nullptr, settings().host_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  // It is the last of the UARs that share a page of the host.
  start = static_cast<char*>(base_addr) + settings().host_page - kPage;
  reg_addr = word_at(*this, kRegister);
  page_id = number;
  for (unsigned offset : {kRegister, kOtherHalf, kRecordlessRegister}) *word_at(*this, offset + 8) = kUnwritten;
}

Uar::~Uar() { munmap(base_addr, settings().host_page); }

bool listen(Uar& uar) { return hear(uar, kRegister) | hear(uar, kOtherHalf) | hear(uar, kRecordlessRegister); }

// The first arming has the sequence number 0 and the consumer index 0. A doorbell stands for all queues of its page.
bool is_armed(const Cq& cq) {
  const uint64_t doorbell = be64toh(__atomic_load_n(word_at(*cq.uar, kArmRegister), __ATOMIC_ACQUIRE));
  uint32_t record;
  cq.doorbell_record.umem->memory.read(cq.doorbell_record.offset + 4, &record, 4);
  return doorbell >> 32 == MLX5_CQ_DB_REQ_NOT_SOL && uint32_t(doorbell) && be32toh(record) == MLX5_CQ_DB_REQ_NOT_SOL;
}

// With no record, only the ring tells what a hidden doorbell announced: the WQEs that carry the next
// indices and look the same twice.
bool look_for_lost_doorbells(Qp& qp) {
  if (!qp.look_at || Clock::now() < *qp.look_at) return false;
  std::string ring(qp.depth * kSlot, 0);
  qp.ring.umem->memory.read(qp.ring.offset, ring.data(), ring.size());
  const uint16_t before = qp.announced;
  bool unsettled = false;
  while (!unsettled && uint16_t(qp.announced - qp.completed) < qp.depth) {
    const size_t at = qp.announced % qp.depth * kSlot;
    const unsigned slots = slots_of(qp, qp.announced, &ring[at]);
    if (slots == 0 || uint16_t(qp.announced - qp.completed) + slots > qp.depth) break;
    unsettled = qp.last_look.empty() || ring.compare(at, kSlot, qp.last_look, at, kSlot);
    if (!unsettled) qp.announced += slots;
  }
  qp.last_look = unsettled ? std::move(ring) : "";
  qp.look_at = unsettled ? std::optional(Clock::now() + settling_time(qp)) : std::nullopt;
  return qp.announced != before;
}

}  // namespace connectx
