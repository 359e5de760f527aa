// One pass of a warp: finding the queues and command rings that have work, and serving them.
#pragma once

#include "engine/atomic.cuh"
#include "engine/queue.cuh"

namespace genever {
namespace engine {

// A block's share of the queues: every `count`-th, from `index` on.
struct Share {
  u32 index, count;

  // The index in the directory of the queue that `lane` of this warp has in `row`. Consecutive queues go to
  // different warps, then to different lanes, and then to the next row.
  __device__ u32 place(u32 row, u32 lane) const { return index + count * (warp() + kQueueWarps * (lane + kWarp * row)); }

  __device__ Queue* queue(const Directory& directory, u32 row) const {
    return place(row, lane()) < directory.queue_count ? directory.queues[place(row, lane())] : nullptr;
  }
};

// What one 16-byte load shows of a queue: its newly posted WQEs, its state and its fetch index.
struct QueueStatus {
  u32 posted, state, fetched;

  __device__ static QueueStatus at(const Queue* queue) {
    if (!queue) return {};
    const Segment head = load_fresh(reinterpret_cast<const Segment*>(queue));
    return {announced(head.x, head.z), head.y, head.z};
  }
};

// Polls the next slot of a lane's first queue, so that decoding can start before the doorbell record changes.
// It is used only if the engine executes that queue itself.
struct SlotWatch {
  Queue* queue;
  const mlx5::Slot* requests;
  u32 mask, number, next;
  bool is_reported;

  __device__ static SlotWatch of(Queue* queue) {
    if (!queue) return {};
    return {queue, queue->flags & kMapped ? queue->requests : nullptr, queue->depth - 1, queue->number, 0, false};
  }

  __device__ Segment load_head() const { return requests ? load_fresh(requests[next & mask].segments) : Segment{}; }

  // Returns true, once, if `head` shows that a kernel has begun to write WQE `fetched`.
  __device__ bool sees_new_wqe(Segment head, u32 fetched) {
    if (fetched != next) {
      next = fetched;
      return is_reported = false;
    }
    if (is_reported || !requests || !has_header(head, next, number)) return false;
    return is_reported = true;
  }
};

// Serves this warp's queues once, and returns true if any made progress. After one has, `must_stop()` may end
// the pass early.
template <typename MustStop>
__device__ inline bool serve_queues(const Copier& copier, const CachedDirectory& cache, Share share, SlotWatch& first,
                                    BacklogMeter& load, MustStop must_stop) {
  bool worked = false;
  for (u32 row = 0; share.place(row, 0) < cache.directory.queue_count; row++) {
    Queue* mine = row == 0 ? first.queue : share.queue(cache.directory, row);
    const Segment head = first.load_head();
    const QueueStatus status = QueueStatus::at(mine);
    const bool has_new_wqe = row == 0 && first.sees_new_wqe(head, status.fetched);
    u32 todo = __ballot_sync(kAllLanes, status.posted != 0);
    const u32 with_host = __ballot_sync(kAllLanes, status.state == kHostHasWork);
    // Decoding a WQE early means waiting for its doorbell, so it is done only while no queue has posted work.
    if (!todo && !with_host) todo = __ballot_sync(kAllLanes, has_new_wqe);
    if (todo) {
      if (todo & todo - 1) {
        const bool has_few = status.posted - 1 < kRelayedByLane && status.state != kFailed && !(mine->flags & kMapped);
        const u32 relayed = __ballot_sync(kAllLanes, has_few);
        if (__popc(relayed) > 1) {
          worked |= send_each_to_host(has_few ? mine : nullptr);
          todo &= ~relayed;
        }
      }
      Completions completions{};
      for (; todo; todo &= todo - 1) {
        const u32 owner = __ffs(todo) - 1;
        const u64 queue = __shfl_sync(kAllLanes, reinterpret_cast<u64>(mine), owner);
        worked |= serve(copier, cache, reinterpret_cast<Queue*>(queue), owner, completions, load);
        if (todo & todo - 1 && worked && must_stop()) break;
      }
      completions.write();
    }
    if (with_host) worked |= collect_from_host(status.state == kHostHasWork ? mine : nullptr);
  }
  return worked;
}

// Executes one batch from each command ring that has commands. Lane i passes the `posted` count of ring i,
// and `taken[i]` counts the commands of that ring that have been executed.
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
    // A batch has either copies and adds, or other atomics.
    u32 count = leading(first + lane() < end && command.source != kAtomic);
    if (count) {
      const bool adds_are_local = !__ballot_sync(kAllLanes, command.source == 0 && command.target != 0);
      Operation operation{command.source == kAddToOwn ? 0 : command.source, command.target, command.amount};
      count = independent_prefix(operation, count);
      LaneCopy loaded;
      loaded.load(operation.source, operation.lane_bytes());
      execute(copier, operation, loaded, Scope::kHost, adds_are_local);
    } else {
      count = leading(command.source == kAtomic);
      execute_atomics(command, count);
    }
    if (lane() == ring) store_relaxed(&control->executed[ring], taken[ring] = first + count);
  }
  return true;
}

}  // namespace engine
}  // namespace genever
