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
  __device__ CollectiveChannel(const Job& job, Targets& targets)
      : job_(job),
        scratch_(job.regions[kSlot]),
        targets_(targets),
        context_(job.device, blockIdx.x),
        start_(blockIdx.x * job.lane_bytes) {}

  __device__ void run(Tables& tables) const {
    // `tables.load` synchronises the block, so every thread has read this before thread 0 overwrites it.
    u64 rounds = *word(kRounds);
    tables.load(job_);
    for (u64 start = blockIdx.x * job_.piece_bytes; start < job_.part_bytes; start += gridDim.x * job_.piece_bytes)
      if (!run_round({job_, tables, start, start_ + rounds++ % 2 * job_.half_bytes})) return;
    // The application may change its buffers once the kernel ends.
    if (job_.registered) context_.flush(Block{});
    if (threadIdx.x == 0) *word(kRounds) = rounds;
  }

 private:
  // The indices of the counters: the number of rounds run, and then for each peer, the number of messages
  // that have arrived from it and the number that have been waited for.
  static constexpr u32 kRounds = 0;
  __device__ static u32 arrived(u32 peer) { return 1 + 2 * peer; }
  __device__ static u32 awaited(u32 peer) { return 2 + 2 * peer; }

  __device__ u64 word_offset(u32 index) const { return start_ + 2 * job_.half_bytes + index * sizeof(u64); }
  __device__ u64* word(u32 index) const { return reinterpret_cast<u64*>(scratch_.base + word_offset(index)); }

  __device__ bool run_round(const Round& round) const {
    const Step* steps = round.tables.steps;
#pragma unroll 1
    for (u32 index = 0; index < job_.phase_count; index++) {
      const Phase phase = round.tables.phases[index];
      const Step *terms = steps + phase.waits, *copies = terms + phase.terms, *sends = copies + phase.copies;
      const Sharing sharing = phase.sends < Targets::kMaxCount ? phase.sharing : kNothingShared;
      if (phase.waits && !wait(steps, phase.waits)) return false;
      if (phase.terms) {
        if (job_.registered && !fetch(round, terms, phase.terms)) return false;
        const u32 forwards = sharing == kResultShared ? phase.sends : 0;
        u8* target = threadIdx.x < forwards ? mapped_target(round, sends[threadIdx.x]) : round.address(terms->to);
        reduce(round, terms, phase.terms, targets_, forwards + 1, target);
      }
      for (const Step* step = copies; step < sends; step++) copy_to(round.address(step->to), round, *step);
      if (phase.sends && !send(round, sends, phase.sends, sharing)) return false;
      steps = sends + phase.sends;
    }
    return true;
  }

  __device__ void copy_to(u8* to, const Round& round, const Step& step) const {
    const u8* from = round.address(step.from);
    if (to != from) copy(targets_, 1, to, from, round.moved(step));
  }

  // Returns the address of a send's target if the peer is mapped, and otherwise null.
  __device__ static u8* mapped_target(const Round& round, const Step& send) {
    return round.is_mapped(send.peer) ? round.mapped(send.to, send.peer) : nullptr;
  }

  __device__ bool wait(const Step* steps, u32 count) const {
    bool ok = true;
    for (u32 index = threadIdx.x; ok && index < count; index += kThreads) {
      const u32 peer = steps[index].peer;
      ok = context_.wait_word(Thread{}, word(arrived(peer)), ++*word(awaited(peer)), peer);
    }
    return Block{}.all(ok);
  }

  // Gets the terms of peers that are not mapped, into their slots.
  __device__ bool fetch(const Round& round, const Step* terms, u32 count) const {
    bool ok = true;
    for (u32 index = threadIdx.x; ok && index < count; index += kThreads) {
      const Step step = terms[index];
      if (step.via.area() == kNothing || round.is_mapped(step.peer)) continue;
      ok = context_.get(Thread{}, step.peer, round.place(step.via), round.place(step.from), round.moved(step)) &&
           context_.flush(Thread{}, step.peer);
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
    u32 staged = ~0u;
    for (const Step* step = steps; step < steps + count; step++) {
      if (step->from.area() == kNothing) continue;
      if (round.is_mapped(step->peer)) {
        if (sharing == kNothingShared) copy_to(mapped_target(round, *step), round, *step);
      } else if (step->via.area() != kNothing && step->via.bits != staged) {
        copy_to(round.address(step->via), round, *step);
        staged = step->via.bits;
      }
    }
    bool ok = true;
    const u64 signal = word_offset(arrived(job_.device.rank));
    for (u32 index = threadIdx.x; ok && index < count; index += kThreads) {
      const Step step = steps[index];
      if (u8* theirs = round.tables.mapped[kSlot][step.peer]) {
        fence_system();  // Pairs with the acquire in `wait`.
        add_relaxed(reinterpret_cast<u64*>(theirs + signal), 1);
      } else {
        const Span source = step.via.area() == kNothing ? step.from : step.via;
        ok = context_.put_signal(Thread{}, step.peer, round.place(step.to), round.place(source), round.moved(step),
                                 Place{scratch_.window, signal});
      }
    }
    return Block{}.all(ok);
  }

  const Job& job_;
  const Region& scratch_;
  Targets& targets_;
  const Channel context_;
  const u64 start_;
};

}  // namespace collective
}  // namespace genever

using namespace genever::collective;

// A block takes at most half an SM, so that the engine kernel fits beside it.
extern "C" __global__ void __launch_bounds__(kThreads, 2) genever_collective(const __grid_constant__ Job job) {
  __shared__ Tables tables;
  __shared__ Targets targets;
  CollectiveChannel(job, targets).run(tables);
}
