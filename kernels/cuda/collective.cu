// Runs any schedule of `collectives`, which also explains why scratch memory needs no credits.
//
// Each block is a channel, in NCCL's sense: it takes every gridDim.x-th piece of the vectors, one in each
// round, and has its own scratch memory and counters. The counters live on the GPU, so a graph can replay a
// launch.
#include "collective/reduce.cuh"

namespace genever {
namespace collective {

// One channel. Its scratch memory holds two halves of slots, followed by its counters.
class CollectiveChannel {
 public:
  __device__ CollectiveChannel(const Launch& launch, Targets& targets)
      : launch_(launch), job_(launch.job), extension_(launch.extension), targets_(targets) {}

  __device__ void run(Tables& tables, Positions& positions) const {
    u64 start = blockIdx.x * job_.piece_bytes, rounds = *word(kRounds);
    for (u32 piece = blockIdx.x; start < job_.part_bytes; piece += gridDim.x) {
      if (piece == blockIdx.x || gridDim.x % extension_.variants) tables.load(job_, piece % extension_.variants);
      positions.set(launch_, start, rounds);
      __syncthreads();
      if (!run_round({job_, extension_.first_queue_slot, tables, positions})) return;
      start = positions.start + gridDim.x * job_.piece_bytes;
      rounds = positions.rounds + 1;
      __syncthreads();
    }
    // The application may change its buffers once the kernel ends.
    if (job_.registered) context().flush(Block{});
    if (threadIdx.x == 0) *word(kRounds) = rounds;
  }

 private:
  // The indices of the counters: the number of rounds run, and then for each peer, the number of signals
  // that have arrived from it, that have been waited for, and that have been stored to it.
  static constexpr u32 kRounds = 0;
  __device__ static u32 arrived(u32 peer) { return 1 + 3 * peer; }
  __device__ static u32 awaited(u32 peer) { return 2 + 3 * peer; }
  __device__ static u32 stored(u32 peer) { return 3 + 3 * peer; }

  __device__ Channel context() const { return {job_.device, blockIdx.x}; }

  __device__ u64 word_offset(u32 index) const { return blockIdx.x * job_.lane_bytes + 2 * job_.half_bytes + index * sizeof(u64); }
  __device__ u64* word(u32 index) const { return reinterpret_cast<u64*>(job_.regions[kSlot].base + word_offset(index)); }

  // Where the signals that `sender` posts to a queue arrive, in the window of the queue slots.
  __device__ u64 posted_offset(u32 sender) const {
    return blockIdx.x * extension_.channel_bytes + 2 * extension_.half_bytes + arrived(sender) * sizeof(u64);
  }

  __device__ bool run_round(const Round& round) const {
    const Step* steps = round.tables.steps;
#pragma unroll 1
    for (u32 index = 0; index < job_.phase_count; index++) {
      const Phase phase = round.tables.phases[index];
      const Step *terms = steps + phase.waits, *copies = terms + phase.terms, *sends = copies + phase.copies;
      const Sharing sharing = phase.sends < Targets::kMaxCount ? phase.sharing : kNothingShared;
      if (phase.waits && !wait(round, steps, phase.waits)) return false;
      if (phase.terms) {
        if (job_.registered && !fetch(round, terms, phase.terms)) return false;
        const u32 forwards = sharing == kResultShared ? phase.sends : 0;
        u8* target = threadIdx.x < forwards ? mapped_target(round, sends[threadIdx.x]) : round.address(terms->to);
        reduce(round, terms, phase.terms, targets_, forwards + 1, target);
      }
      copy_each(round, copies, phase.copies, [&](const Step* step) { return round.address(step->to); });
      if (phase.sends && !send(round, sends, phase.sends, sharing)) return false;
      steps = sends + phase.sends;
    }
    return true;
  }

  // Copies the source of each step to its `target`, unless that is null. A short copy takes as long as a load
  // and a store, whatever its length, so short ones are cut into chunks that the warps take in turn.
  template <typename Target>
  __device__ void copy_each(const Round& round, const Step* steps, u32 count, Target target) const {
    const bool by_warps = count > 1 && round.positions.longest <= extension_.short_bytes;
    const u32 chunks = by_warps ? (round.positions.longest * job_.widening + WarpRows::kBytes - 1) / WarpRows::kBytes : 1;
#pragma unroll 1
    for (u32 task = by_warps ? threadIdx.x / kWarp : 0; task < count * chunks; task += by_warps ? kThreads / kWarp : 1) {
      const Step* step = steps + task / chunks;
      const u32 at = task % chunks * WarpRows::kBytes, bytes = round.moved(*step);
      u8* to = at < bytes ? target(step) : nullptr;
      const u8* from = round.address(step->from);
      if (!to || to == from) continue;
      if (by_warps) copy_by_warp(to + at, from + at, bytes - at < WarpRows::kBytes ? bytes - at : WarpRows::kBytes);
      else copy(targets_, 1, to, from, bytes);
    }
    if (by_warps) __syncthreads();
  }

