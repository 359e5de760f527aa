// Between two ranks: the round trip of an 8-byte put with a signal, and a 64 MiB put beside a
// device-to-device copy. Each figure is the median of several runs, and the two copies alternate.
#include <algorithm>
#include <vector>

#include "ping_pong.cuh"

constexpr int kRuns = 7, kWarmUp = 200, kRounds = 2000, kPuts = 20;
constexpr size_t kBytes = 64 << 20;
constexpr ncclGinSignal_t kDone = 2;

struct Results {
  double microseconds;
  unsigned wrong;
};

__global__ void time_round_trip(const Player player, uint64_t played, Results* results) {
  player.play(played + 1, played + kWarmUp, &results->wrong);
  results->microseconds = player.play(played + kWarmUp + 1, played + kWarmUp + kRounds, &results->wrong);
}

// Each put is complete before the next is posted. The first ones start the engine and its movers.
__global__ void time_put(const ncclDevComm device, Window source, Window target, Results* results) {
  ncclGin gin(device, 0);
  uint64_t start = 0;
  for (int put = -3; put < kPuts; put++) {
    if (put == 0) start = now_ns();
    gin.put(ncclTeamWorld(device), 1, target.handle, 0, source.handle, 0, kBytes);
    gin.flush(ncclCoopThread());
  }
  results->microseconds = (now_ns() - start) / 1e3 / kPuts;
}

// Rank 0 tells rank 1 that the target may be checked.
__global__ void hand_over(const ncclDevComm device) {
  ncclGin gin(device, 0);
  if (device.rank == 0) gin.signal(ncclTeamWorld(device), 1, ncclGin_SignalInc{kDone});
  if (device.rank == 1) gin.waitSignal(ncclCoopThread(), kDone, 1);
}

double time_copy(cudaStream_t stream, Window source, Window target) {
  cudaEvent_t start, end;
  CHECK(cudaEventCreate(&start) | cudaEventCreate(&end));
  for (int copy = -3; copy < kPuts; copy++) {
    if (copy == 0) CHECK(cudaEventRecord(start, stream));
    CHECK(cudaMemcpyAsync(target.bytes, source.bytes, kBytes, cudaMemcpyDeviceToDevice, stream));
  }
  float milliseconds;
  CHECK(cudaEventRecord(end, stream) || cudaEventSynchronize(end) || cudaEventElapsedTime(&milliseconds, start, end));
  return milliseconds * 1e3 / kPuts;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

int main() {
  Results* results = pinned<Results>();
  {
    const Communicator pair;
    const ncclDevComm device = pair.device(1, 3, 0, 0);
    const Window source = pair.window(kBytes), target = pair.window(kBytes);
    const Player player{device, pair.window(4096), pair.rank, 1 - pair.rank};
    fill<<<64, 512, 0, pair.stream>>>(source.bytes, kBytes, pair.rank);
    const auto result = [&] {
      CHECK(cudaDeviceSynchronize());
      return results->microseconds;
    };

    std::vector<double> trips, puts, copies;
    for (int run = 0; run < kRuns; run++) {
      time_round_trip<<<1, 1, 0, pair.stream>>>(player, run * (kWarmUp + kRounds), results);
      trips.push_back(result());
    }
    for (int run = 0; run < kRuns && pair.rank == 0; run++) {
      time_put<<<1, 1, 0, pair.stream>>>(device, source, target, results);
      puts.push_back(result());
      copies.push_back(time_copy(pair.stream, source, target));
    }
    hand_over<<<1, 1, 0, pair.stream>>>(device);
    count_differences<<<64, 512, 0, pair.stream>>>(target.bytes, kBytes, 0, &results->wrong);
    result();
    if (pair.rank == 0) {
      printf("figure: round trip %.1f us\n", median(trips));
      printf("figure: 64 MiB put %.0f GB/s, %.0f%% of a copy's %.0f GB/s\n", kBytes / median(puts) / 1e3,
             100 * median(copies) / median(puts), kBytes / median(copies) / 1e3);
    }
  }
  return verdict(results->wrong);
}
