// The program and the peers' addresses, in shared memory where they fit.
//
// Every wait empties the L1 cache, so a short call would spend most of its time on loads from global memory
// that depend on each other. `load` issues them all at once, at the start.
#pragma once

#include "collective/job.cuh"

namespace genever {
namespace collective {

struct Tables {
  static constexpr u32 kWords = 4 * kThreads, kRanks = 32;

  const Phase* phases;
  const Step* steps;
  u8* const* mapped[3];  // by Area
  u32 words[kWords];
  u8* addresses[3][kRanks];

  // The whole block calls this, while no thread uses the tables. It must synchronise before it does.
  __device__ void load(const Job& job, u32 variant) {
    const u32 phase_words = job.phase_count * (sizeof(Phase) / sizeof(u32));
    const u32 word_count = phase_words + job.step_count * (sizeof(Step) / sizeof(u32));
    const u32* in_memory = job.program + variant * word_count;
    // The last threads load the addresses, since a short program leaves them nothing else to load.
    const u32 entry = kThreads - 1 - threadIdx.x;
    if (entry < 3 * kRanks) {
      const u32 area = entry / kRanks, rank = entry % kRanks;
      u8* const* all = job.regions[area].mapped;
      if (all && rank < job.device.ranks) addresses[area][rank] = all[rank];
      if (rank == 0) mapped[area] = job.device.ranks <= kRanks ? addresses[area] : all;
    }
#pragma unroll
    for (u32 index = threadIdx.x; index < kWords; index += kThreads)
      if (index < word_count) words[index] = in_memory[index];
    if (threadIdx.x == 0) {
      const u32* program = word_count <= kWords ? words : in_memory;
      phases = reinterpret_cast<const Phase*>(program);
      steps = reinterpret_cast<const Step*>(program + phase_words);
    }
  }
};

}  // namespace collective
}  // namespace genever
