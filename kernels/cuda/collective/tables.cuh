// The program and the peers' addresses, in shared memory where they fit.
//
// Every wait empties the L1 cache, so a short call would spend most of its time on loads from global memory
// that depend on each other. `load` issues them all at once, at the start.
#pragma once

#include "collective/job.cuh"

namespace genever {
namespace collective {

struct Tables {
  static constexpr u32 kWords = 384, kRanks = 32;
  static_assert(kWords + 3 * kRanks <= kThreads, "each thread loads one entry");

  const Phase* phases;
  const Step* steps;
  u8* const* mapped[3];  // by Area
  u32 words[kWords];
  u8* addresses[3][kRanks];

  // The whole block calls this.
  __device__ void load(const Job& job) {
    const u32 phase_words = job.phase_count * (sizeof(Phase) / sizeof(u32));
    const u32 word_count = phase_words + job.step_count * (sizeof(Step) / sizeof(u32));
    if (threadIdx.x < kWords) {
      if (threadIdx.x < word_count) words[threadIdx.x] = job.program[threadIdx.x];
      const u32* program = word_count <= kWords ? words : job.program;
      if (threadIdx.x == 0) {
        phases = reinterpret_cast<const Phase*>(program);
        steps = reinterpret_cast<const Step*>(program + phase_words);
      }
    } else if (threadIdx.x < kWords + 3 * kRanks) {
      const u32 area = (threadIdx.x - kWords) / kRanks, rank = (threadIdx.x - kWords) % kRanks;
      u8* const* all = job.regions[area].mapped;
      if (all && rank < job.device.ranks) addresses[area][rank] = all[rank];
      if (rank == 0) mapped[area] = job.device.ranks <= kRanks ? addresses[area] : all;
    }
    __syncthreads();
  }
};

}  // namespace collective
}  // namespace genever
