// Executing up to 32 operations at once, one in each lane, with the result of executing them in order.
//
// All copies go first, then a fence, then the adds; so a signal publishes every put before it. Where
// that could change a result, because operations touch the same bytes, the batch ends early.
#pragma once

#include "engine/jobs.cuh"

namespace genever {
namespace engine {

// A signal does not wait for a later put that is longer than this.
constexpr u32 kShortBytes = 32 << 10;

// A copy of `amount` bytes. If `source` is 0 it is an atomic add of `amount`, and if `target` is 0 too it is
// a no-op.
struct Operation {
  u64 source, target, amount;

  __device__ bool copies() const { return source != 0; }
  __device__ bool adds() const { return source == 0 && target != 0; }
  __device__ u32 length() const { return copies() ? amount : adds() ? 8 : 0; }

  // How many bytes the operation's own lane copies. 0 if it is not a copy, or if it needs the whole warp.
  __device__ u32 lane_bytes() const { return copies() && LaneCopy::fits(source, target, amount) ? amount : 0; }

  __device__ Operation of_lane(u32 other) const {
    return {__shfl_sync(kAllLanes, source, other), __shfl_sync(kAllLanes, target, other),
            __shfl_sync(kAllLanes, amount, other)};
  }
};

__device__ inline bool overlap(u64 a, u32 a_length, u64 b, u32 b_length) {
  return a < b + b_length && b < a + a_length;
}

// Returns true if the first `count` lanes hold copies to ascending, disjoint targets, and no source lies
// within the range that the targets span. Most long batches are like that, and need no comparison of every
// pair.
__device__ inline bool is_disjoint_ascending(const Operation& mine, u32 count) {
  const u64 my_end = mine.target + mine.amount;
  const u64 start = __shfl_sync(kAllLanes, mine.target, 0), end = __shfl_sync(kAllLanes, my_end, count - 1);
  const u64 earlier_end = __shfl_sync(kAllLanes, my_end, (lane() + kWarp - 1) % kWarp);
  const bool fits = mine.copies() && (lane() == 0 || mine.target >= earlier_end) &&
                    (mine.source >= end || mine.source + mine.amount <= start);
  return leading(fits) >= count;
}

// Returns how many of the first `count` operations can run together, which is at least one. Turns the others
// into no-ops, and also any copy whose bytes a later copy of the prefix overwrites.
__device__ inline u32 independent_prefix(Operation& mine, u32 count) {
  if (lane() >= count) mine = Operation{};
  // Only a copy after the first operation can meet a hazard, and a put with its signal has none.
  if (__ballot_sync(kAllLanes, mine.copies()) <= 1 || is_disjoint_ascending(mine, count)) return count;
  bool must_wait = false;
  u32 replaced_by = kWarp;
  const u32 length = mine.length();
#pragma unroll 1
  for (u32 other = 0; other < count; other++) {
    const Operation theirs = mine.of_lane(other);
    const u32 their_length = theirs.length();
    if (!mine.copies()) continue;
    const bool same_bytes = theirs.copies() && theirs.target == mine.target && their_length == length;
    if (other > lane() && same_bytes && other < replaced_by) replaced_by = other;
    if (other >= lane()) continue;
    must_wait |= !same_bytes && overlap(mine.target, length, theirs.target, their_length);
    must_wait |= overlap(mine.source, length, theirs.target, their_length);
    must_wait |= theirs.copies() && overlap(mine.target, length, theirs.source, their_length);
    must_wait |= theirs.adds() && length > kShortBytes;
  }
  count = leading(lane() < count && !must_wait);
  if (lane() >= count || replaced_by < count) mine = Operation{};
  return count;
}

// Executes the lanes' independent operations. `loaded` holds the `lane_bytes` that each lane has already
// loaded. On return the effects are visible within `scope`. They also become visible in order within `scope`,
// or with `adds_are_local` only on this GPU.
__device__ inline void execute(const Copier& copier, Operation mine, const LaneCopy& loaded, Scope scope,
                               bool adds_are_local = false) {
  u32 todo = __ballot_sync(kAllLanes, mine.adds());
  const auto publish_step = [&] { publish(scope != Scope::kThisGpu && !(todo && adds_are_local)); };
  loaded.store(mine.target, mine.lane_bytes());
  copier.copy(mine.source, mine.target, mine.copies() && !mine.lane_bytes() ? mine.amount : 0, scope);
  // Each lane fences the whole warp's copies, so any lane may then add or complete.
  if (__ballot_sync(kAllLanes, mine.copies())) publish_step();

  // Adds keep their order. A run of adds to one address needs no fence within it.
  while (todo) {
    const u64 target = __shfl_sync(kAllLanes, mine.target, __ffs(todo) - 1);
    const bool pending = todo >> lane() & 1;
    const u32 run = leading(!pending || mine.target == target);
    const bool now = pending && lane() < run;
    if (now) add_relaxed(reinterpret_cast<u64*>(target), mine.amount);
    todo &= ~__ballot_sync(kAllLanes, now);
    publish_step();
  }
}

}  // namespace engine
}  // namespace genever