  // Returns the address of a send's target if the peer is mapped, and otherwise null.
  __device__ static u8* mapped_target(const Round& round, const Step& send) {
    return round.is_mapped(send.peer) ? round.mapped(send.to, send.peer) : nullptr;
  }

  __device__ bool wait(const Round& round, const Step* steps, u32 count) const {
    bool ok = true;
    for (u32 index = threadIdx.x; ok && index < count; index += kThreads) {
      const u32 peer = steps[index].peer;
      const u64* posted = reinterpret_cast<u64*>(extension_.queue_region.base + posted_offset(peer));
      ok = context().wait_word(Thread{}, round.is_mapped(peer) ? word(arrived(peer)) : posted, ++*word(awaited(peer)), peer);
    }
    return Block{}.all(ok);
  }

  // Gets the terms of peers that are not mapped, into their slots.
  __device__ bool fetch(const Round& round, const Step* terms, u32 count) const {
    bool ok = true;
    for (u32 index = threadIdx.x; ok && index < count; index += kThreads) {
      const Step step = terms[index];
      if (step.via.area() == kNothing || round.is_mapped(step.peer)) continue;
      ok = context().get(Thread{}, step.peer, round.place(step.via), round.place(step.from), round.moved(step)) &&
           context().flush(Thread{}, step.peer);
    }
    return Block{}.all(ok);
  }

  // The block stores to a peer whose memory is mapped; the queue would only add a copy. For any other
  // peer it stages the bytes, unless they already lie in a window, and posts them.
  __device__ bool send(const Round& round, const Step* steps, u32 count, Sharing sharing) const {
    if (sharing == kSourceShared) {
      u8* target = threadIdx.x < count ? mapped_target(round, steps[threadIdx.x]) : nullptr;
      if (__syncthreads_or(target != nullptr)) copy(targets_, count, target, round.address(steps->from), round.moved(*steps));
    }
    copy_each(round, steps, count, [&](const Step* step) -> u8* {
      if (round.is_mapped(step->peer)) return sharing == kNothingShared ? round.mapped(step->to, step->peer) : nullptr;
      if (step->via.area() == kNothing) return nullptr;
      // The first unmapped peer of those that share a slot has it filled.
      for (const Step* before = step; before-- > steps && before->via.bits == step->via.bits;)
        if (!round.is_mapped(before->peer)) return nullptr;
      return round.address(step->via);
    });
    bool ok = true;
    for (u32 index = threadIdx.x; ok && index < count; index += kThreads) {
      const Step step = steps[index];
      const bool is_silent = step.via.bits == kSilent;
      if (u8* theirs = round.tables.mapped[kSlot][step.peer]) {
        if (is_silent) continue;
        // Only this thread writes the counter, so a store will do, and the peer needs no atomics.
        const u64 total = ++*word(stored(step.peer));
        fence_system();  // Pairs with the acquire in `wait`.
        store_relaxed(reinterpret_cast<u64*>(theirs + word_offset(arrived(job_.device.rank))), total);
      } else {
        const Span source = step.via.area() == kNothing ? step.from : step.via;
        const Signal signal(Place{extension_.queue_region.window, posted_offset(job_.device.rank)});
        const Place to = round.place(step.to), from = round.place(source);
        ok = is_silent ? context().put(Thread{}, step.peer, to, from, round.moved(step))
                       : context().put_signal(Thread{}, step.peer, to, from, round.moved(step), signal);
      }
    }
    return Block{}.all(ok);
  }

  const Launch& launch_;
  const Job& job_;
  const Extension& extension_;
  Targets& targets_;
};

}  // namespace collective
}  // namespace genever

using namespace genever::collective;

// A block takes at most half an SM, so that the engine kernel fits beside it.
extern "C" __global__ void __launch_bounds__(kThreads, 2) genever_collective(const __grid_constant__ Launch launch) {
  __shared__ Tables tables;
  __shared__ Positions positions;
  __shared__ Targets targets;
  CollectiveChannel(launch, targets).run(tables, positions);
}
