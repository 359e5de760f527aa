// Polls the words of a put while it lands, as DeepEP does, and clears each one as soon as it has come.
// An aligned word of 4 or 8 bytes must be seen whole, and must not be written again. Each warp sends to
// the same warp of the other rank, or to itself if there is one rank.
//
//   polled_words PUTS free|held      the least number of puts of all ranks, and whether every SM is held
#include "holding.cuh"

constexpr int kBlocks = 32, kWarp = 32, kWarps = kBlocks * kBlockThreads / kWarp, kContexts = 16;
// Long puts are cut into pieces and stripes at multiples of this.
constexpr uint32_t kCut = 16 << 10;
constexpr uint32_t kSlot = (kWarp + 1) * kCut;
constexpr uint64_t kSeed = 7;

struct Counts {
  unsigned torn, rewritten, wrong_edges;
};

// Offsets and a length, which the sender and the poller each work out for themselves.
struct Message {
  uint32_t from, to, bytes;
  bool wide;  // whether its words are polled as 8 bytes

  __device__ Message(uint32_t warp, uint32_t round) {
    uint64_t random = (uint64_t(round) * kWarps + warp) * 0x9e3779b97f4a7c15ull;
    random = (random ^ random >> 29) * 0xbf58476d1ce4e5b9ull >> 16;
    const auto below = [&](uint32_t limit) {
      const uint32_t value = random % limit;
      random /= limit;
      return value;
    };
    from = below(13), to = below(13), wide = below(2);
    // Half of the puts are of whole 32-bit words, as real ones are.
    const uint32_t mask = below(2) ? ~3u : ~0u;
    bytes = below(512) == 0 ? kCut + below((kWarp - 1) * kCut) : 12 + below(1017);
    from &= mask, to &= mask, bytes &= mask;
  }

  __device__ uint8_t byte_at(uint32_t offset) const { return pattern(kSeed, offset - to + from); }
};

template <typename Word>
__device__ void poll(const ncclGin& gin, ncclGinSignal_t signal, uint32_t round, const Message& put, uint8_t* slot, Counts* counts) {
  constexpr uint32_t kWidth = sizeof(Word);
  volatile Word* words = reinterpret_cast<Word*>(slot);
  const uint32_t lane = threadIdx.x % kWarp, end = put.to + put.bytes;
  // The put covers the words from `first` to before `last` in full.
  const uint32_t first = (put.to + kWidth - 1) / kWidth, last = end / kWidth, count = last - first;
  const auto await = [&](uint32_t index) {
    Word seen, expected = 0;
    for (uint32_t byte = 0; byte < kWidth; byte++) expected |= Word(put.byte_at(index * kWidth + byte)) << 8 * byte;
    do seen = words[index];
    while (seen == 0);
    if (seen != expected) atomicAdd(&counts->torn, 1);
  };

  // The lanes first watch the words that are most at risk: those at both ends, and those at a long put's cuts.
  if (count > 0) {
    const uint32_t at_an_end = lane % 2 ? last - 1 - lane / 2 % count : first + lane / 2 % count;
    const uint32_t at_a_cut = (put.to + (lane - 3) * kCut) / kWidth;
    await(lane > 3 && at_a_cut < last ? at_a_cut : at_an_end);
  }
  __syncwarp();
  for (uint32_t index = first + lane; index < last; index += kWarp) await(index), words[index] = 0;

  gin.waitSignal(ncclCoopWarp(), signal, round);
  for (uint32_t index = first + lane; index < last; index += kWarp)
    if (words[index] != 0) atomicAdd(&counts->rewritten, 1), words[index] = 0;
  // Half of the lanes check the bytes before the whole words, and the others those behind.
  const uint32_t offset = lane < kWarp / 2 ? lane : last * kWidth + lane - kWarp / 2;
  if (lane >= kWarp / 2 || offset < first * kWidth) {
    volatile uint8_t& byte = slot[offset];
    if (byte != (offset >= put.to && offset < end ? put.byte_at(offset) : 0)) atomicAdd(&counts->wrong_edges, 1);
    byte = 0;
  }
  __threadfence_system();
  __syncwarp();
}

// A warp has two slots. The peer's put for one round also says that it has cleared the slot of the round before.
struct Exchange {
  ncclDevComm device;
  Window source, target;
  uint32_t rounds;
  Counts* counts;

  __device__ void operator()() const {
    const ncclTeam world = ncclTeamWorld(device);
    const uint32_t warp = (blockIdx.x * kBlockThreads + threadIdx.x) / kWarp;
    const ncclGinSignal_t signal = warp / kContexts;
    const ncclGin gin(device, warp % kContexts);
    for (uint32_t round = 1; round <= rounds; round++) {
      const Message put(warp, round);
      const size_t slot = size_t(2 * warp + round % 2) * kSlot;
      gin.put(world, world.nRanks - 1 - world.rank, target.handle, slot + put.to, source.handle, put.from, put.bytes,
              ncclGin_SignalInc{signal}, ncclGin_None{}, ncclCoopWarp());
      if (put.wide) poll<uint64_t>(gin, signal, round, put, target.bytes + slot, counts);
      if (!put.wide) poll<uint32_t>(gin, signal, round, put, target.bytes + slot, counts);
    }
    gin.flush(ncclCoopWarp());
  }
};

int main(int, char** arguments) {
  Counts counts;
  {
    const Communicator job;
    const uint32_t rounds = (std::stoul(arguments[1]) - 1) / (kWarps * job.ranks) + 1;
    const Exchange exchange{job.device(kContexts, kWarps / kContexts, 0, 0), job.window(kSlot),
                            job.window(size_t(2 * kWarps) * kSlot), rounds, zeros<Counts>(1)};
    fill<<<64, 512, 0, job.stream>>>(exchange.source.bytes, kSlot, kSeed);
    run_together(job, arguments[2] == std::string("held"), kBlocks, exchange);
    CHECK(cudaMemcpy(&counts, exchange.counts, sizeof counts, cudaMemcpyDeviceToHost));
    printf("figure: %u puts, %u torn words, %u written again, %u wrong bytes at the ends\n", rounds * kWarps, counts.torn,
           counts.rewritten, counts.wrong_edges);
  }
  return verdict(counts.torn + counts.rewritten + counts.wrong_edges);
}
