// Packets for kernels: receive, release and send on a port that genever_port_open has opened. genever.cuh
// includes this file, and says which threads call an operation.
//
// A CPU thread serves each queue. It uploads packets into a ring in GPU memory through the copy engines, and
// takes those that kernels send from a ring in pinned host memory. Neither direction needs a free SM.
#pragma once

#include "../genever.h"
#include "ptx.cuh"
#include "team.cuh"

namespace genever {

// Where a packet comes from, or goes to.
struct PortAddress {
  // An IPv6 address, or an IPv4 address as ::ffff:a.b.c.d. For a frame, the first six bytes are its source.
  u8 bytes[16];
  u32 scope;  // The index of the interface, for a link-local IPv6 address.
  u32 port;   // The UDP port, as a plain number.

  // The address a.b.c.d:port.
  __device__ static PortAddress ipv4(u8 a, u8 b, u8 c, u8 d, u16 port) {
    return {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, a, b, c, d}, 0, port};
  }
};

// The start of a slot. The packet's bytes follow it.
struct alignas(64) PortPacket {
  u64 sequence;     // Private.
  u64 arrival_ns;   // When Linux received the packet, by the host's CLOCK_REALTIME.
  u32 length;       // The bytes at data().
  u32 full_length;  // The bytes that arrived.
  PortAddress peer;
  u64 unused[2];

  // A datagram's payload or a whole frame, aligned to 64 bytes.
  __device__ const u8* data() const { return reinterpret_cast<const u8*>(this + 1); }

  // Returns true if the packet's end is missing, because it was longer than the port's `max_bytes`.
  __device__ bool is_truncated() const { return length < full_length; }
};

namespace detail {
namespace port {

// One queue's words in GPU memory. `kernels/src/port/mod.rs` says who writes each.
struct Rings {
  u64 published, unused0[15];
  u8* receive_slots;
  u8* send_slots;
  u64* releases;
  const u64* sent;
  u64 claimed, reserved, sent_seen, checked_ns, ended, unused1[7];
};

static_assert(sizeof(Rings) == 256 && sizeof(PortPacket) == 64 && sizeof(genever_port_device) == 48, "");

// Why an operation failed. This is the low byte of the status word, and the bits above it hold the queue's
// number or the packet's length.
enum Failure : u32 { kNoSuchQueue = 1, kTooLong, kCannotSend, kSendTimedOut };

// Each of these gives the first thread's `value` to the whole team. The team must synchronise between two calls.
__device__ inline u64 share(Thread, u64 value) { return value; }
__device__ inline u64 share(Warp, u64 value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ inline u64 share(Block block, u64 value) {
  __shared__ u64 word;
  if (block.rank() == 0) word = value;
  block.sync();
  return word;
}

}  // namespace port
}  // namespace detail

// Packets that one `receive` has returned, in the order of their arrival. They stay in place until `release`.
// A batch is a plain value, which may be handed to another team or to a later kernel.
class PortBatch {
 public:
  __device__ u32 size() const { return size_; }

  __device__ const PortPacket& operator[](u32 index) const {
    return *reinterpret_cast<const PortPacket*>(slots_ + ((first_ + index) & mask_) * stride_);
  }

 private:
  friend class PortQueue;

  const u8* slots_ = nullptr;
  u64 first_ = 0;
  u32 size_ = 0, mask_ = 0, stride_ = 0;
};

// A kernel's handle to one queue of a port. Any number of teams may share a queue, and each packet goes to
// one of them. An operation returns `false` after genever_port_abort or a failure. The kernel should then
// return, and genever_port_check on the host reports a failure's cause.
class PortQueue {
 public:
  // Any thread may construct a PortQueue, and doing so does not synchronise.
  __device__ PortQueue(const genever_port_device& port, u32 queue)
      : port_(port), rings_(static_cast<detail::port::Rings*>(port.rings) + queue), queue_(queue) {}

  // Waits until `least` packets are there or `timeout_ns` have passed, and takes up to `most` of them. After
  // the timeout the batch may be short or empty, which is no failure. Every thread of the team may read it.
  template <typename Team>
  __device__ bool receive(Team team, PortBatch& batch, u32 least, u32 most, u64 timeout_ns) const {
    batch = {};
    u64 first = 0, size = 0;
    if (!team.all(team.rank() != 0 || claim(least, most, timeout_ns, first, size))) return false;
    batch.first_ = detail::port::share(team, first);
    team.sync();
    batch.size_ = detail::port::share(team, size);
    batch.slots_ = rings_->receive_slots;
    batch.mask_ = port_.slots - 1;
    batch.stride_ = port_.stride;
    return true;
  }

  // Gives a batch of this queue back, once. No thread may read it afterwards. Batches may be released in any
  // order, but the ring fills up behind the oldest that is held.
  template <typename Team>
  __device__ void release(Team team, const PortBatch& batch) const {
    team.sync();
    if (team.rank() != 0 || batch.size_ == 0) return;
    fence_system();  // It pairs with the acquire in `Inbox::reclaim`.
    store_relaxed(rings_->releases + (batch.first_ & batch.mask_), batch.first_ + batch.size_);
  }

