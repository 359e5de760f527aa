// What the host tells the collective kernel. `src/collective/mod.rs` declares and explains the same.
#pragma once

#include "genever.cuh"

namespace genever {
namespace collective {

constexpr u32 kThreads = 512;

enum Area : u32 { kInput, kOutput, kSlot, kPartial, kNothing };
enum Datatype : u32 { kI8, kU8, kI32, kU32, kI64, kU64, kF16, kF32, kF64, kBF16 };
enum Operation : u32 { kSum, kProduct, kMax, kMin, kAverage };
enum Sharing : u32 { kNothingShared, kSourceShared, kResultShared };

// The `via` of a send that is not staged and carries no signal.
constexpr u32 kSilent = kNothing << 28 | 1;

struct Span {
  u32 bits;

  __device__ Area area() const { return Area(bits >> 28); }
  __device__ u32 index() const { return bits & 0xfffffff; }
};

struct Step {
  u32 peer, part;
  Span from, to, via;
};

struct Phase {
  u32 waits, terms, copies, sends;
  Sharing sharing;
};

struct Region {
  u8* base;
  const genever_device_window* window;
  u64 offset;
  u8* const* mapped;
};

struct Job {
  genever_device device;
  Region regions[3];  // by Area
  const u32* program;
  u64 total_bytes, part_bytes, piece_bytes, slot_bytes, half_bytes, lane_bytes;
  u32 phase_count, step_count, widening;
  Datatype datatype;
  Operation operation;
  u32 registered;
};

struct Extension {
  Region queue_region;
  u64 slots_at, slot_bytes, half_bytes, channel_bytes;
  u32 first_queue_slot, variants, short_bytes, unused;
};

struct Launch {
  Job job;
  Extension extension;
};

static_assert(sizeof(Step) == 20 && sizeof(Phase) == 20 && sizeof(Job) == 216, "");

}  // namespace collective
}  // namespace genever
