// Reads a put's payload straight after its signal, many times over and in mixed sizes. Each block
// plays with the same block of the other of two ranks.
//
//   ordering SIGNALS      the least that each rank waits for
#include "rank.cuh"

constexpr int kBlocks = 32, kThreads = 256, kContexts = 8;
// This is above the sizes from which the copy kernel takes a put and TCP stripes it.
constexpr uint32_t kLongest = 160 << 10;

struct Counts {
  unsigned signals, stale, first_stale_round;
};

// Mostly short. Every 16th is shared among the engine's warps.
__device__ uint32_t words_in(uint32_t round) {
  const uint32_t random = (round * kBlocks + blockIdx.x) * 0x9e3779b1u >> 8;
  if ((round + 31 * blockIdx.x) % 1024 == 0) return kLongest - random % (kLongest / 2);
  return 1 + random % (round % 16 == 0 ? 8192 : round % 2 ? 512 : 8);
}

// Differs from what any earlier round has left in the same place.
__device__ uint32_t word(int sender, uint32_t round, uint32_t index) {
  return round + (index * kBlocks + blockIdx.x) * 0x9e3779b1u + (sender << 30);
}

// A block has two slots in each window. The peer's signal for one round also says that it has read the
// round before, whose slots are then free.
__global__ void __launch_bounds__(kThreads) exchange(const ncclDevComm device, Window source, Window target, uint32_t rounds, Counts* counts) {
  const ncclTeam world = ncclTeamWorld(device);
  const int peer = 1 - world.rank;
  const ncclGinSignal_t signal = blockIdx.x / kContexts;
  ncclGin gin(device, blockIdx.x % kContexts);
  ncclCoopCta block;
  unsigned stale = 0;
  for (uint32_t round = 1; round <= rounds; round++) {
    const size_t slot = size_t(2 * blockIdx.x + round % 2) * kLongest * 4;
    const int words = words_in(round);
    uint32_t* outgoing = reinterpret_cast<uint32_t*>(source.bytes + slot);
    const uint32_t* incoming = reinterpret_cast<const uint32_t*>(target.bytes + slot);
    for (int at = threadIdx.x; at < words; at += kThreads) outgoing[at] = word(world.rank, round, at);
    gin.put(world, peer, target.handle, slot, source.handle, slot, 4 * words, ncclGin_SignalInc{signal}, ncclGin_None{}, block);
    gin.waitSignal(block, signal, round);
    // From the end, which is written last.
    for (int at = words - 1 - threadIdx.x; at >= 0; at -= kThreads)
      if (incoming[at] != word(peer, round, at) && stale++ == 0) atomicCAS(&counts->first_stale_round, 0, round);
  }
  gin.flush(block);
  if (stale) atomicAdd(&counts->stale, stale);
  if (threadIdx.x == 0) atomicAdd(&counts->signals, gin.readSignal(signal));
}

int main(int, char** arguments) {
  const uint32_t rounds = (std::stoul(arguments[1]) + kBlocks - 1) / kBlocks;
  Counts* counts = pinned<Counts>();
  {
    const Communicator pair;
    const size_t size = size_t(2 * kBlocks) * kLongest * 4;
    const ncclDevComm device = pair.device(kContexts, kBlocks / kContexts, 0, 0);
    const Window source = pair.window(size), target = pair.window(size);
    exchange<<<kBlocks, kThreads, 0, pair.stream>>>(device, source, target, rounds, counts);
    CHECK(cudaGetLastError());
    CHECK(cudaStreamSynchronize(pair.stream));
  }
  printf("figure: %u signals, %u stale words\n", counts->signals, counts->stale);
  if (counts->stale) printf("the first in round %u\n", counts->first_stale_round);
  return verdict(counts->stale + (counts->signals != rounds * kBlocks));
}
