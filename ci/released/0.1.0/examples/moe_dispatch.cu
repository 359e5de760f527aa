// The dispatch of a mixture of experts, with one expert on each rank. Only the GPU knows how many tokens
// go where, and the counts are uneven: some are 0.
#include <genever.cuh>
#include <vector>

#include "job.h"

using namespace genever;

constexpr u32 kTokens = 500, kWidth = 256, kThreads = 128;
constexpr u64 kTokenBytes = kWidth * sizeof(float);
constexpr u32 kDone = 0;

// Stands for a router: low experts are popular, and the last gets nothing from rank 0.
__host__ __device__ u32 expert_of(u32 rank, u32 token, u32 ranks) {
  const u32 draw = (token * 2654435761u + rank * 40503u) >> 8;
  return draw % (1 + draw / 64 % (rank == 0 && ranks > 1 ? ranks - 1 : ranks));
}

float feature(u32 rank, u32 token, u32 index) { return (rank * kTokens + token) * kWidth + index + 1; }

// Block e serves expert e. Each sender has a row of kTokens places in the expert's inbox.
__global__ void dispatch(genever_device device, Array<float> tokens, Array<float> inbox, Array<u32> counts) {
  const Channel channel(device, 0);
  const u32 expert = blockIdx.x;
  __shared__ u32 sent;
  if (threadIdx.x == 0) sent = 0;
  __syncthreads();

  bool ok = true;
  for (u32 first = 0; ok && first < kTokens; first += kThreads) {
    const u32 token = first + threadIdx.x;
    const bool goes = token < kTokens && expert_of(device.rank, token, device.ranks) == expert;
    const u64 place = device.rank * kTokens + (goes ? atomicAdd(&sent, 1u) : 0);
    // Up to 32 tokens for one reservation and one doorbell.
    ok = channel.put_each(Warp{}, expert, {inbox.window, place * kTokenBytes}, {tokens.window, token * kTokenBytes},
                          goes ? kTokenBytes : 0);
  }
  // The count and the signal follow the tokens on the same queue.
  if (Block{}.all(ok) && channel.put_value(Block{}, expert, {counts.window, device.rank * sizeof(u32)}, sent) &&
      channel.signal(Block{}, expert, kDone) && channel.flush(Block{}, expert) && expert == device.rank) {
    channel.wait(Block{}, kDone, device.ranks);
  }
}

// Tokens arrive in any order, and the first feature says which one each is.
unsigned count_wrong(const Job& job, u32 sender, u32 count, const float* row) {
  std::vector<int> missing(kTokens);
  for (u32 token = 0; token < kTokens; token++) missing[token] = expert_of(sender, token, job.ranks) == job.rank;
  unsigned wrong = count > kTokens;
  for (u32 place = 0; place < count && place < kTokens; place++, row += kWidth) {
    const u32 token = u32(row[0]) / kWidth % kTokens;
    missing[token]--;
    for (u32 index = 0; index < kWidth; index++) wrong += row[index] != feature(sender, token, index);
  }
  for (int left : missing) wrong += left != 0;
  return wrong;
}

int main(int, char** arguments) {
  const Job job(arguments[1], /*contexts=*/1, /*signals=*/1);
  std::vector<float> mine(kTokens * kWidth), arrived(job.ranks * mine.size());
  std::vector<u32> arrived_counts(job.ranks);
  const auto tokens = job.allocate<float>(mine.size()), inbox = job.allocate<float>(arrived.size());
  const auto counts = job.allocate<u32>(job.ranks);
  for (u32 at = 0; at < mine.size(); at++) mine[at] = feature(job.rank, at / kWidth, at % kWidth);
  check(cudaMemcpy(tokens.data, mine.data(), kTokens * kTokenBytes, cudaMemcpyHostToDevice));

  launch(dispatch, job.ranks, kThreads, job.device, tokens, inbox, counts);
  job.finish();

  check(cudaMemcpy(arrived.data(), inbox.data, job.ranks * kTokens * kTokenBytes, cudaMemcpyDeviceToHost));
  check(cudaMemcpy(arrived_counts.data(), counts.data, job.ranks * sizeof(u32), cudaMemcpyDeviceToHost));
  unsigned wrong = 0, total = 0;
  for (u32 sender = 0; sender < job.ranks; sender++) {
    wrong += count_wrong(job, sender, arrived_counts[sender], &arrived[sender * mine.size()]);
    total += arrived_counts[sender];
  }
  printf("figure: expert %u got %u tokens\nwrong: %u\n", job.rank, total, wrong);
  return wrong != 0;
}
