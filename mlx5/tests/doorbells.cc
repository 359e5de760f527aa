// What the device header writes to a card's register and record, byte for byte. It runs on
// ci/emulated-cuda, and the expected bytes are built with rdma-core's own structures.
//
// rdma-core's rules: the record gets the producer index first. A lone WQE then goes to the register
// as 64 bytes, and several as a doorbell of 8. Each post uses the other half of the register.
#include <infiniband/mlx5dv.h>

#include <cstdio>
#include <cstdlib>

#include "device.h"
#include "queue.cuh"

using namespace genever;

namespace {

constexpr u32 kNumber = 0xabcdef, kDepth = 16, kHalf = 256, kLocalKey = 0x11223344, kRemoteKey = 0x55667788;
constexpr u64 kLocal = 0x0102030405060708, kRemote = 0x1112131415161718, kFirst = 0x2fffe;
constexpr unsigned char kUntouched = 0xee;

#define REQUIRE(condition) \
  if (!(condition)) printf("FAILED at line %d: %s\n", __LINE__, #condition), exit(1)

struct Card {
  alignas(64) unsigned char reg[2 * kHalf];
  mlx5::Slot ring[kDepth] = {};
  u32 record = 0, state = 0;
  u64 status = 0;
  detail::SendQueue queue = {};
  genever_device device = {};

  explicit Card(detail::Way way) {
    queue.ready_index = kFirst, queue.number = kNumber, queue.depth = kDepth, queue.mask = kDepth - 1;
    queue.requests = ring, queue.record = &record, queue.doorbell = reinterpret_cast<u64*>(reg);
    queue.way = way, queue.half_bytes = kHalf, queue.register_state = &state;
    device.status = &status, device.timeout_ns = 100'000'000;
  }

  // Posts so many writes of 100 bytes to a blank register, and rings once.
  bool post(u64 count) {
    memset(reg, kUntouched, sizeof reg);
    bool rung = false;
    emulated::run_grid(1, 1, [&] {
      const detail::Poster poster{device, &queue, 0};
      const u64 first = queue.ready_index;
      for (u64 index = first; index < first + count; index++)
        poster.transfer(index, mlx5::kWrite, {kRemote, htobe32(kRemoteKey)}, {kLocal, htobe32(kLocalKey)}, 100);
      rung = poster.ring(first, first + count);
    });
    return rung;
  }

  // Whether the register holds these bytes at `offset`, and nothing else was written.
  bool holds(size_t offset, const void* bytes, size_t length) const {
    unsigned char expected[sizeof reg];
    memset(expected, kUntouched, sizeof expected);
    memcpy(expected + offset, bytes, length);
    return memcmp(expected, reg, sizeof reg) == 0;
  }
};

struct Write {
  mlx5_wqe_ctrl_seg control;
  mlx5_wqe_raddr_seg remote;
  mlx5_wqe_data_seg data;
  char rest[16];
};

Write write_at(uint16_t index) {
  Write wqe = {};
  mlx5dv_set_ctrl_seg(&wqe.control, index, MLX5_OPCODE_RDMA_WRITE, 0, kNumber, MLX5_WQE_CTRL_CQ_UPDATE, 3, 0, 0);
  wqe.remote.raddr = htobe64(kRemote), wqe.remote.rkey = htobe32(kRemoteKey);
  mlx5dv_set_data_seg(&wqe.data, 100, kLocalKey, kLocal);
  return wqe;
}

// The start of a control segment. As in NCCL, it has only the producer index and the queue's number.
mlx5_wqe_ctrl_seg doorbell_at(uint16_t index) {
  mlx5_wqe_ctrl_seg control = {};
  mlx5dv_set_ctrl_seg(&control, index, 0, 0, kNumber, 0, 0, 0, 0);
  return control;
}

void blue_flame() {
  Card card(detail::kBlueFlame);
  const Write first = write_at(0xfffe), second = write_at(0xffff), last = write_at(2);
  const auto doorbell = doorbell_at(2);
  REQUIRE(card.post(1) && card.holds(0, &first, 64) && card.record == htobe32(0xffff));
  REQUIRE(card.post(1) && card.holds(kHalf, &second, 64) && card.record == 0);
  REQUIRE(card.post(2) && card.holds(0, &doorbell, 8) && card.record == htobe32(2));
  REQUIRE(card.post(1) && card.holds(kHalf, &last, 64) && card.record == htobe32(3));
  // The card may read the ring instead.
  REQUIRE(memcmp(&card.ring[2], &last, 64) == 0);
  // While another queue's writer has the register, nothing is written to it.
  card.state |= 1;
  REQUIRE(!card.post(1) && card.holds(0, "", 0) && card.status == detail::kQueueTimedOut);
}

void other_ways() {
  const auto doorbell = doorbell_at(0xffff);
  const u64 index = kFirst + 1;
  Card with_record(detail::kRecord), without(detail::kRecordless), assisted(detail::kAssisted);
  REQUIRE(with_record.post(1) && with_record.holds(0, &doorbell, 8) && with_record.record == htobe32(0xffff));
  REQUIRE(without.post(1) && without.holds(0, &doorbell, 8) && without.record == 0);
  REQUIRE(assisted.post(1) && assisted.holds(0, &index, 8) && assisted.record == 0);
}

}  // namespace

int main() {
  blue_flame();
  other_ways();
  puts("The register and the record get the expected bytes");
}
