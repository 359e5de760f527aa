// Genever's device API: put, get, signal, atomics, wait, flush and barrier, from inside a kernel.
// genever/port.cuh adds the receiving and sending of packets.
//
// It posts the same mlx5 work requests (WQEs) as NCCL's device code, so one binary runs on every link. The
// one exception is a signal with at most 64 bytes of data, which may be stored directly to a peer whose
// memory is mapped. This header needs C++17 and compute capability 8.0, and no CUDA or NCCL header.
//
// Which threads call: the first argument of every operation is a team, which is Thread{}, Warp{} or Block{}.
// All threads of the team must make the call, with the same arguments (put_each is the exception). The call
// synchronises the team and performs the operation once.
//
// What is visible: put, put_signal, put_value, put_each, signal, get, fetch_add and compare_swap return once
// the operation is posted, which may be before it has taken effect. They wait only for room in the queue and for
// earlier posters. wait, wait_word, flush and barrier are the calls that wait for an effect.
//
// Failures: every operation returns the same result to all threads of the team. `false` means that a wait
// timed out or was aborted, that the queue failed, or that an argument was out of range. The kernel should
// then return, and genever_check on the host reports the cause.
#pragma once

#include "genever.h"
#include "genever/direct.cuh"
#include "genever/port.cuh"
#include "genever/team.cuh"

namespace genever {

// A location in registered memory: a window and a byte offset in it. Each operation says whether it means
// this rank's part of the window or the peer's.
struct Place {
  const genever_device_window* window;
  u64 offset;
};

// A 64-bit counter on the peer, and the amount to add to it. The counter is either the context's signal
// `index`, or an 8-byte aligned word of a window.
struct Signal {
  __device__ Signal(u32 index, u64 amount = 1) : place{nullptr, index}, amount(amount) {}
  __device__ Signal(Place word, u64 amount = 1) : place(word), amount(amount) {}

  Place place;
  u64 amount;
};

// A kernel's handle to one context, which has a send queue to each rank, its own signals and one barrier.
// Operations on the same queue take effect in the order in which they were posted. Any number of teams may
// share a context.
class Channel {
 public:
  // Selects context `context % device.contexts`, so blockIdx.x is a valid argument. Any thread may construct
  // a Channel, and doing so does not synchronise.
  __device__ Channel(const genever_device& device, u32 context)
      : device_(device), context_(static_cast<const detail::Context*>(device.queues) + context % device.contexts) {}

  // Posts a copy of `bytes` bytes from `from` on this rank to `to` on `peer`. The copy includes everything
  // that any thread of the team wrote to the source before the call. The source must stay unchanged until
  // `flush` has returned.
  template <typename Team>
  __device__ bool put(Team team, u32 peer, Place to, Place from, u64 bytes) const {
    return once(team, [&] { return transfer(mlx5::kWrite, peer, to, from, bytes, nullptr); });
  }

  // Posts a `put` followed by a `signal`. A thread on the peer whose wait sees the signal also sees the
  // bytes. The source must stay unchanged until `flush` has returned.
  template <typename Team>
  __device__ bool put_signal(Team team, u32 peer, Place to, Place from, u64 bytes, Signal signal) const {
    return once(team, [&] { return transfer(mlx5::kWrite, peer, to, from, bytes, &signal); });
  }

  // Posts an atomic add to a counter on `peer`. A thread on the peer whose wait sees the new value also sees
  // all puts that were posted to that peer on this context before the signal.
  template <typename Team>
  __device__ bool signal(Team team, u32 peer, Signal signal) const {
    return put_signal(team, peer, {}, {}, 0, signal);
  }

  // Posts a copy of `bytes` bytes from `from` on `peer` to `to` on this rank. The bytes may be read once
  // `flush` has returned.
  template <typename Team>
  __device__ bool get(Team team, u32 peer, Place to, Place from, u64 bytes) const {
    return once(team, [&] { return transfer(mlx5::kRead, peer, from, to, bytes, nullptr); });
  }

  // Posts an atomic add of `amount` to the 64-bit `word` on `peer`. The word's old value may be read at `old`
  // on this rank once `flush` has returned. Both places must be 8-byte aligned.
  template <typename Team>
  __device__ bool fetch_add(Team team, u32 peer, Place old, Place word, u64 amount) const {
    return once(team, [&] { return fetch(mlx5::kAdd, peer, word, old, amount, 0); });
  }

