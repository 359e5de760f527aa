// What the host tells the kernel for sends and receives. `src/collective/pairs.rs` declares and explains the same.
#pragma once

#include "collective/job.cuh"

namespace genever {
namespace collective {

constexpr u32 kPairSlots = 8, kPairCounterBytes = 128, kLanesOfABlock = 64, kInlineTransfers = 88;

enum Direction : u16 { kSend, kReceive, kCopy };

struct Transfer {
  u8* buffer;
  u8* target;
  u64 bytes;
  u32 next;
  u16 peer, link, their_link;
  Direction direction;
  u32 unused;
};

struct PairJob {
  genever_device device;
  Region stored, posted;
  u64* counts;
  const Transfer* overflow;
  u32 slot_bytes, lanes, used_lanes, lists;
};

}  // namespace collective
}  // namespace genever
