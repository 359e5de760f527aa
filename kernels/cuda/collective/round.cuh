// Where the spans of a schedule lie in one round. `collectives/src/cpu.rs` does the same for CPUs.
#pragma once

#include "collective/tables.cuh"

namespace genever {
namespace collective {

// The addresses of one round. It lies in shared memory, which leaves the registers to the copies.
struct Positions {
  // Where part 0 or slot 0 of an area lies, and how far apart they are.
  struct Row {
    u8* start;
    Place place;
    u64 stride;
  };

  // The rows are the input, the output, the store slots and the queue slots.
  static constexpr u32 kQueueSlots = 3;

  Row rows[4];
  u64 start;    // of this round's piece, within each part
  u64 rounds;   // that the channel has run before this one
  u32 longest;  // piece of this round, in bytes

  // The whole block calls this, while no thread uses the positions. It must synchronise before it does.
  __device__ void set(const Launch& launch, u64 piece_start, u64 rounds_run) {
    const Job& job = launch.job;
    const Extension& extension = launch.extension;
    const u32 row = threadIdx.x, half = rounds_run % 2;
    if (row > kQueueSlots) return;
    const Region& region = row == kQueueSlots ? extension.queue_region : job.regions[row];
    u64 offset = piece_start, stride = job.part_bytes;
    if (row == kSlot) {
      stride = job.slot_bytes;
      offset = blockIdx.x * job.lane_bytes + half * job.half_bytes;
    } else if (row == kQueueSlots) {
      stride = extension.slot_bytes;
      offset = blockIdx.x * extension.channel_bytes + half * extension.half_bytes + extension.slots_at;
    }
    rows[row] = {region.base + offset, {region.window, region.offset + offset}, stride};
    if (row > 0) return;
    start = piece_start;
    rounds = rounds_run;
    longest = job.part_bytes - start < job.piece_bytes ? job.part_bytes - start : job.piece_bytes;
  }
};

struct Round {
  const Job& job;
  const u32& first_queue_slot;
  const Tables& tables;
  const Positions& positions;

  __device__ static Area region_index(Span span) { return span.area() < kSlot ? span.area() : kSlot; }
  __device__ bool is_queue_slot(Span span) const { return span.area() >= kSlot && span.index() >= first_queue_slot; }

  __device__ const Positions::Row& row(Span span) const {
    return positions.rows[is_queue_slot(span) ? Positions::kQueueSlots : region_index(span)];
  }

  __device__ u64 offset(Span span) const { return (span.index() - (is_queue_slot(span) ? first_queue_slot : 0)) * row(span).stride; }
  __device__ u8* address(Span span) const { return row(span).start + offset(span); }
  __device__ Place place(Span span) const { return {row(span).place.window, row(span).place.offset + offset(span)}; }

  // Whether this GPU reaches a peer's memory by itself, and if so where a span lies there.
  __device__ bool is_mapped(u32 peer) const { return tables.mapped[kSlot][peer]; }
  __device__ u8* mapped(Span span, u32 peer) const { return tables.mapped[region_index(span)][peer] + place(span).offset; }

  // Bytes of `part` in this round. The last parts of a vector may be short or empty.
  __device__ u32 length(u32 part) const {
    const u64 first = part * job.part_bytes + positions.start;
    const u64 in_vector = first < job.total_bytes ? job.total_bytes - first : 0;
    return in_vector < positions.longest ? in_vector : positions.longest;
  }

  // Bytes that a copy or a send moves.
  __device__ u32 moved(const Step& step) const {
    const Area area = step.from.area();
    return area == kNothing ? 0 : length(step.part) * (area == kPartial ? job.widening : 1);
  }
};

}  // namespace collective
}  // namespace genever
