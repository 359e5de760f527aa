// Where the spans of a schedule lie in one round. `collectives/src/geometry.rs` does the same for CPUs.
#pragma once

#include "collective/tables.cuh"

namespace genever {
namespace collective {

struct Round {
  const Job& job;
  const Tables& tables;
  u64 start;  // of this round's piece, within each part
  u64 half;   // of this round's slots, within the scratch memory

  __device__ static Area region_index(Span span) { return span.area() < kSlot ? span.area() : kSlot; }
  __device__ const Region& region(Span span) const { return job.regions[region_index(span)]; }

  __device__ u64 offset(Span span) const {
    return span.area() < kSlot ? span.index() * job.part_bytes + start : half + span.index() * job.slot_bytes;
  }

  __device__ u8* address(Span span) const { return region(span).base + offset(span); }
  __device__ Place place(Span span) const { return {region(span).window, region(span).offset + offset(span)}; }

  // Whether this GPU reaches a peer's memory by itself, and if so where a span lies there.
  __device__ bool is_mapped(u32 peer) const { return tables.mapped[kSlot][peer]; }
  __device__ u8* mapped(Span span, u32 peer) const { return tables.mapped[region_index(span)][peer] + place(span).offset; }

  // Bytes of `part` in this round. The last parts of an all-reduce may be short or empty.
  __device__ u32 length(u32 part) const {
    const u64 first = part * job.part_bytes + start, in_part = job.part_bytes - start;
    const u64 in_vector = first < job.total_bytes ? job.total_bytes - first : 0;
    const u64 left = in_part < in_vector ? in_part : in_vector;
    return left < job.piece_bytes ? left : job.piece_bytes;
  }

  // Bytes that a copy or a send moves.
  __device__ u32 moved(const Step& step) const {
    const Area area = step.from.area();
    return area == kNothing ? 0 : length(step.part) * (area == kPartial ? job.widening : 1);
  }
};

}  // namespace collective
}  // namespace genever
