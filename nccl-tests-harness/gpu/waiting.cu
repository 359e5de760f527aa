// Kernels that wait, and what becomes of them.
//
//   waiting full      one rank: kernels take every SM and wait for a signal, for a bounded time
//   waiting idle      one rank: a kernel needs every SM while the communicator is idle
//   waiting abort     two ranks: another thread aborts a collective, and then a wait for a signal
//   waiting exit      two ranks: one exits after its last wait, with the communicator open
#include <chrono>
#include <filesystem>
#include <functional>
#include <map>
#include <thread>

#include "ping_pong.cuh"

constexpr int kThreads = 1024, kBlocksPerSm = 2;
constexpr uint64_t kMillisecond = 1000000;

struct Shared {
  volatile bool over;
  unsigned wrong, gave_up;
  volatile uint32_t aborted;
};

template <typename Condition>
__device__ bool within(uint64_t milliseconds, Condition condition) {
  for (const uint64_t start = now_ns(); !condition(); __nanosleep(1000))
    if (now_ns() - start > milliseconds * kMillisecond) return false;
  return true;
}

// Counts the block in, and waits for all others to run as well.
__device__ bool all_run(unsigned* arrived, uint64_t milliseconds) {
  atomicAdd(arrived, 1);
  return within(milliseconds, [&] { return atomicAdd(arrived, 0) == gridDim.x; });
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm) census(unsigned* arrived, Shared* shared) {
  if (threadIdx.x == 0 && !all_run(arrived, 50)) shared->gave_up = 1;
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm) fill_and_wait(const ncclDevComm device, unsigned* arrived, Shared* shared) {
  if (threadIdx.x == 0) {
    ncclGin gin(device, 0);
    // An engine kernel that lingers has to leave first.
    if (!all_run(arrived, 3000)) shared->wrong = 1;
    if (blockIdx.x == 0) gin.signal(ncclTeamWorld(device), 0, ncclGin_SignalInc{0});
    if (!within(3000, [&] { return gin.readSignal(0) == 1; })) shared->gave_up = 1;
  }
  __syncthreads();
}

__global__ void stay_resident(Shared* shared) {
  within(2000, [&] { return shared->over; });
}

__global__ void await_signal(const ncclDevComm device, uint64_t expected, Shared* shared) {
  ncclGin gin(device, 0);
  gin.waitSignal(ncclCoopThread(), 0, 1);
  shared->wrong += gin.readSignal(0) != expected;
}

__global__ void play(Player player, Shared* shared) {
  player.side += blockIdx.x;
  player.play(1, 5, &shared->wrong);
}

int all_blocks() { return kBlocksPerSm * attribute(cudaDevAttrMultiProcessorCount); }

void full(Shared* shared) {
  const Communicator alone;
  const ncclDevComm device = alone.device(1, 1, 0, 0);
  fill_and_wait<<<all_blocks(), kThreads, 0, alone.stream>>>(device, zeros<unsigned>(1), shared);
  CHECK(cudaGetLastError());
  // The signal must still arrive, even if the first kernel gave up on it.
  await_signal<<<1, 1, 0, alone.stream>>>(device, 1, shared);
  CHECK(cudaStreamSynchronize(alone.stream));
  printf("figure: %s\n", shared->gave_up ? "stalled" : "finished");
}

double seconds_in_our_threads() {
  double total = 0;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    double nanoseconds = 0;
    std::ifstream(thread.path() / "comm") >> name;
    std::ifstream(thread.path() / "schedstat") >> nanoseconds;
    if (name.rfind("genever-", 0) == 0) total += nanoseconds / 1e9;
  }
  return total;
}