  // Sends `length` bytes as one datagram to `to`, or on a port of frames as one frame, ignoring `to`. The team
  // copies the bytes, so they may be changed or released on return. It waits while the send ring is full.
  template <typename Team>
  __device__ bool send(Team team, const PortAddress& to, const void* data, u32 length) const {
    u64 index = 0;
    if (!team.all(team.rank() != 0 || reserve(length, index))) return false;
    index = detail::port::share(team, index);
    PortPacket* slot = reinterpret_cast<PortPacket*>(rings_->send_slots + (index & (port_.send_slots - 1)) * port_.stride);
    copy(team, reinterpret_cast<u8*>(slot + 1), static_cast<const u8*>(data), length);
    if (team.rank() == 0) {
      slot->length = length;
      slot->peer = to;
    }
    team.sync();
    if (team.rank() != 0) return true;
    fence_system();  // It pairs with the acquire in `Outbox::peek`.
    store_relaxed(&slot->sequence, index + 1);
    return true;
  }

 private:
  // Records a failure in the status word and returns false. An earlier failure is kept.
  __device__ bool fail(detail::port::Failure failure, u32 subject) const {
    if (load_relaxed(port_.status) == 0) store_relaxed(port_.status, u64(subject) << 8 | failure);
    return false;
  }

  // Returns false once the status word is set, or at most kCheckIntervalNs later.
  __device__ bool is_open() const {
    // Reads of the status word cross PCIe and hold up the uploads, so each queue makes one in this time.
    constexpr u64 kCheckIntervalNs = 100000;
    if (queue_ >= port_.queues) return fail(detail::port::kNoSuchQueue, queue_);
    if (load_relaxed(&rings_->ended)) return false;
    const u64 checked = load_relaxed(&rings_->checked_ns), now = now_ns();
    if (now - checked < kCheckIntervalNs) return true;
    store_relaxed(&rings_->checked_ns, now);
    if (load_relaxed(port_.status) == 0) return true;
    store_relaxed(&rings_->ended, u64(1));
    return false;
  }

  __device__ static bool has_passed(u64 start, u64 timeout_ns) {
    const u64 now = now_ns();
    return now >= start && now - start >= timeout_ns;
  }

  // Takes the oldest packets that no other team has taken.
  __device__ bool claim(u32 least, u32 most, u64 timeout_ns, u64& first, u64& size) const {
    if (least > most) least = most;
    if (least > port_.slots) least = port_.slots;
    const u64 start = now_ns();
#pragma unroll 1
    while (is_open()) {
      // In this order, `published` is never behind `first`. Its acquire pairs with `Inbox::publish`.
      first = load_acquire(&rings_->claimed);
      size = load_acquire(&rings_->published) - first;
      if (size < least && !has_passed(start, timeout_ns)) continue;
      if (size > most) size = most;
      if (size == 0) return true;
      fence_gpu();
      if (atomicCAS(&rings_->claimed, first, first + size) == first) return true;
    }
    return false;
  }

  // Takes the next slot of the send ring, and waits until the CPU has sent what was in it.
  __device__ bool reserve(u32 length, u64& index) const {
    if (!is_open()) return false;
    if (port_.send_slots == 0) return fail(detail::port::kCannotSend, queue_);
    if (length > port_.max_bytes) return fail(detail::port::kTooLong, length);
    index = atomicAdd(&rings_->reserved, u64(1));
    const u64 start = now_ns();
#pragma unroll 1
    while (index >= load_acquire(&rings_->sent_seen) + port_.send_slots) {
      const u64 sent = load_acquire(rings_->sent);  // It pairs with the release in `Outbox::advance`.
      fence_gpu();
      atomicMax(&rings_->sent_seen, sent);
      if (index < sent + port_.send_slots) break;
      if (!is_open()) return false;
      if (has_passed(start, port_.timeout_ns)) return fail(detail::port::kSendTimedOut, queue_);
      pause_ns(2000);
    }
    return true;
  }

  // `to` is aligned. A source that is aligned too is copied in 16-byte segments.
  template <typename Team>
  __device__ static void copy(Team team, u8* to, const u8* from, u32 length) {
    const u32 segments = reinterpret_cast<u64>(from) % sizeof(Segment) ? 0 : length / sizeof(Segment);
    for (u32 at = team.rank(); at < segments; at += team.size())
      reinterpret_cast<Segment*>(to)[at] = reinterpret_cast<const Segment*>(from)[at];
    for (u32 at = segments * sizeof(Segment) + team.rank(); at < length; at += team.size()) to[at] = from[at];
  }

  genever_port_device port_;
  detail::port::Rings* rings_;
  u32 queue_;
};

}  // namespace genever
