// Posting to one send queue, for genever.cuh. Nothing in `detail` is API.
//
// A thread that posts first reserves slots by adding to `reserved_index`, and writes its work requests (WQEs)
// into them. It then waits until `ready_index` reaches its first slot, updates the doorbell record, rings the
// doorbell and advances `ready_index`. The queue's executor, which is Genever's engine or a ConnectX, writes
// one completion (CQE) for each slot.
#pragma once

#include "../genever.h"
#include "mlx5.cuh"

// A window's memory keys: an rkey for each rank, and this rank's lkey. They are big-endian, as in a WQE.
struct genever_device_window {
  const genever::u32* remote_keys;
  genever::u32 local_key;
};

namespace genever {
namespace detail {

// The doorbell mode: who executes a queue, and how a kernel tells it of new WQEs.
enum Way : u32 {
  kEngine,      // Genever's engine. Write the doorbell record, then a word that wakes the engine.
  kRecord,      // A ConnectX. Write the doorbell record, then the doorbell register (UAR).
  kRecordless,  // A ConnectX that needs no doorbell record. Write only the UAR.
  kBlueFlame,   // As kRecord, but a single WQE is copied whole to the UAR's BlueFlame register.
  kAssisted,    // A ConnectX that the doorbell proxy, a CPU thread, rings. Write a word of host memory.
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
  u64* tally;  // For kDirect: two counters, of the operations and the bytes that were stored directly.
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

// The barrier uses the first words of each context's signals: one for each of up to 16 steps, and one that
// counts the barriers passed.
constexpr u32 kBarrierSignals = 17;

// Why an operation failed. This is the low byte of the status word, and the bits above it hold the number of
// the signal or the peer concerned.
enum Failure : u32 {
  kSignalTimedOut = 1,
  kQueueTimedOut,
  kQueueFailed,
  kBarrierTimedOut,
  kNoSuchPeer,
  kNoSuchSignal,
  kTooLong,
};

// Records a failure in the status word and returns false. An earlier failure is kept, because later ones
// usually follow from it.
__device__ inline bool fail(const genever_device& device, Failure failure, u32 subject) {
  if (load_relaxed(device.status) == 0) store_relaxed(device.status, u64(subject) << 8 | failure);
  return false;
}

// Spins until `condition()` holds, and returns true. Returns false if the status word is set, or after the
// timeout, which it records as `failure`. The condition may change `subject`.
template <typename Condition>
__device__ inline bool until(const genever_device& device, Condition condition, Failure failure, const u32& subject) {
  u64 since = 0;
#pragma unroll 1
  for (u32 spins = 1; !condition(); spins++) {
    if (spins % 1024) continue;
    // The status word is in host memory, so it is read rarely. The host also sets it, to abort all waits.
    if (load_relaxed(device.status)) return false;
    const u64 now = now_ns();
    if (since == 0) since = now;
    if (now > since && now - since > device.timeout_ns) return fail(device, failure, subject);
  }
  return true;
}

// An offset in a window, with the big-endian lkey or rkey of that window.
struct Address {
  u64 offset;
  u32 key;
};

// Posts WQEs to the send queue toward `peer`. Each method is called by one thread, and does not synchronise
// with others. A method that returns a bool returns false on failure, unless it says otherwise.
struct Poster {
  const genever_device& device;
  SendQueue* queue;
  u32 peer;

  // Reserves `count` consecutive slots and sets `first` to the index of the first. Waits until the WQEs that
  // last used those slots have completed.
  __device__ bool reserve(u64 count, u64& first) const {
    if (count > queue->depth) return fail(device, kTooLong, peer);
    first = atomicAdd(&queue->reserved_index, count);
    if (first + count <= queue->depth) return true;
    const u64 last = first + count - 1 - queue->depth;
    if (last < load_acquire(&queue->seen_index)) return true;
    // A later completion stands for all before it, and spares the next posters the load of a CQE.
    u32 kind = mlx5::kCqeSuccess;
    return (has_ended(last + queue->depth / 2, kind) && kind == mlx5::kCqeSuccess) || wait_completion(last);
  }

  // Writes an RDMA write or read into the reserved slot `index`. `far` is on the peer, and `near` on this
  // rank.
  __device__ void transfer(u64 index, u32 opcode, Address far, Address near, u32 bytes) const {
    Segment* wqe = begin(index, opcode, 3);
    wqe[1] = remote_segment(far);
    wqe[2] = data_segment(near, bytes);
  }

  // Writes an RDMA write into slot `index` that carries the low `bytes` bytes of `bits` inline.
  __device__ void write_inline(u64 index, Address far, u64 bits, u32 bytes) const {
    Segment* wqe = begin(index, mlx5::kWrite, 3);
    wqe[1] = remote_segment(far);
    wqe[2] = {swap_bytes(bytes | mlx5::kInline), u32(bits), u32(bits >> 32), 0};
  }

