// Serving one send queue with one warp.
//
// The warp executes a WQE itself when it is valid and both its ends are mapped GPU memory. Every
// other WQE goes to the host through the queue's mirror ring, bad ones too: the host has the only
// decoder that explains a fault. So do WQEs of several slots, and all atomics but 64-bit adds whose
// results are discarded. The two paths never overlap, which keeps the queue in order.
#pragma once

#include "engine/batch.cuh"
#include "engine/relay.cuh"

namespace genever {
namespace engine {

// From this length a copy takes longer than its decoding, so a backlog of them gains from more blocks.
constexpr u32 kBulkBytes = 2 << 10;
// A batch of this many WQEs counts as one such copy, however short they are.
constexpr u32 kLongBatch = 16;
// A warp that makes this many in one pass has a backlog.
constexpr u32 kBacklog = 3;

// Counts the bulk copies that a warp makes in one pass, to detect a backlog.
struct BacklogMeter {
  // A flag in shared memory, which the supervisor reads.
  volatile u32& has_backlog;
  u32 bulk = 0;

  __device__ void add(u32 batch, u32 my_bytes) {
    bulk += __popc(__ballot_sync(kAllLanes, lane() < batch && my_bytes >= kBulkBytes)) + (batch >= kLongBatch);
    if (bulk >= kBacklog) has_backlog = true;
  }
};

enum class Action { kExecute, kWait, kRelayToHost };

// The directory, with its first windows cached in shared memory, because the engine's fences keep emptying
// the L1 cache. Most processes have no more windows than that.
struct CachedDirectory {
  static constexpr u32 kCached = 256;
  Directory directory;
  WindowEntry cached[kCached];

