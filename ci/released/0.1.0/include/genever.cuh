// Genever's device API: put, get, signal, wait, flush and barrier, from inside a kernel.
//
// It writes the mlx5 work requests that NCCL's device code writes, so one binary runs on every link.
// Only a signal with a few words goes straight to a peer whose memory is mapped.
// It needs C++17, compute capability 8.0, and no CUDA or NCCL header.
//
// Each verb takes a team: Thread{}, Warp{} or Block{}. All of the team's threads call it with the same
// arguments, it acts once, and all get the same answer. `false` means that a wait gave up or an
// argument was out of range; the kernel should return, and genever_check on the host says why.
#pragma once

#include "genever.h"
#include "genever/direct.cuh"
#include "genever/team.cuh"

namespace genever {

// A byte of a window, on whichever rank the verb names.
struct Place {
  const genever_device_window* window;
  u64 offset;
};

// What to add to which of the peer's 64-bit values: a signal of the context, or a word of a window.
struct Signal {
  __device__ Signal(u32 index, u64 amount = 1) : place{nullptr, index}, amount(amount) {}
  __device__ Signal(Place word, u64 amount = 1) : place(word), amount(amount) {}

  Place place;
  u64 amount;
};

// One context: a queue to each rank, signals, and a barrier. Operations on one queue take effect in
// order. Any number of teams may share a context.
class Channel {
 public:
  // Contexts wrap around, so blockIdx.x will do.
  __device__ Channel(const genever_device& device, u32 context)
      : device_(device), context_(static_cast<const detail::Context*>(device.queues) + context % device.contexts) {}

  // Copies `bytes` to the peer, with all that the team has written to them. The source must stay
  // unchanged until `flush`.
  template <typename Team>
  __device__ bool put(Team team, u32 peer, Place to, Place from, u64 bytes) const {
    return once(team, [&] { return transfer(mlx5::kWrite, peer, to, from, bytes, nullptr); });
  }

  // `put`, then `signal`. Whoever sees the signal sees the bytes.
  template <typename Team>
  __device__ bool put_signal(Team team, u32 peer, Place to, Place from, u64 bytes, Signal signal) const {
    return once(team, [&] { return transfer(mlx5::kWrite, peer, to, from, bytes, &signal); });
  }

  // Adds to a value of the peer. Whoever sees the sum sees this queue's earlier puts.
  template <typename Team>
  __device__ bool signal(Team team, u32 peer, Signal signal) const {
    return put_signal(team, peer, {}, {}, 0, signal);
  }

  // Copies `bytes` from the peer. They can be read after `flush`.
  template <typename Team>
  __device__ bool get(Team team, u32 peer, Place to, Place from, u64 bytes) const {
    return once(team, [&] { return transfer(mlx5::kRead, peer, from, to, bytes, nullptr); });
  }

  // Stores a value of up to 8 bytes at the peer. It travels in the work request and needs no source.
  template <typename Team, typename T>
  __device__ bool put_value(Team team, u32 peer, Place to, T value) const {
    static_assert(sizeof(T) <= 8, "a value has at most 8 bytes");
    u64 bits = 0;
    memcpy(&bits, &value, sizeof(T));
    return once(team, [&] {
      u64 index;
      if (!has_peer(peer) || !queue(peer).reserve(1, index)) return false;
      queue(peer).write_inline(index, remote(to, peer), bits, sizeof(T));
      return queue(peer).ring(index, index + 1);
    });
  }

  // One put from each lane of a warp, to one peer: the warp reserves its slots together and rings once.
  // Each lane names its own places and up to 1 GiB; a lane with nothing to send passes 0 bytes.
  __device__ bool put_each(Warp warp, u32 peer, Place to, Place from, u64 bytes) const {
    if (!warp.all(has_peer(peer) && (bytes <= mlx5::kMaxTransfer || fail(detail::kTooLong, peer)))) return false;
    const u32 senders = __ballot_sync(kAllLanes, bytes > 0), count = __popc(senders);
    if (count == 0) return true;
    u64 first = 0;
    if (!once(warp, [&] { return queue(peer).reserve(count, first); })) return false;
    first = __shfl_sync(kAllLanes, first, 0);
    const u64 index = first + __popc(senders & ((1u << warp.rank()) - 1));
    if (bytes > 0) queue(peer).transfer(index, mlx5::kWrite, remote(to, peer), local(from), bytes);
    return once(warp, [&] { return queue(peer).ring(first, first + count); });
  }

  // Returns once this rank's signal has reached `least`. Signals only count upward.
  template <typename Team>
  __device__ bool wait(Team team, u32 signal, u64 least) const {
    return once(team, [&] { return has_signal(signal) && reach(user_signals() + signal, least, signal); });
  }

  // The same for a word in this rank's part of a window. `label` names the wait if it times out.
  template <typename Team>
  __device__ bool wait_word(Team team, const u64* word, u64 least, u32 label = 0) const {
    return once(team, [&] { return reach(word, least, label); });
  }

  // Returns once all that was posted to the peer on this context has landed.
  template <typename Team>
  __device__ bool flush(Team team, u32 peer) const {
    return once(team, [&] { return has_peer(peer) && queue(peer).flush(); });
  }