  // Writes an atomic fetch-and-add into slot `index`. The old value goes to the sink, which nobody reads.
  __device__ void add(u64 index, Address far, u64 amount, u32 sink_key) const {
    Segment* wqe = begin(index, mlx5::kAdd, 4);
    wqe[1] = remote_segment(far);
    wqe[2] = {mlx5::high_word(amount), mlx5::low_word(amount), 0, 0};
    wqe[3] = data_segment({0, sink_key}, 8);
  }

  // Writes an atomic on the 64-bit word `far` into slot `index`. The old value goes to `near`. `value` is the
  // addend or the new value, and only a compare-and-swap has an `expected` one.
  __device__ void atomic(u64 index, u32 opcode, Address far, Address near, u64 value, u64 expected) const {
    Segment* wqe = begin(index, opcode, 4);
    wqe[1] = remote_segment(far);
    wqe[2] = {mlx5::high_word(value), mlx5::low_word(value), mlx5::high_word(expected), mlx5::low_word(expected)};
    wqe[3] = data_segment(near, 8);
  }

  // Writes a DUMP WQE into slot `index`, to follow a get. It makes the NIC read GPU memory, which flushes the
  // get's PCIe writes to the GPU before this WQE completes. Its fence flag keeps it, and all later WQEs, from
  // starting before the earlier gets have finished.
  __device__ void settle(u64 index, u32 sink_key) const {
    begin(index, mlx5::kDump, 2, kFence)[1] = data_segment({0, sink_key}, 1);
  }

  // Hands the slots from `first` up to `end` to the executor. Threads ring in the order of their slots, so
  // the doorbell record only rises and needs no lock.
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

  // Waits until every WQE that has been reserved so far has completed.
  __device__ bool flush() const {
    const u64 end = load_relaxed(&queue->reserved_index);
    if (queue->way == kDirect) fence_system();
    return end == 0 || wait_completion(end - 1);
  }

  // Returns true if every WQE that has been reserved so far has completed successfully. It does not wait.
  __device__ bool is_empty() const {
    const u64 end = load_relaxed(&queue->reserved_index);
    u32 kind = mlx5::kCqeSuccess;
    return end == 0 || (has_ended(end - 1, kind) && kind == mlx5::kCqeSuccess);
  }

 private:
  static constexpr u32 kFence = 0x80;
  // The lock bit of `register_state`. The other bits are the offset of the BlueFlame half to write next.
  static constexpr u32 kTaken = 1;

  // The value to write to the doorbell: the index `end` and the queue's number, as a control segment starts.
  __device__ u64 announcement(u64 end) const {
    return u64(swap_bytes(queue->number << 8)) << 32 | swap_bytes(u32(end & 0xffff) << 8);
  }

  // Rings a ConnectX. The NIC or the doorbell proxy reads what is written, so the fences have system scope.
  // `ready_index` advances only after the doorbell has been rung, so doorbell values never go backward.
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

  // Rings through the BlueFlame register, which several queues share. A thread locks it, and successive
  // threads use its two halves in turn.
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

  // Writes the control segment of the WQE in slot `index`, and returns the slot's segments.
  __device__ Segment* begin(u64 index, u32 opcode, u32 segments, u32 flags = 0) const {
    Segment* wqe = queue->requests[index & queue->mask].segments;
    wqe[0] = {swap_bytes(u32(index & 0xffff) << 8 | opcode), swap_bytes(queue->number << 8 | segments),
              swap_bytes(mlx5::kCompletionWanted | flags), 0};
    return wqe;
  }

  // Returns true if WQE `index` has completed, and sets `kind` to the opcode of its CQE. `kind` is left
  // unchanged if `seen_index` already shows that the WQE succeeded.
  __device__ bool has_ended(u64 index, u32& kind) const {
    const u64 seen = load_acquire(&queue->seen_index);
    if (index < seen) return true;
    // The ownership bit distinguishes only two consecutive laps of the ring, so a later index cannot be
    // tested.
    const u32 op_own = load_acquire(&queue->completions[index & queue->mask].segments[3].w) >> 24;
    if (index >= seen + queue->depth || (op_own & 1) != ((index & queue->depth) != 0)) return false;
    kind = op_own >> 4;
    if (kind == mlx5::kCqeSuccess) atomicMax(&queue->seen_index, index + 1);
    return true;
  }

  // Waits for WQE `index` to complete. An error CQE is a failure.
  __device__ bool wait_completion(u64 index) const {
    u32 kind = mlx5::kCqeSuccess;
    if (!until(device, [&] { return has_ended(index, kind); }, kQueueTimedOut, peer)) return false;
    return kind == mlx5::kCqeSuccess || fail(device, kQueueFailed, peer);
  }
};

}  // namespace detail
}  // namespace genever
