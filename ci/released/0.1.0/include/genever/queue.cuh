// Posting to one send queue, for genever.cuh. Nothing in `detail` is API.
//
// A writer reserves slots by adding to `reserved_index`, fills them, and publishes them when
// `ready_index` reaches its first slot: doorbell record first, then the doorbell. Whoever executes the
// queue writes one completion for each slot.
#pragma once

#include "../genever.h"
#include "mlx5.cuh"

// Keys are big-endian, as work requests carry them.
struct genever_device_window {
  const genever::u32* remote_keys;
  genever::u32 local_key;
};

namespace genever {
namespace detail {

// Who executes a queue, and how it learns of new work requests.
enum Way : u32 {
  kEngine,      // Genever's engine: the record, and a word that wakes it.
  kRecord,      // A ConnectX: the record, then its register.
  kRecordless,  // A ConnectX that needs no record.
  kBlueFlame,   // As kRecord, but a lone work request goes to the register whole.
  kAssisted,    // A ConnectX that a CPU thread rings: the doorbell is a word of host memory.
  kDirect,      // As kEngine, toward a peer whose memory this GPU can also store and add to.
};

// NCCL's device structures for backend version 2; `gin-abi` names the fields. `way` and the three after it
// are Genever's, in bytes that NCCL reserves.
struct SendQueue {
  u64 reserved_index, ready_index, unused0;
  u32 number, unused1[8];
  u16 depth, mask;
  mlx5::Slot* requests;
  u32* record;
  u64* doorbell;
  Way way;
  u32 half_bytes;
  u32* register_state;
  u64* tally;  // For kDirect: operations and bytes so far.
  u64 unused2[6];
  mlx5::Slot* completions;
  u64 unused3[2], seen_index, unused4[13];
};

struct Context {
  SendQueue* queues;
  u64 unused0[4];
  u64* signals;
  const u32* signal_keys;
  u32 unused1, signal_offset, sink_key, unused2[5];
};

static_assert(sizeof(SendQueue) == 296 && sizeof(Context) == 88 && sizeof(genever_device) == 40, "");

// Each context's signals begin with the barrier's: one for each doubling of the ranks, and a count.
constexpr u32 kBarrierSignals = 17;

// The low byte of the status word. The signal or the peer stands above it.
enum Failure : u32 {
  kSignalTimedOut = 1,
  kQueueTimedOut,
  kQueueFailed,
  kBarrierTimedOut,
  kNoSuchPeer,
  kNoSuchSignal,
  kTooLong,
};

// Keeps an earlier cause, which the later ones usually follow from.
__device__ inline bool fail(const genever_device& device, Failure failure, u32 subject) {
  if (load_relaxed(device.status) == 0) store_relaxed(device.status, u64(subject) << 8 | failure);
  return false;
}

template <typename Condition>
__device__ inline bool until(const genever_device& device, Condition condition, Failure failure, u32 subject) {
  u64 since = 0;
#pragma unroll 1
  for (u32 spins = 1; !condition(); spins++) {
    if (spins % 1024) continue;
    // The status lies across PCIe, so it is read rarely. The host sets it too, to end all waits.
    if (load_relaxed(device.status)) return false;
    const u64 now = now_ns();
    if (since == 0) since = now;
    if (now > since && now - since > device.timeout_ns) return fail(device, failure, subject);
  }
  return true;
}

struct Address {
  u64 offset;
  u32 key;
};

struct Poster {
  const genever_device& device;
  SendQueue* queue;
  u32 peer;

  // Takes `count` slots from `first` on, and waits until their last users have completed.
  __device__ bool reserve(u64 count, u64& first) const {
    if (count > queue->depth) return fail(device, kTooLong, peer);
    first = atomicAdd(&queue->reserved_index, count);
    return first + count <= queue->depth || wait_completion(first + count - 1 - queue->depth);
  }

  __device__ void transfer(u64 index, u32 opcode, Address far, Address near, u32 bytes) const {
    Segment* wqe = begin(index, opcode, 3);
    wqe[1] = remote_segment(far);
    wqe[2] = data_segment(near, bytes);
  }

  __device__ void write_inline(u64 index, Address far, u64 bits, u32 bytes) const {
    Segment* wqe = begin(index, mlx5::kWrite, 3);
    wqe[1] = remote_segment(far);
    wqe[2] = {swap_bytes(bytes | mlx5::kInline), u32(bits), u32(bits >> 32), 0};
  }

  __device__ void add(u64 index, Address far, u64 amount, u32 sink_key) const {
    Segment* wqe = begin(index, mlx5::kAdd, 4);
    wqe[1] = remote_segment(far);
    wqe[2] = {mlx5::high_word(amount), mlx5::low_word(amount), 0, 0};
    wqe[3] = data_segment({0, sink_key}, 8);
  }

  // Makes a NIC read GPU memory, which pushes its earlier writes there ahead of this completion. The
  // fence keeps this and all later requests behind the gets, which they could otherwise pass.
  __device__ void settle(u64 index, u32 sink_key) const {
    begin(index, mlx5::kDump, 2, kFence)[1] = data_segment({0, sink_key}, 1);
  }

