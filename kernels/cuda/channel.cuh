// Put, signal, wait and flush for Genever's own kernels, on the queues that NCCL's device code uses.
//
// One thread makes each call. A wait gives up at the deadline or on an error completion, and leaves
// the cause in the status word for the host; the caller then returns.
#pragma once

#include "mlx5.cuh"

namespace genever {

// NCCL's device structures for backend version 2; `gin-abi` names the fields.
struct SendQueue {
  u64 reserved_index, ready_index, unused0;
  u32 number, unused1[8];
  u16 depth, mask;
  mlx5::Slot* requests;
  u32* record;
  u64* doorbell;
  u64 unused2[9];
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

struct Window {
  const u32* remote_keys;
  u32 local_key;
};

// What a kernel receives by value; `src/channel.rs` declares the same.
struct Handle {
  const Context* contexts;
  u64* status;
  u64 timeout_ns;
  u32 context_count, rank, ranks, unused;
};

static_assert(sizeof(SendQueue) == 296 && sizeof(Context) == 88 && sizeof(Handle) == 40, "");

// The low byte of the status word. The signal or the peer stands above it.
enum Failure : u64 { kSignalTimedOut = 1, kQueueTimedOut = 2, kQueueFailed = 3 };

class Channel {
 public:
  __device__ Channel(const Handle& handle, u32 context)
      : handle_(handle), context_(handle.contexts[context % handle.context_count]) {}

  // Copies `bytes` to the peer, then adds 1 to its `signal`. Whoever sees the signal sees the bytes.
  // The source must be visible to the calling thread, and stay unchanged until `flush`.
  __device__ bool put_signal(u32 peer, const Window* target, u64 target_offset, const Window* source,
                             u64 source_offset, u64 bytes, u32 signal) const {
    using namespace mlx5;
    SendQueue& queue = context_.queues[peer];
    const u64 pieces = (bytes + kMaxTransfer - 1) / kMaxTransfer;
    const u64 first = atomicAdd(&queue.reserved_index, pieces + 1), last = first + pieces;
    if (last >= queue.depth && !wait_completion(peer, last - queue.depth)) return false;
    for (u64 piece = 0; piece < pieces; piece++) {
      const u64 at = piece * kMaxTransfer, to = target_offset + at, from = source_offset + at;
      const u32 length = bytes - at < kMaxTransfer ? bytes - at : kMaxTransfer;
      Segment* wqe = begin(queue, first + piece, kWrite, 3);
      wqe[1] = {high_word(to), low_word(to), target->remote_keys[peer], 0};
      wqe[2] = {swap_bytes(length), source->local_key, high_word(from), low_word(from)};
    }
    const u64 counter = 8 * (u64(signal) + context_.signal_offset);
    Segment* wqe = begin(queue, last, kAdd, 4);
    wqe[1] = {high_word(counter), low_word(counter), context_.signal_keys[peer], 0};
    wqe[2] = {high_word(1), low_word(1), 0, 0};
    wqe[3] = {swap_bytes(8), context_.sink_key, 0, 0};
    return ring(peer, first, last + 1);
  }

  __device__ u64* signal(u32 index) const { return &context_.signals[index]; }

  // Returns once this rank's signal has reached `least`.
  __device__ bool wait(u32 index, u64 least) const {
    return until([&] { return load_acquire(signal(index)) >= least; }, kSignalTimedOut, index);
  }

  // Returns once everything posted to the peer on this context is complete.
  __device__ bool flush(u32 peer) const {
    const u64 end = load_relaxed(&context_.queues[peer].reserved_index);
    return end == 0 || wait_completion(peer, end - 1);
  }

 private:
  __device__ static Segment* begin(SendQueue& queue, u64 index, u32 opcode, u32 segments) {
    Segment* wqe = queue.requests[index & queue.mask].segments;
    wqe[0] = {swap_bytes(u32(index & 0xffff) << 8 | opcode), swap_bytes(queue.number << 8 | segments),
              swap_bytes(mlx5::kCompletionWanted), 0};
    return wqe;
  }

  // Writers ring in the order of their slots, so the record only rises and needs no lock.
  __device__ bool ring(u32 peer, u64 first, u64 end) const {
    SendQueue& queue = context_.queues[peer];
    if (!until([&] { return load_relaxed(&queue.ready_index) == first; }, kQueueTimedOut, peer)) return false;
    fence_gpu();
    store_relaxed(queue.record, swap_bytes(end & 0xffff));
    fence_gpu();
    store_relaxed(&queue.ready_index, end);
    store_relaxed(queue.doorbell, u64(swap_bytes(queue.number << 8)) << 32 | swap_bytes(u32(end & 0xffff) << 8));
    return true;
  }

  __device__ bool wait_completion(u32 peer, u64 index) const {
    SendQueue& queue = context_.queues[peer];
    const u32* last_word = &queue.completions[index & queue.mask].segments[3].w;
    u32 kind = mlx5::kCqeSuccess;
    const auto arrived = [&] {
      const u64 seen = load_acquire(&queue.seen_index);
      if (index < seen) return true;
      // The ownership bit tells only two laps apart.
      const u32 op_own = load_acquire(last_word) >> 24;
      if (index >= seen + queue.depth || (op_own & 1) != ((index & queue.depth) != 0)) return false;
      kind = op_own >> 4;
      return true;
    };
    if (!until(arrived, kQueueTimedOut, peer)) return false;
    if (kind != mlx5::kCqeSuccess) return fail(kQueueFailed, peer);
    atomicMax(&queue.seen_index, index + 1);
    return true;
  }

  template <typename Condition>
  __device__ bool until(Condition condition, Failure failure, u32 subject) const {
    if (condition()) return true;
    const u64 due = now_ns() + handle_.timeout_ns;
    for (u32 spins = 1; !condition(); spins++) {
      if (spins % 1024) continue;
      // The host sets the status too, to end all waits.
      if (load_relaxed(handle_.status)) return false;
      if (now_ns() > due) return fail(failure, subject);
    }
    return true;
  }

  __device__ bool fail(Failure failure, u32 subject) const {
    store_relaxed(handle_.status, u64(subject) << 8 | failure);
    return false;
  }

  const Handle handle_;
  const Context& context_;
};

}  // namespace genever
