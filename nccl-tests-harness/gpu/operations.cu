// Everything that NCCL's device API can post, as far as the release offers it, on every context and
// to every rank including this one, on two communicators at once.
#include "rank.cuh"

constexpr int kContexts = 6, kThreads = 256;
// Each pair of ranks has one region in each context.
constexpr size_t kRegion = 4 << 20, kValues = kRegion - 4096, kStorm = kValues + 1024;
// 256 threads post this many each, which wraps the queue's 16-bit index.
constexpr int kStormPuts = 260;
constexpr size_t kLong = (size_t(1) << 30) + 12345;
enum : ncclGinSignal_t { kPutsArrived, kValuesArrived, kStormArrived, kLongArrived, kSignals };

struct Piece {
  size_t from, to, bytes;
};

// Empty, short, odd, unaligned in each way, and longer than a staging block and than a stripe.
constexpr int kPieces = 9;
__constant__ Piece pieces[kPieces] = {
    {0, 0, 0},        {3, 1, 1},           {8, 8, 8},           {17, 35, 7},
    {4096, 4096, 4096}, {8196, 8200, 20001}, {30001, 32768, 100003}, {1 << 18, 1 << 18, 300000},
    {(1 << 20) + 5, (1 << 20) + 21, (2 << 20) + 3}};

struct Job {
  ncclDevComm device;
  Window source, target, fetched;
  uint64_t seed;  // plus the rank
  unsigned* wrong;
};

__device__ void expect(const Job& job, bool holds, int line) {
  if (!holds && atomicAdd(job.wrong, 1) < 5) printf("rank %d, context %d: line %d\n", job.device.rank, blockIdx.x, line);
}
#define EXPECT(holds) expect(job, holds, __LINE__)

// Checks that `region` holds the pieces of `peer`'s region at `start`, and nothing else.
__device__ void expect_pieces(const Job& job, const uint8_t* region, int peer, size_t start) {
  size_t at = threadIdx.x;
  for (const Piece& piece : pieces) {
    for (; at < piece.to; at += kThreads) EXPECT(region[at] == 0);
    for (; at < piece.to + piece.bytes; at += kThreads)
      EXPECT(region[at] == pattern(job.seed + peer, start + piece.from + at - piece.to));
  }
  EXPECT(region[at] == 0);
}