  // Writers ring in the order of their slots, so the record only rises and needs no lock.
  __device__ bool ring(u64 first, u64 end) const {
    const Way way = queue->way;
    if (!until(device, [&] { return load_relaxed(&queue->ready_index) == first; }, kQueueTimedOut, peer)) return false;
    if (way != kEngine && way != kDirect) return ring_card(way, first, end);
    fence_gpu();
    store_relaxed(queue->record, swap_bytes(end & 0xffff));
    fence_gpu();
    store_relaxed(&queue->ready_index, end);
    store_relaxed(queue->doorbell, announcement(end));
    return true;
  }

  __device__ bool flush() const {
    const u64 end = load_relaxed(&queue->reserved_index);
    if (queue->way == kDirect) fence_system();
    return end == 0 || wait_completion(end - 1);
  }

  // Whether all that was posted has succeeded.
  __device__ bool is_empty() const {
    const u64 end = load_relaxed(&queue->reserved_index);
    u32 kind = mlx5::kCqeSuccess;
    return end == 0 || (has_ended(end - 1, kind) && kind == mlx5::kCqeSuccess);
  }

 private:
  static constexpr u32 kFence = 0x80;
  // In `register_state`, beside the offset of the half to write next.
  static constexpr u32 kTaken = 1;

  __device__ u64 announcement(u64 end) const {
    return u64(swap_bytes(queue->number << 8)) << 32 | swap_bytes(u32(end & 0xffff) << 8);
  }

  // The reader is beyond this GPU, so fences have system scope. The next writer is let in only after
  // the doorbell, which therefore never goes back.
  __device__ bool ring_card(Way way, u64 first, u64 end) const {
    fence_system();
    if (way == kRecord || way == kBlueFlame) {
      store_relaxed(queue->record, swap_bytes(end & 0xffff));
      fence_system();
    }
    if (way == kAssisted) store_relaxed(queue->doorbell, end);
    else if (way != kBlueFlame) store_register(queue->doorbell, announcement(end));
    else if (!blue_flame(first, end)) return false;
    fence_gpu();
    store_relaxed(&queue->ready_index, end);
    return true;
  }

  // Queues share the register. One writer at a time has it, and they use its two halves in turn.
  __device__ bool blue_flame(u64 first, u64 end) const {
    u32 half;
    const auto take = [&] {
      half = load_relaxed(queue->register_state);
      return !(half & kTaken) && atomicCAS(queue->register_state, half, half | kTaken) == half;
    };
    if (!until(device, take, kQueueTimedOut, peer)) return false;
    fence_gpu();
    u64* to = queue->doorbell + half / sizeof(u64);
    if (end - first == 1) {
      const Segment* wqe = queue->requests[first & queue->mask].segments;
      const mlx5::Slot whole = {{load_fresh(wqe), load_fresh(wqe + 1), load_fresh(wqe + 2), load_fresh(wqe + 3)}};
#pragma unroll
      for (u32 at = 0; at < 4; at++) store_register(reinterpret_cast<Segment*>(to) + at, whole.segments[at]);
    } else {
      store_register(to, announcement(end));
    }
    fence_system();
    store_relaxed(queue->register_state, half ^ queue->half_bytes);
    return true;
  }

  __device__ static Segment remote_segment(Address at) {
    return {mlx5::high_word(at.offset), mlx5::low_word(at.offset), at.key, 0};
  }

  __device__ static Segment data_segment(Address at, u32 bytes) {
    return {swap_bytes(bytes), at.key, mlx5::high_word(at.offset), mlx5::low_word(at.offset)};
  }

  __device__ Segment* begin(u64 index, u32 opcode, u32 segments, u32 flags = 0) const {
    Segment* wqe = queue->requests[index & queue->mask].segments;
    wqe[0] = {swap_bytes(u32(index & 0xffff) << 8 | opcode), swap_bytes(queue->number << 8 | segments),
              swap_bytes(mlx5::kCompletionWanted | flags), 0};
    return wqe;
  }

  // Leaves `kind` alone for a WQE that is known to have succeeded.
  __device__ bool has_ended(u64 index, u32& kind) const {
    const u64 seen = load_acquire(&queue->seen_index);
    if (index < seen) return true;
    // The ownership bit tells only two laps apart.
    const u32 op_own = load_acquire(&queue->completions[index & queue->mask].segments[3].w) >> 24;
    if (index >= seen + queue->depth || (op_own & 1) != ((index & queue->depth) != 0)) return false;
    kind = op_own >> 4;
    if (kind == mlx5::kCqeSuccess) atomicMax(&queue->seen_index, index + 1);
    return true;
  }

  __device__ bool wait_completion(u64 index) const {
    u32 kind = mlx5::kCqeSuccess;
    if (!until(device, [&] { return has_ended(index, kind); }, kQueueTimedOut, peer)) return false;
    return kind == mlx5::kCqeSuccess || fail(device, kQueueFailed, peer);
  }
};

}  // namespace detail
}  // namespace genever
