// One pass of a warp: finding the queues and command rings that have work, and serving them.
#pragma once

#include "engine/queue.cuh"

namespace genever {
namespace engine {

// A block's share of the queues: every `count`-th, from `index` on.
struct Share {
  u32 index, count;

  // The block deals its queues to the warps in turn, and then to their lanes, `row` by row.
  __device__ u32 place(u32 row, u32 lane) const { return index + count * (warp() + kQueueWarps * (lane + kWarp * row)); }

  __device__ Queue* queue(const Directory& directory, u32 row) const {
    return place(row, lane()) < directory.queue_count ? directory.queues[place(row, lane())] : nullptr;
  }
};

// What one look shows of a queue.
struct Glance {
  u32 posted, state, fetched;

  __device__ static Glance at(const Queue* queue) {
    if (!queue) return {};
    const Segment head = load_fresh(reinterpret_cast<const Segment*>(queue));
    return {announced(head.x, head.z), head.y, head.z};
  }
};

// A lane also watches the next slot of its first queue, if the engine executes that queue itself.
struct Watch {
  Queue* queue;
  const mlx5::Slot* requests;
  u32 mask, number, next;
  bool looked;

  __device__ static Watch of(Queue* queue) {
    if (!queue) return {};
    return {queue, queue->flags & kMapped ? queue->requests : nullptr, queue->depth - 1, queue->number, 0, false};
  }

  __device__ Segment load_head() const { return requests ? load_fresh(requests[next & mask].segments) : Segment{}; }

  // Returns true, once, if `head` shows that a kernel has begun to write WQE `fetched`.
  __device__ bool foresees(Segment head, u32 fetched) {
    if (fetched != next) {
      next = fetched;
      return looked = false;
    }
    if (looked || !requests || !has_header(head, next, number)) return false;
    return looked = true;
  }
};

// Returns whether anything moved. Once something has, `must_stop()` may end the pass early.
template <typename MustStop>
__device__ inline bool serve_queues(const Copier& copier, const Catalogue& catalogue, Share share, Watch& first, Load& load,
                                    MustStop must_stop) {
  bool worked = false;
  for (u32 row = 0; share.place(row, 0) < catalogue.directory.queue_count; row++) {
    Queue* mine = row == 0 ? first.queue : share.queue(catalogue.directory, row);
    const Segment head = first.load_head();
    const Glance glance = Glance::at(mine);
    const bool foreseen = row == 0 && first.foresees(head, glance.fetched);
    u32 todo = __ballot_sync(kAllLanes, glance.posted != 0);
    const u32 with_host = __ballot_sync(kAllLanes, glance.state == kHostHasWork);
    // An early look waits for the doorbell, so it is taken only while no queue has real work.
    if (!todo && !with_host) todo = __ballot_sync(kAllLanes, foreseen);
    if (todo) {
      if (todo & todo - 1) {
        const bool has_few = glance.posted - 1 < kRelayedByLane && glance.state != kFailed && !(mine->flags & kMapped);
        const u32 relayed = __ballot_sync(kAllLanes, has_few);
        if (__popc(relayed) > 1) {
          worked |= send_each_to_host(has_few ? mine : nullptr);
          todo &= ~relayed;
        }
      }
      Completions owed{};
      for (; todo; todo &= todo - 1) {
        const u32 owner = __ffs(todo) - 1;
        const u64 queue = __shfl_sync(kAllLanes, reinterpret_cast<u64>(mine), owner);
        worked |= serve(copier, catalogue, reinterpret_cast<Queue*>(queue), owner, owed, load);
        if (todo & todo - 1 && worked && must_stop()) break;
      }
      owed.write();
    }
    if (with_host) worked |= collect_from_host(glance.state == kHostHasWork ? mine : nullptr);
  }
  return worked;
}

// Executes one batch from each command ring that has any. The first lanes pass what they have seen of
// their rings' `posted`, and `taken` counts what has been executed of each.
__device__ inline bool serve_commands(const Copier& copier, u64 posted, u64* taken) {
  Control* control = copier.engine.control;
  u32 todo = __ballot_sync(kAllLanes, lane() < kCommandRings && posted != taken[lane() % kCommandRings]);
  if (!todo) return false;
  publish(true);  // Acquires what the host released with `posted`.
  for (; todo; todo &= todo - 1) {
    const u32 ring = __ffs(todo) - 1;
    const u64 first = taken[ring], end = __shfl_sync(kAllLanes, posted, ring);
    Command command{};
    if (first + lane() < end) command = snapshot(&control->commands[ring][(first + lane()) % kCommandsPerRing]);
    const bool adds_stay = !__ballot_sync(kAllLanes, command.source == 0 && command.target != 0);
    Operation operation{command.source == kAddToOwn ? 0 : command.source, command.target, command.amount};
    const u32 count = independent_prefix(operation, leading(first + lane() < end));
    LaneCopy loaded;
    loaded.load(operation.source, operation.lane_bytes());
    execute(copier, operation, loaded, Reach::kHost, adds_stay);
    if (lane() == ring) store_relaxed(&control->executed[ring], taken[ring] = first + count);
  }
  return true;
}

}  // namespace engine
}  // namespace genever