  // A rank's part of the window with this big-endian key; empty if there is none. For a raw queue it also turns
  // `offset` from an address into an offset. An address before the part then lies far beyond it.
  __device__ View find(u32 big_endian_key, const Queue& queue, u32 rank, u64& offset) const {
    const u32 key = swap_bytes(big_endian_key), slot = key & 0xffff;
    WindowEntry window{};
    if (slot < directory.window_count) window = slot < kCached ? cached[slot] : directory.windows[slot];
    if (window.key != key || window.group != queue.group) return View{};
    if (queue.is_raw()) offset -= reinterpret_cast<const u64*>(window.views + queue.ranks())[rank];
    return window.views[rank];
  }
};

// The address of `length` bytes at `offset`, or 0 if they cannot be reached.
__device__ inline u64 resolve(View view, u64 offset, u64 length) {
  return view.base == 0 || length > view.length || offset > view.length - length ? 0 : view.base + offset;
}

// Whether a data segment names the sink, where results that nobody reads go.
__device__ inline bool is_sink(const Queue& queue, Segment data, u32 least) {
  const u32 length = swap_bytes(data.x), key = queue.is_raw() ? queue.sink_key() : kSinkKey;
  return swap_bytes(data.y) == key && mlx5::from_big_endian(data.z, data.w) == queue.sink_address() && least <= length && length <= 8;
}

// Returns the control segment of a raw queue's WQE. A NOP of two segments becomes one of one, and a masked add to
// a whole 64-bit word becomes a plain add.
__device__ inline Segment plain_control(const mlx5::Slot& wqe) {
  Segment control = wqe.segments[0];
  const u32 head = swap_bytes(control.x), index_bits = head & 0xffff00, kind = head ^ index_bits;
  const bool has_fields = wqe.segments[2].z | wqe.segments[2].w;
  if (kind == (mlx5::kMasked8Bytes << 24 | mlx5::kMaskedAdd) && !has_fields) control.x = swap_bytes(index_bits | mlx5::kAdd);
  if (kind == mlx5::kNop && (swap_bytes(control.y) & 0xff) == 2) control.y = swap_bytes(swap_bytes(control.y) - 1);
  return control;
}

__device__ inline Action check_wait(const Queue& queue, Segment wait) {
  if (!queue.awaited || swap_bytes(wait.w) != queue.awaited->number) return Action::kRelayToHost;
  // `completed` counts successes only, so a counter never reports a failed put.
  const u32 state = load_acquire(&queue.awaited->state);
  if (int(u32(load_acquire(&queue.awaited->completed)) - swap_bytes(wait.z)) > 0) return Action::kExecute;
  return state == kFailed ? Action::kRelayToHost : Action::kWait;
}

// Whether a control segment is that of WQE `index` of queue `number`.
__device__ inline bool has_header(Segment control, u32 index, u32 number) {
  return swap_bytes(control.x) >> 8 == (index & 0xffff) && swap_bytes(control.y) >> 8 == number;
}

// Decodes `wqe`, a copy of the ring's `slot`, into `operation`.
__device__ inline Action decode(const CachedDirectory& cache, const Queue& queue, u64 index,
                                 const mlx5::Slot* slot, const mlx5::Slot& wqe, Operation& operation) {
  Segment control = wqe.segments[0];
  if (queue.is_raw()) {
    // The host may hold the first slots of a WQE. The next one then has no control segment, whatever it resembles.
    if (queue.state == kHostHasWork) return Action::kRelayToHost;
    control = plain_control(wqe);
  }
  const u32 opcode = swap_bytes(control.x) & 0xff, segments = swap_bytes(control.y) & 0xff;
  if (!has_header(control, index, queue.number)) return Action::kRelayToHost;
  if (opcode == mlx5::kNop && segments == 1) return Action::kExecute;
  if (opcode == mlx5::kDump && segments == 2 && is_sink(queue, wqe.segments[1], 1)) return Action::kExecute;
  if (opcode == mlx5::kWait && segments == 2) return check_wait(queue, wqe.segments[1]);

  const Segment remote = wqe.segments[1], data = wqe.segments[2];
  const u32 length_field = swap_bytes(data.x);
  const bool is_add = opcode == mlx5::kAdd;
  const bool is_inline = opcode == mlx5::kWrite && length_field & mlx5::kInline;
  const u64 length = is_add ? 8 : is_inline ? length_field & ~mlx5::kInline : length_field;
  u64 remote_offset = mlx5::from_big_endian(remote.x, remote.y), local_offset = mlx5::from_big_endian(data.z, data.w);
  const View theirs = cache.find(remote.z, queue, queue.peer, remote_offset);
  const View ours = cache.find(data.y, queue, queue.rank, local_offset);
  const u64 remote_address = resolve(theirs, remote_offset, length), local_address = resolve(ours, local_offset, length);
  if (!remote_address || length == 0 || length > mlx5::kMaxTransfer) return Action::kRelayToHost;

  if (is_add) {
    if (segments != 4 || remote_address % 8 || !is_sink(queue, wqe.segments[3], 8) || !(queue.flags & kAddsDirectly))
      return Action::kRelayToHost;
    operation = {0, remote_address, mlx5::from_big_endian(data.x, data.y)};
  } else if (is_inline) {
    if (length > mlx5::kMaxInline || segments != 2 + (4 + length + 15) / 16) return Action::kRelayToHost;
    operation = {reinterpret_cast<u64>(&slot->segments[2].y), remote_address, length};
  } else if (local_address && segments == 3 && (opcode == mlx5::kWrite || opcode == mlx5::kRead)) {
    operation = opcode == mlx5::kWrite ? Operation{local_address, remote_address, length}
                                       : Operation{remote_address, local_address, length};
  } else {
    return Action::kRelayToHost;
  }
  return Action::kExecute;
}

// Pairs with the release fence that device code puts between its WQEs and the doorbell record.
__device__ inline u32 load_posted(const Queue* shared, u64 fetched) {
  const u32 record = __shfl_sync(kAllLanes, load_acquire(&shared->record), 0);
  __syncwarp();
  return announced(record, fetched);
}

__device__ inline bool differ(const mlx5::Slot& a, const mlx5::Slot& b) {
  u32 difference = 0;
#pragma unroll
  for (u32 i = 0; i < 4; i++) {
    const Segment x = a.segments[i], y = b.segments[i];
    difference |= (x.x ^ y.x) | (x.y ^ y.y) | (x.z ^ y.z) | (x.w ^ y.w);
  }
  return difference != 0;
}

// Takes one batch of WQEs from the queue. Returns true if it took any. If it executes them, lane `owner` is
// left with their CQEs in `completions`, and must write them.
//
// Device code takes over a microsecond from writing WQEs to announcing them, about as long as decoding them
// takes. So if none is announced, the warp decodes what it finds in the next slots meanwhile. Those slots may
// be half written, so they are executed only once the record announces it and the slots read the same again.
__device__ inline bool serve(const Copier& copier, const CachedDirectory& cache, Queue* shared, u32 owner,
                             Completions& completions, BacklogMeter& load) {
  constexpr u32 kPollsForRecord = 16;
  const Queue queue = snapshot(shared);
  u32 posted = load_posted(shared, queue.fetched);
  const bool early = posted == 0 && queue.state == kRunning && queue.flags & kMapped;

  const u64 index = queue.fetched + lane();
  u32 count;
  if (queue.state == kFailed) {
    count = leading(lane() < posted && lane() < queue.depth);
    Completions::of(queue, queue.fetched, count, 0, mlx5::kSyndromeFlushed).write_once();
  } else {
    const mlx5::Slot* slot = &queue.requests[index & (queue.depth - 1)];
    mlx5::Slot wqe{};
    Operation operation{};
    Action action = Action::kWait;
    const bool reads_slot = early || lane() < posted;
    if (reads_slot) wqe = snapshot(slot);
    // Read the doorbell record again while the loads of the slots are in flight.
    if (early) posted = load_posted(shared, queue.fetched);
    if (reads_slot) {
      action = queue.flags & kMapped ? decode(cache, queue, index, slot, wqe, operation) : Action::kRelayToHost;
    }
    count = leading(action == Action::kExecute && queue.state == kRunning);
    if (count) {
      const u32 bytes = operation.copies() ? operation.amount : 0;
      count = independent_prefix(operation, count);
      load.add(count, bytes);
      for (u32 polls = 0; posted == 0 && polls < kPollsForRecord; polls++) posted = load_posted(shared, queue.fetched);
      if (posted < count) return false;
      const mlx5::Slot again = early && lane() < count ? snapshot(slot) : wqe;
      LaneCopy loaded;
      loaded.load(operation.source, operation.lane_bytes());
      if (__ballot_sync(kAllLanes, differ(wqe, again))) return false;
      execute(copier, operation, loaded, queue.flags & kOtherGpu ? Scope::kOtherGpu : Scope::kThisGpu);
      if (lane() == owner) completions = Completions::of(queue, queue.fetched, count, count);
      if (lane() < count && bytes) add_relaxed(&shared->executed_bytes, bytes);
      if (lane() == 0) {
        add_relaxed(&shared->executed, count);
        store_relaxed(&shared->completed, queue.fetched + count);
      }
    } else {
      count = leading(!early && action == Action::kRelayToHost && index < queue.completed + queue.mirror_depth);
      if (count) send_to_host(shared, queue, wqe, count);
    }
  }
  if (lane() == 0 && count) store_relaxed(&shared->fetched, queue.fetched + count);
  __syncwarp();
  return count;
}

}  // namespace engine
}  // namespace genever