void idle(Shared* shared) {
  constexpr int kTries = 20;
  const Communicator alone;
  unsigned* arrived = zeros<unsigned>(kTries + 1);
  const auto has_room = [&] {
    shared->gave_up = 0;
    census<<<all_blocks(), kThreads, 0, alone.stream>>>(arrived++, shared);
    CHECK(cudaGetLastError());
    CHECK(cudaStreamSynchronize(alone.stream));
    return !shared->gave_up;
  };
  play<<<2, 1, 0, alone.stream>>>(Player{alone.device(1, 2, 0, 0), alone.window(4096), 0, 0}, shared);
  CHECK(cudaStreamSynchronize(alone.stream));
  for (int attempt = 0; attempt < kTries; attempt++) usleep(30000), shared->wrong += !has_room();

  // By then the engine has been idle for 2 s.
  usleep(1500000);
  const double before = seconds_in_our_threads();
  sleep(1);
  const double share = seconds_in_our_threads() - before;
  printf("figure: the idle threads take %.2f%% of a core\n", 100 * share);
  shared->wrong += before == 0 || share >= 0.02;

  // The check must be able to notice even a single thread that stays on the GPU.
  cudaStream_t other;
  CHECK(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
  stay_resident<<<1, 1, 0, other>>>(shared);
  usleep(30000);
  if (has_room()) puts("a resident kernel went unnoticed"), shared->wrong++;
  shared->over = true;
  CHECK(cudaDeviceSynchronize());
}

// Rank 0 starts something that rank 1 never answers, and waits for it. Both abort from a second thread.
void abort_while(const char* what, const Communicator& pair, const std::function<void()>& start, Shared* shared) {
  shared->aborted = 0;
  if (pair.rank == 0) start();
  std::thread aborter([&] {
    CHECK(cudaSetDevice(0));
    usleep(pair.rank == 0 ? 200000 : 500000);
    if (pair.rank == 0 && cudaStreamQuery(pair.stream) != cudaErrorNotReady) printf("%s did not wait\n", what), shared->wrong++;
    const auto since = std::chrono::steady_clock::now();
    shared->aborted = 1;
    CHECK(ncclCommAbort(pair.comm));
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - since).count();
    if (pair.rank == 0) printf("figure: %s aborted in %.2f s\n", what, seconds), fflush(stdout);
    shared->wrong += seconds > 5;
  });
  CHECK(cudaStreamSynchronize(pair.stream));
  aborter.join();
}

void aborts(Shared* shared) {
  constexpr int kCount = 1 << 18;
  CHECK(cudaSetDevice(0));
  unsigned* numbers = zeros<unsigned>(kCount);
  const auto sum = [&](const Communicator& pair) {
    CHECK(cudaMemsetAsync(numbers, 1 + pair.rank, kCount * sizeof *numbers, pair.stream));
    CHECK(ncclAllReduce(numbers, numbers, kCount, ncclUint32, ncclSum, pair.comm, pair.stream));
  };
  const auto works = [&](const Communicator& pair) {
    unsigned last;
    sum(pair);
    CHECK(cudaStreamSynchronize(pair.stream));
    CHECK(cudaMemcpy(&last, numbers + kCount - 1, sizeof last, cudaMemcpyDeviceToHost));
    shared->wrong += last != 0x03030303;
  };
  // Never destroyed, since they are aborted.
  const Communicator& first = *new Communicator;
  works(first);
  abort_while("a collective", first, [&] { sum(first); }, shared);

  const Communicator& second = *new Communicator;
  works(second);
  // NCCL gives its abort flag to its own kernels only, so an application brings one.
  ncclDevComm device = second.device(1, 1, 0, 0);
  printf("NCCL's abort flag: %p\n", device.abortFlag);
  device.abortFlag = const_cast<uint32_t*>(&shared->aborted);
  abort_while("a wait for a signal", second, [&] { await_signal<<<1, 1, 0, second.stream>>>(device, 0, shared); }, shared);

  const Communicator third;
  play<<<1, 1, 0, third.stream>>>(Player{third.device(1, 2, 0, 0), third.window(4096), third.rank, 1 - third.rank}, shared);
  works(third);
}

// Rank 1's last act is a put, which rank 0 waits for.
void exits(Shared* shared) {
  const Communicator& pair = *new Communicator;
  play<<<1, 1, 0, pair.stream>>>(Player{pair.device(1, 2, 0, 0), pair.window(4096), pair.rank, 1 - pair.rank}, shared);
  CHECK(cudaStreamSynchronize(pair.stream));
  if (pair.rank == 1) return;
  sleep(2);
  ncclResult_t error;
  CHECK(ncclCommGetAsyncError(pair.comm, &error));
  CHECK(error);
}

int main(int, char** arguments) {
  const std::map<std::string, void (*)(Shared*)> cases = {{"full", full}, {"idle", idle}, {"abort", aborts}, {"exit", exits}};
  Shared* shared = pinned<Shared>();
  cases.at(arguments[1])(shared);
  return verdict(shared->wrong);
}
