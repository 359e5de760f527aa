// Passing WQEs to the host, and completing what it has finished.
//
// Each step crosses PCIe, which takes microseconds. So where several queues need the same step, the
// lanes of a warp take it together, each for a queue of its own.
#pragma once

#include "engine/completion.cuh"

namespace genever {
namespace engine {

// The most WQEs that a lane passes on by itself. A whole warp is faster for more.
constexpr u32 kRelayedByLane = 4;

// How many WQEs a doorbell record announces beyond those fetched.
__device__ inline u32 announced(u32 record, u64 fetched) { return (swap_bytes(record) - u32(fetched)) & 0xffff; }

// Tells the host of `count` WQEs that the warp has put into the mirror ring. The whole warp calls this, and a
// lane with no WQEs passes 0.
__device__ inline void announce_to_host(Queue* shared, const Queue& queue, u32 count) {
  if (count && queue.state == kRunning) store_relaxed(&queue.mailbox->first, queue.fetched);
  publish(true);
  if (!count) return;
  store_relaxed(&queue.mailbox->end, queue.fetched + count);
  store_relaxed(&shared->state, kHostHasWork);
}

// Hands the WQEs of the first `count` lanes to the host.
__device__ inline void send_to_host(Queue* shared, const Queue& queue, const mlx5::Slot& wqe, u32 count) {
  if (lane() < count) queue.mirror[(queue.fetched + lane()) & (queue.mirror_depth - 1)] = wqe;
  announce_to_host(shared, queue, lane() == 0 ? count : 0);
}

// Hands a few WQEs of each lane's queue, if it has one, to the host. Returns whether any lane did.
__device__ inline bool send_each_to_host(Queue* shared) {
  Queue queue{};
  u32 count = 0;
  if (shared) {
    queue = snapshot(shared);
    // Pairs with the release fence that device code puts between its WQEs and the doorbell record.
    const u32 posted = announced(load_acquire(&shared->record), queue.fetched);
    const u32 room = queue.completed + queue.mirror_depth - queue.fetched;
    count = posted < room ? posted : room;
    count = count < kRelayedByLane ? count : kRelayedByLane;
  }
#pragma unroll 1
  for (u64 index = queue.fetched; index < queue.fetched + count; index++)
    queue.mirror[index & (queue.mirror_depth - 1)] = snapshot(&queue.requests[index & (queue.depth - 1)]);
  if (!__ballot_sync(kAllLanes, count)) return false;
  announce_to_host(shared, queue, count);
  if (count) store_relaxed(&shared->fetched, queue.fetched + count);
  return true;
}

// Completes what the host has finished of each lane's queue, if it has one. The host's word is
// (index << 8 | syndrome): all WQEs before the index succeeded, and with a syndrome the WQE at the index
// failed. Returns whether any lane completed anything.
__device__ inline bool collect_from_host(Queue* shared) {
  const Queue queue = shared ? snapshot(shared) : Queue{};
  const u64 word = shared ? load_acquire(&queue.mailbox->done) : 0, done = word >> 8;
  const u32 syndrome = word & 0xff;
  const bool has_progress = done > queue.completed || syndrome;
  if (!__ballot_sync(kAllLanes, has_progress)) return false;
  const u32 count = has_progress ? (syndrome ? queue.fetched : done) - queue.completed : 0;
  Completions::of(queue, queue.completed, count, done - queue.completed, syndrome).write();
  if (has_progress) store_relaxed(&shared->completed, done);
  publish(false);
  if (has_progress) store_relaxed(&shared->state, syndrome ? kFailed : done == queue.fetched ? kRunning : kHostHasWork);
  __syncwarp();
  return true;
}

}  // namespace engine
}  // namespace genever
