// Puts with NCCL's device code. It prints each of several runs, and checks what arrives.
//
//   speed PART...      round-trip, rate and bandwidth take two ranks, and pause takes one
#include <sys/resource.h>

#include <map>

#include "ping_pong.cuh"

constexpr int kRuns = 7;
constexpr ncclGinSignal_t kDone = 2;

struct Results {
  double microseconds;
  unsigned wrong;
};

struct Bench {
  const Communicator& job;
  Results* results;

  double result() const {
    CHECK(cudaDeviceSynchronize());
    return results->microseconds;
  }

  void print(const char* name, double value) const {
    if (job.rank == 0) printf("measured: %s = %f\n", name, value);
  }

  Window filled(size_t bytes) const {
    const Window window = job.window(bytes);
    fill<<<64, 512, 0, job.stream>>>(window.bytes, bytes, job.rank);
    return window;
  }

  void check_at_the_peer(const ncclDevComm& device, Window target, size_t bytes) const;
};

// Rank 0 tells rank 1 that the target may be checked.
__global__ void hand_over(const ncclDevComm device) {
  ncclGin gin(device, 0);
  if (device.rank == 0) gin.signal(ncclTeamWorld(device), 1, ncclGin_SignalInc{kDone});
  if (device.rank == 1) gin.waitSignal(ncclCoopThread(), kDone, 1);
}

void Bench::check_at_the_peer(const ncclDevComm& device, Window target, size_t bytes) const {
  hand_over<<<1, 1, 0, job.stream>>>(device);
  if (job.rank == 1) count_differences<<<64, 512, 0, job.stream>>>(target.bytes, bytes, 0, &results->wrong);
  result();
}

__global__ void time_round_trip(const Player player, uint64_t played, int warm_up, int rounds, Results* results) {
  player.play(played + 1, played + warm_up, &results->wrong);
  results->microseconds = player.play(played + warm_up + 1, played + warm_up + rounds, &results->wrong);
}

void round_trip(const Bench& bench) {
  constexpr int kWarmUp = 20, kRounds = 300;
  const Communicator& job = bench.job;
  const Player player{job.device(1, 2, 0, 0), job.window(4096), job.rank, 1 - job.rank};
  for (int run = 0; run < kRuns; run++) {
    time_round_trip<<<1, 1, 0, job.stream>>>(player, run * (kWarmUp + kRounds), kWarmUp, kRounds, bench.results);
    bench.print("round trip, us", bench.result());
  }
}

// Block 0 serves after a pause, in which the engine leaves, and block 1 answers.
__global__ void time_first_round_trip(Player player, uint64_t round, Results* results) {
  player.side = blockIdx.x;
  for (const uint64_t due = now_ns() + 80'000'000 + round * 37'000; player.side == 0 && now_ns() < due;) continue;
  const double microseconds = player.play(round, round, &results->wrong);
  if (player.side == 0) results->microseconds = microseconds;
}

double cpu_seconds() {
  rusage usage;
  CHECK(getrusage(RUSAGE_SELF, &usage));
  return usage.ru_utime.tv_sec + usage.ru_stime.tv_sec + (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1e6;
}

void after_a_pause(const Bench& bench) {
  const Player player{bench.job.device(1, 2, 0, 0), bench.job.window(4096), 0, 0};
  for (int round = 1; round <= 6 * kRuns + 1; round++) {
    time_first_round_trip<<<2, 1, 0, bench.job.stream>>>(player, round, bench.results);
    bench.print("round trip, us", bench.result());
  }
  // The whole process counts, with NCCL's threads.
  for (const char* name : {"idle for the first second, % of a core", "idle for the next, % of a core", "idle from then on, % of a core"}) {
    const double before = cpu_seconds();
    sleep(1);
    bench.print(name, 100 * (cpu_seconds() - before));
  }
}

constexpr int kContexts = 64, kWarp = 32, kPutsOfAThread = 100;

// A warp for each context. Each thread has a target of its own.
__global__ void put_words(const ncclDevComm device, Window source, Window target) {
  ncclGin gin(device, blockIdx.x);
  const size_t at = 8 * (blockIdx.x * kWarp + threadIdx.x);
  for (int put = 0; put < kPutsOfAThread; put++) gin.put(ncclTeamWorld(device), 1, target.handle, at, source.handle, at, 8);
  gin.flush(ncclCoopWarp());
}

void rate(const Bench& bench) {
  const Communicator& job = bench.job;
  const size_t bytes = 8 * kContexts * kWarp;
  const ncclDevComm device = job.device(kContexts, 3, 0, 0);
  const Window source = bench.filled(bytes), target = job.window(bytes);
  for (int run = 0; run < kRuns && job.rank == 0; run++) {
    const double time = microseconds_of(job.stream, [&] { put_words<<<kContexts, kWarp, 0, job.stream>>>(device, source, target); });
    bench.print("puts on 64 contexts, M/s", kContexts * kWarp * kPutsOfAThread / time);
  }
  bench.check_at_the_peer(device, target, bytes);
}

constexpr int kLongPuts = 12;
constexpr size_t kLongBytes = 64 << 20;

// Each put has a source and a target of its own. Puts with a negative index warm up the engine and its copy kernel.
__global__ void time_puts(const ncclDevComm device, Window source, Window target, bool one_at_a_time, Results* results) {
  ncclGin gin(device, 0);
  uint64_t start = 0;
  for (int put = -3; put < kLongPuts; put++) {
    if (put == 0) start = now_ns();
    const size_t at = (put + kLongPuts) % kLongPuts * kLongBytes;
    gin.put(ncclTeamWorld(device), 1, target.handle, at, source.handle, at, kLongBytes);
    if (one_at_a_time || put < 0 || put == kLongPuts - 1) gin.flush(ncclCoopThread());
  }
  results->microseconds = (now_ns() - start) / 1e3;
}

// The copies are queued on a stream, as the puts are on their queue.
void bandwidth(const Bench& bench) {
  constexpr size_t kAll = kLongPuts * kLongBytes;
  const Communicator& job = bench.job;
  const ncclDevComm device = job.device(1, 3, 0, 0);
  const Window source = bench.filled(kAll), target = job.window(kAll);
  const auto copy = [&] {
    for (size_t at = 0; at < kAll; at += kLongBytes)
      CHECK(cudaMemcpyAsync(target.bytes + at, source.bytes + at, kLongBytes, cudaMemcpyDeviceToDevice, job.stream));
  };
  for (int run = 0; run < kRuns && job.rank == 0; run++) {
    for (const bool one_at_a_time : {false, true}) {
      time_puts<<<1, 1, 0, job.stream>>>(device, source, target, one_at_a_time, bench.results);
      bench.print(one_at_a_time ? "64 MiB puts, each flushed, GB/s" : "64 MiB puts, GB/s", kAll / bench.result() / 1e3);
    }
    copy();
    bench.print("64 MiB copies, GB/s", kAll / microseconds_of(job.stream, copy) / 1e3);
  }
  bench.check_at_the_peer(device, target, kAll);
}

int main(int count, char** parts) {
  const std::map<std::string, void (*)(const Bench&)> all = {
      {"round-trip", round_trip}, {"pause", after_a_pause}, {"rate", rate}, {"bandwidth", bandwidth}};
  Results* results = pinned<Results>();
  // Each part has a communicator of its own, so that the engine watches no other's queues.
  for (int at = 1; at < count; at++) all.at(parts[at])({Communicator(), results});
  return verdict(results->wrong);
}