  // The same for every peer.
  template <typename Team>
  __device__ bool flush(Team team) const {
    team.sync();
    bool ok = true;
    for (u32 peer = team.rank(); ok && peer < device_.ranks; peer += team.size()) ok = queue(peer).flush();
    return team.all(ok);
  }

  // Returns once one team of every rank has called it on this context, and all that they had posted
  // there has landed. On each rank, one team at a time may be in a context's barrier.
  template <typename Team>
  __device__ bool barrier(Team team) const {
    return flush(team) && once(team, [&] { return disseminate(); });
  }

 private:
  template <typename Team, typename Action>
  __device__ static bool once(Team team, Action action) {
    team.sync();
    return team.all(team.rank() != 0 || action());
  }

  __device__ detail::Poster queue(u32 peer) const { return {device_, context_->queues + peer, peer}; }
  __device__ u64* user_signals() const { return context_->signals + detail::kBarrierSignals; }
  __device__ bool fail(detail::Failure failure, u32 subject) const { return detail::fail(device_, failure, subject); }
  __device__ bool has_peer(u32 peer) const { return peer < device_.ranks || fail(detail::kNoSuchPeer, peer); }
  __device__ bool has_signal(u64 index) const { return index < device_.signals || fail(detail::kNoSuchSignal, index); }

  __device__ static detail::Address local(Place place) { return {place.offset, place.window->local_key}; }
  __device__ static detail::Address remote(Place place, u32 peer) { return {place.offset, place.window->remote_keys[peer]}; }

  // These count the barrier's signals too.
  __device__ u64 signal_offset(u64 index) const { return sizeof(u64) * (index + context_->signal_offset); }
  __device__ detail::Address remote_signal(u64 index, u32 peer) const { return {signal_offset(index), context_->signal_keys[peer]}; }

  __device__ bool reach(const u64* word, u64 least, u32 label) const {
    return detail::until(device_, [&] { return load_acquire(word) >= least; }, detail::kSignalTimedOut, label);
  }

  __device__ bool store_directly(const detail::Poster& poster, Place far, Place near, u32 bytes, Signal signal) const {
    using detail::Views;
    if (poster.queue->way != detail::kDirect) return false;
    const u32 ranks = device_.ranks, peer = poster.peer;
    const Place word = signal.place;
    const Views signals = word.window ? Views(word.window, ranks) : Views(context_->signal_keys, ranks);
    const u64 offset = word.window ? word.offset : signal_offset(detail::kBarrierSignals + word.offset);
    detail::Direct direct{nullptr, nullptr, bytes, signals.words(peer, offset, sizeof(u64)), signal.amount};
    if (bytes) {
      direct.target = Views(far.window, ranks).words(peer, far.offset, bytes);
      direct.source = Views(near.window, ranks).words(device_.rank, near.offset, bytes);
    }
    return direct.deliver(poster);
  }

  __device__ bool transfer(u32 opcode, u32 peer, Place far, Place near, u64 bytes, const Signal* signal) const {
    if (!has_peer(peer) || (signal && !signal->place.window && !has_signal(signal->place.offset))) return false;
    const detail::Poster poster = queue(peer);
    if (signal && bytes <= detail::Direct::kWords * sizeof(u64) && store_directly(poster, far, near, bytes, *signal)) return true;
    const u64 pieces = bytes / mlx5::kMaxTransfer + (bytes % mlx5::kMaxTransfer != 0);
    const bool settles = opcode == mlx5::kRead && pieces > 0;
    const u64 count = pieces + (signal || settles);
    u64 first;
    if (count == 0) return true;
    if (!poster.reserve(count, first)) return false;
#pragma unroll 1
    for (u64 piece = 0; piece < pieces; piece++) {
      const u64 at = piece * mlx5::kMaxTransfer, left = bytes - at;
      poster.transfer(first + piece, opcode, remote({far.window, far.offset + at}, peer),
                      local({near.window, near.offset + at}), left < mlx5::kMaxTransfer ? left : mlx5::kMaxTransfer);
    }
    if (settles) poster.settle(first + pieces, context_->sink_key);
    if (signal) {
      const Place word = signal->place;
      poster.add(first + pieces, word.window ? remote(word, peer) : remote_signal(detail::kBarrierSignals + word.offset, peer),
                 signal->amount, context_->sink_key);
    }
    return poster.ring(first, first + count);
  }

  // In step k each rank tells the rank 2^k after it. The last of the barrier's words counts barriers.
  __device__ bool disseminate() const {
    u64* passed = user_signals() - 1;
    const u64 epoch = load_relaxed(passed) + 1;
    for (u32 step = 0; 1u << step < device_.ranks; step++) {
      const u32 peer = (device_.rank + (1u << step)) % device_.ranks;
      const u64* word = context_->signals + step;
      u64 index;
      if (!queue(peer).reserve(1, index)) return false;
      queue(peer).add(index, remote_signal(step, peer), 1, context_->sink_key);
      if (!queue(peer).ring(index, index + 1)) return false;
      if (!detail::until(device_, [&] { return load_acquire(word) >= epoch; }, detail::kBarrierTimedOut, step)) return false;
    }
    store_relaxed(passed, epoch);
    return true;
  }

  genever_device device_;
  const detail::Context* context_;
};

}  // namespace genever