__global__ void __launch_bounds__(kThreads) exercise(const Job job) {
  const ncclTeam world = ncclTeamWorld(job.device);
  ncclCoopCta block;
  const int rank = world.rank, ranks = world.nRanks;
  const auto region = [&](int owner) { return (blockIdx.x * ranks + owner) * kRegion; };
  ncclGin gin(job.device, blockIdx.x);
  ncclBarrierSession<ncclCoopCta> barrier(block, ncclTeamTagWorld(), gin, blockIdx.x);
  barrier.sync(block, cuda::memory_order_acq_rel, ncclGinFenceLevel::Relaxed);

  // Puts with signals and counters. The bytes are read straight after the signal.
  for (int at = threadIdx.x; at < ranks * kPieces; at += kThreads) {
    const int peer = at / kPieces;
    const Piece piece = pieces[at % kPieces];
    gin.put(world, peer, job.target.handle, region(rank) + piece.to, job.source.handle, region(peer) + piece.from,
            piece.bytes, ncclGin_SignalInc{kPutsArrived}, ncclGin_CounterInc{0});
  }
  gin.waitSignal(block, kPutsArrived, ranks * kPieces);
  for (int peer = 0; peer < ranks; peer++) expect_pieces(job, job.target.bytes + region(peer), peer, region(rank));
  gin.waitCounter(block, 0, ranks * kPieces);
  EXPECT(gin.readCounter(0) == ranks * kPieces);

  // Inline values, published by a signal of their own.
  if (const int peer = threadIdx.x; peer < ranks) {
    const size_t values = region(rank) + kValues;
    gin.putValue(world, peer, job.target.handle, values, uint64_t(0x0102030405060708) + rank);
    gin.putValue(world, peer, job.target.handle, values + 8, uint32_t(0x0a0b0c0d));
    gin.putValue(world, peer, job.target.handle, values + 12, uint16_t(0x1e1f));
    gin.putValue(world, peer, job.target.handle, values + 14, uint8_t(0x2a));
    gin.signal(world, peer, ncclGin_SignalAdd{kValuesArrived, uint64_t(1) << 33});
  }
  gin.waitSignal(block, kValuesArrived, uint64_t(ranks) << 33);
  if (const int peer = threadIdx.x; peer < ranks) {
    const auto* values = reinterpret_cast<const uint64_t*>(job.target.bytes + region(peer) + kValues);
    EXPECT(values[0] == uint64_t(0x0102030405060708) + peer && values[1] == 0x002a1e1f0a0b0c0d);
  }

#if SINCE(2, 29, 7)
  const size_t addressed = region(0) + kValues + 64;
  if (const int peer = threadIdx.x; peer < ranks) gin.signal(world, peer, ncclGin_VASignalAdd{job.target.handle, addressed, 7});
  gin.waitSignal(block, job.target.handle, addressed, 7 * ranks);
  EXPECT(*reinterpret_cast<const uint64_t*>(job.target.bytes + addressed) == 7 * ranks);
#endif

#if SINCE(2, 30, 3)
  if (const int peer = threadIdx.x; peer < ranks) {
    for (const Piece& piece : pieces)
      gin.get(world, peer, job.source.handle, region(rank) + piece.from, job.fetched.handle, region(peer) + piece.to, piece.bytes);
    ncclGinRequest_t request;
    gin.flushAsync(world, peer, &request);
    gin.wait(request);
  }
  block.sync();
  for (int peer = 0; peer < ranks; peer++) expect_pieces(job, job.fetched.bytes + region(peer), peer, region(rank));
#endif

  // Every thread fills one queue, many times over. Its last value must be the one that stays.
  if (blockIdx.x == 0) {
    const int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    for (uint32_t put = 1; put <= kStormPuts; put++)
      gin.putValue(world, next, job.target.handle, region(rank) + kStorm + 4 * threadIdx.x, put);
    gin.signal(world, next, ncclGin_SignalInc{kStormArrived});
    gin.waitSignal(block, kStormArrived, kThreads);
    EXPECT(reinterpret_cast<const uint32_t*>(job.target.bytes + region(previous) + kStorm)[threadIdx.x] == kStormPuts);
  }

  gin.flush(block);
  for (int round = 0; round < 20; round++) barrier.sync(block, cuda::memory_order_acq_rel, ncclGinFenceLevel::Relaxed);
  EXPECT(gin.readSignal(kPutsArrived) == ranks * kPieces);
}

// Device code splits this put into two work requests.
__global__ void put_long(const ncclDevComm device, Window source, Window target) {
  const ncclTeam world = ncclTeamWorld(device);
  ncclGin gin(device, 0);
  gin.put(world, (world.rank + 1) % world.nRanks, target.handle, 0, source.handle, 0, kLong, ncclGin_SignalInc{kLongArrived});
  gin.waitSignal(ncclCoopThread(), kLongArrived, 1);
  gin.flush(ncclCoopThread());
}

Job prepare(const Communicator& communicator, uint64_t seed, int depth, unsigned* wrong) {
  const ncclDevComm device = communicator.device(kContexts, kSignals, 1, depth);
  const size_t size = kContexts * communicator.ranks * kRegion;
  const Job job{device, communicator.window(size), communicator.window(size), communicator.window(size), seed, wrong};
  fill<<<64, 512, 0, communicator.stream>>>(job.source.bytes, size, seed + communicator.rank);
  return job;
}

int main() {
  unsigned* wrong = pinned<unsigned>();
  {
    const Communicator communicators[2];
    const Job jobs[2] = {prepare(communicators[0], 100, 0, wrong), prepare(communicators[1], 200, 1024, wrong)};
    const int contexts = std::min<int>(kContexts, jobs[0].device.ginContextCount);
    printf("contexts: %d\n", contexts);
    for (int at : {0, 1}) exercise<<<contexts, kThreads, 0, communicators[at].stream>>>(jobs[at]);
    CHECK(cudaDeviceSynchronize());

    const Communicator& first = communicators[0];
    const Window source = first.window(kLong), target = first.window(kLong);
    fill<<<64, 512, 0, first.stream>>>(source.bytes, kLong, first.rank);
    put_long<<<1, 1, 0, first.stream>>>(jobs[0].device, source, target);
    count_differences<<<64, 512, 0, first.stream>>>(target.bytes, kLong, (first.rank + first.ranks - 1) % first.ranks, wrong);
    CHECK(cudaDeviceSynchronize());
    // The other is left for the communicator's end.
    CHECK(ncclDevCommDestroy(first.comm, &jobs[0].device));
  }
  return verdict(*wrong);
}
