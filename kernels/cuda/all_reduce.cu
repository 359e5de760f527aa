// Sums f32 vectors with a reduce-scatter and an all-gather. Each block works alone on one stripe of
// the vector, in which each rank owns one part. `collectives` holds the same steps for CPU threads.
#include "channel.cuh"

using namespace genever;

// `src/all_reduce.rs` declares the same. All three vectors lie in one window.
struct AllReduce {
  Handle handle;
  const Window* window;
  u8* base;
  u64 input, output, scratch;  // byte offsets
  u64 count, part;             // elements
};
static_assert(sizeof(AllReduce) == 96, "");

constexpr u32 kScattered = 0, kGathered = 1, kRounds = 2, kSignalsPerBlock = 3;

extern "C" __global__ void __launch_bounds__(512) genever_all_reduce(const AllReduce job) {
  const Channel channel(job.handle, blockIdx.x);
  const u32 rank = job.handle.rank, ranks = job.handle.ranks, signals = blockIdx.x * kSignalsPerBlock;
  const auto start = [&](u32 owner) { return (u64(blockIdx.x) * ranks + owner) * job.part; };
  const auto length = [&](u32 owner) {
    const u64 left = job.count > start(owner) ? job.count - start(owner) : 0;
    return left < job.part ? left : job.part;
  };
  const auto vector = [&](u64 offset) { return reinterpret_cast<float*>(job.base + offset); };

  // Runs `send` for each peer, then waits until every peer has done the same.
  const u64 round = *channel.signal(signals + kRounds) + 1;
  const auto exchange = [&](u32 signal, auto send) {
    bool ok = true;
    for (u32 peer = threadIdx.x; peer < ranks; peer += blockDim.x) ok &= peer == rank || send(peer, signal);
    __syncwarp();
    if (threadIdx.x == 0) ok = ok && channel.wait(signal, round * (ranks - 1));
    return !__syncthreads_or(!ok);
  };

  const auto scatter = [&](u32 peer, u32 signal) {
    return channel.put_signal(peer, job.window, job.scratch + 4 * start(rank), job.window,
                              job.input + 4 * start(peer), 4 * length(peer), signal);
  };
  if (!exchange(signals + kScattered, scatter)) return;

  // Parts start on 16 bytes and the vectors are padded, so whole groups of four can be summed.
  for (u64 at = 4 * threadIdx.x; at < length(rank); at += 4 * blockDim.x) {
    float4 sum{};
    for (u32 from = 0; from < ranks; from++) {
      const float* terms = vector(from == rank ? job.input : job.scratch) + start(from);
      const float4 term = *reinterpret_cast<const float4*>(terms + at);
      sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    }
    *reinterpret_cast<float4*>(vector(job.output) + start(rank) + at) = sum;
  }
  __syncthreads();

  const auto gather = [&](u32 peer, u32 signal) {
    const u64 offset = job.output + 4 * start(rank);
    return channel.put_signal(peer, job.window, offset, job.window, offset, 4 * length(rank), signal) &&
           channel.flush(peer);
  };
  if (exchange(signals + kGathered, gather) && threadIdx.x == 0) *channel.signal(signals + kRounds) = round;
}
