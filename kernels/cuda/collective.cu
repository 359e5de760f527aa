// Runs any schedule of `collectives`, which also explains why scratch memory needs no credits.
//
// Each block is a lane: it takes every gridDim.x-th piece of the vectors, one in each round, and has
// scratch memory and counters of its own. The counters live on the GPU, so a graph can replay a launch.
#include "collective/reduce.cuh"

namespace genever {
namespace collective {

// A lane's scratch memory holds two halves of slots and then these words.
class Lane {
 public:
  __device__ explicit Lane(const Job& job)
      : job_(job), scratch_(job.regions[kSlot]), channel_(job.device, blockIdx.x), start_(blockIdx.x * job.lane_bytes) {}

  __device__ void run() const {
    u64 rounds = *word(kRounds);
    for (u64 start = blockIdx.x * job_.piece_bytes; start < job_.part_bytes; start += gridDim.x * job_.piece_bytes)
      if (!play({job_, start, start_ + rounds++ % 2 * job_.half_bytes})) return;
    // The application may change its buffers once the kernel ends.
    if (job_.flushes) channel_.flush(Block{});
    if (threadIdx.x == 0) *word(kRounds) = rounds;
  }

 private:
  // The count of rounds; then for each peer, messages that have arrived and messages that were awaited.
  static constexpr u32 kRounds = 0;
  __device__ static u32 arrived(u32 peer) { return 1 + 2 * peer; }
  __device__ static u32 awaited(u32 peer) { return 2 + 2 * peer; }

  __device__ u64 word_offset(u32 index) const { return start_ + 2 * job_.half_bytes + index * sizeof(u64); }
  __device__ u64* word(u32 index) const { return reinterpret_cast<u64*>(scratch_.base + word_offset(index)); }

  __device__ bool play(const Round& round) const {
    const Step* steps = job_.steps;
#pragma unroll 1
    for (u32 index = 0; index < job_.phase_count; index++) {
      const Phase phase = job_.phases[index];
      if (phase.waits && !wait(steps, phase.waits)) return false;
      steps += phase.waits;
      if (phase.terms) reduce(round, steps, phase.terms);
      steps += phase.terms;
      for (const Step* end = steps + phase.copies; steps < end; steps++)
        copy(round.address(steps->to), round.address(steps->from), round.moved(*steps));
      if (phase.sends && !send(round, steps, phase.sends)) return false;
      steps += phase.sends;
    }
    // Every thread has read the count of rounds, even if this rank had nothing to do.
    __syncthreads();
    return true;
  }

  __device__ bool wait(const Step* steps, u32 count) const {
    bool ok = true;
    for (u32 index = threadIdx.x; ok && index < count; index += kThreads) {
      const u32 peer = steps[index].peer;
      ok = channel_.wait_word(Thread{}, word(arrived(peer)), ++*word(awaited(peer)), peer);
    }
    return Block{}.all(ok);
  }

  // The block stores to a peer whose memory is mapped; the queue would only add a copy. For any other
  // peer it stages the bytes, unless they already lie in a window, and posts them.
  __device__ bool send(const Round& round, const Step* steps, u32 count) const {
    u32 staged = ~0u;
    for (const Step* step = steps; step < steps + count; step++) {
      if (step->from.area() == kNothing) continue;
      if (scratch_.mapped[step->peer]) {
        copy(round.mapped(step->to, step->peer), round.address(step->from), round.moved(*step));
      } else if (step->via.area() != kNothing && step->via.bits != staged) {
        copy(round.address(step->via), round.address(step->from), round.moved(*step));
        staged = step->via.bits;
      }
    }
    bool ok = true;
    const u64 signal = word_offset(arrived(job_.device.rank));
    for (u32 index = threadIdx.x; ok && index < count; index += kThreads) {
      const Step step = steps[index];
      if (u8* theirs = scratch_.mapped[step.peer]) {
        fence_system();  // Pairs with the acquire in `wait`.
        add_relaxed(reinterpret_cast<u64*>(theirs + signal), 1);
      } else {
        const Span source = step.via.area() == kNothing ? step.from : step.via;
        ok = channel_.put_signal(Thread{}, step.peer, round.place(step.to), round.place(source), round.moved(step),
                                 Place{scratch_.window, signal});
      }
    }
    return Block{}.all(ok);
  }

  const Job& job_;
  const Region& scratch_;
  const Channel channel_;
  const u64 start_;
};

}  // namespace collective
}  // namespace genever

using namespace genever::collective;

// Half an SM, so that the engine fits beside it.
extern "C" __global__ void __launch_bounds__(kThreads, 2) genever_collective(const __grid_constant__ Job job) {
  Lane(job).run();
}
