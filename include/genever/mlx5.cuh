// mlx5 work requests (WQEs) and completions (CQEs), as `gin-abi` describes them.
#pragma once

#include "ptx.cuh"

namespace genever {
namespace mlx5 {

// WQE opcodes: NOP, RDMA_WRITE, WAIT, RDMA_READ, ATOMIC_FA and DUMP.
constexpr u32 kNop = 0x00, kWrite = 0x08, kWait = 0x0f, kRead = 0x10, kAdd = 0x12, kDump = 0x23;
// ATOMIC_CS, and ATOMIC_MASKED_FA with its modifier for a word of 8 bytes.
constexpr u32 kCompareSwap = 0x11, kMaskedAdd = 0x15, kMasked8Bytes = 9;
constexpr u32 kInline = 0x80000000;
constexpr u32 kMaxInline = 28;
constexpr u32 kCompletionWanted = 0x08;
constexpr u64 kMaxTransfer = 1ull << 30;
constexpr u32 kCqeSuccess = 0, kCqeError = 13;
constexpr u32 kSyndromeFlushed = 0x05;

// One 64-byte entry of the send ring (a WQE) or of the completion ring (a CQE). Fields are big-endian.
struct Slot {
  Segment segments[4];
};

// Converts between a 64-bit value and the two big-endian words that hold it in a WQE.
__device__ inline u64 from_big_endian(u32 first, u32 second) {
  return u64(swap_bytes(first)) << 32 | swap_bytes(second);
}

__device__ inline u32 high_word(u64 value) { return swap_bytes(u32(value >> 32)); }
__device__ inline u32 low_word(u64 value) { return swap_bytes(u32(value)); }

}  // namespace mlx5
}  // namespace genever