  // Like `fetch_add`, but replaces the word with `value` if it is `expected`.
  template <typename Team>
  __device__ bool compare_swap(Team team, u32 peer, Place old, Place word, u64 expected, u64 value) const {
    return once(team, [&] { return fetch(mlx5::kCompareSwap, peer, word, old, value, expected); });
  }

  // Posts a store of `value`, which has at most 8 bytes, to `to` on `peer`. The value travels inline in the
  // work request, so there is no source buffer to register or to keep unchanged.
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

  // Posts one `put` for each lane of a warp. All 32 lanes must call it with the same `peer`. Each lane passes
  // its own `to`, `from` and `bytes` (up to 1 GiB), and a lane with nothing to send passes 0 bytes. The warp
  // reserves its queue slots together and rings the doorbell once. The sources must stay unchanged until
  // `flush` has returned.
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

  // Waits until this rank's signal number `signal` of this context is at least `least`. On return, every
  // thread of the team can read the data of each put that preceded one of those signals on its queue. Signals
  // only count upward, and waiting does not reset them.
  template <typename Team>
  __device__ bool wait(Team team, u32 signal, u64 least) const {
    return once(team, [&] { return has_signal(signal) && reach(user_signals() + signal, least, signal); });
  }

  // Like `wait`, for a counter that is a word in this rank's part of a window. If the wait times out,
  // genever_check reports `label` as the signal's number.
  template <typename Team>
  __device__ bool wait_word(Team team, const u64* word, u64 least, u32 label = 0) const {
    return once(team, [&] { return reach(word, least, label); });
  }

  // Waits until every operation that was posted to `peer` on this context before the call has completed,
  // whichever team posted it. On return, the sources of puts may be reused and the results of gets may be
  // read.
  template <typename Team>
  __device__ bool flush(Team team, u32 peer) const {
    return once(team, [&] { return has_peer(peer) && queue(peer).flush(); });
  }

  // Like `flush(team, peer)`, for every peer. The team's threads divide the peers among them.
  template <typename Team>
  __device__ bool flush(Team team) const {
    team.sync();
    bool ok = true;
    for (u32 peer = team.rank(); ok && peer < device_.ranks; peer += team.size()) ok = queue(peer).flush();
    return team.all(ok);
  }

  // Flushes this context, then waits until one team of every rank has called `barrier` on it. On return,
  // everything that any rank posted on this context before its call has completed. On each rank, only one
  // team at a time may be in a context's barrier.
  template <typename Team>
  __device__ bool barrier(Team team) const {
    return flush(team) && once(team, [&] { return disseminate(); });
  }

 private:
  // Synchronises the team, runs `action` in its first thread, and returns the result to all its threads.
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

  // In these two, `index` counts from the context's first word, so the barrier's signals come first.
  __device__ u64 signal_offset(u64 index) const { return sizeof(u64) * (index + context_->signal_offset); }
  __device__ detail::Address remote_signal(u64 index, u32 peer) const { return {signal_offset(index), context_->signal_keys[peer]}; }

  // Polls `word` with acquire loads until it is at least `least`.
  __device__ bool reach(const u64* word, u64 least, u32 label) const {
    return detail::until(device_, [&] { return load_acquire(word) >= least; }, detail::kSignalTimedOut, label);
  }

  // Tries to perform a short put and its signal with plain stores (see direct.cuh). Returns true if it did,
  // and false if the caller must post them. Here and below, `far` is on the peer and `near` on this rank.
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

  // Posts a write or a read as WQEs of up to 1 GiB each, followed by the signal's add or by a read's flush.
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

  // Posts an atomic, followed by the flush that its result needs like that of a read.
  __device__ bool fetch(u32 opcode, u32 peer, Place far, Place near, u64 value, u64 expected) const {
    u64 first;
    if (!has_peer(peer) || !queue(peer).reserve(2, first)) return false;
    queue(peer).atomic(first, opcode, remote(far, peer), local(near), value, expected);
    queue(peer).settle(first + 1, context_->sink_key);
    return queue(peer).ring(first, first + 2);
  }

  // A dissemination barrier: in step k, each rank signals the rank 2^k after it and waits for the rank 2^k
  // before it. The last of the barrier's words counts the barriers that this rank has passed.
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
