// Calls that block a CUDA context, each made while a kernel waits for a signal. One rank plays both
// sides of a game through its queue to itself, which starts only once the call is under way.
//
//   blocking CASE...      plain, synchronize, free, lazy-load, queued or streams
#include <functional>
#include <map>
#include <thread>

#include "ping_pong.cuh"

constexpr int kWarmUp = 5, kRounds = 30, kStreams = 64;

struct Shared {
  volatile bool go, over;
  double microseconds;
  unsigned wrong;
};

__global__ void game(Player player, uint64_t played, Shared* shared) {
  player.side = blockIdx.x;
  while (!shared->go) __nanosleep(1000);
  player.play(played + 1, played + kWarmUp, &shared->wrong);
  const double microseconds = player.play(played + kWarmUp + 1, played + kWarmUp + kRounds, &shared->wrong);
  if (player.side == 0) shared->microseconds = microseconds, shared->over = true;
}

__global__ void wait_for_the_end(Shared* shared) {
  while (!shared->over) __nanosleep(10000);
}

__global__ void never_launched_before(Shared* shared) { shared->wrong += !shared->go; }

int main(int count, char** cases) {
  Shared* shared = pinned<Shared>();
  {
    const Communicator alone;
    const Player player{alone.device(1, 2, 0, 0), alone.window(4096), 0, 0};
    void* memory;
    cudaStream_t streams[kStreams];
    CHECK(cudaMalloc(&memory, 64 << 20));
    for (cudaStream_t& stream : streams) CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    // Loads the kernel, so that only the case that is meant to does so lazily.
    shared->over = true;
    wait_for_the_end<<<1, 1>>>(shared);
    CHECK(cudaDeviceSynchronize());

    // The second kernel of a stream cannot start, and holds up whatever shares its hardware queue.
    const auto occupy = [&](cudaStream_t stream) {
      for (int kernel = 0; kernel < 2; kernel++) wait_for_the_end<<<1, 1, 0, stream>>>(shared);
    };
    const std::map<std::string, std::function<void()>> calls = {
        {"plain", [] {}},
        {"synchronize", [] { CHECK(cudaDeviceSynchronize()); }},
        {"free", [&] { CHECK(cudaFree(memory)); }},
        {"lazy-load", [&] { never_launched_before<<<1, 1, 0, alone.stream>>>(shared); }},
        {"queued", [&] { occupy(alone.stream); }},
        {"streams", [&] { for (cudaStream_t stream : streams) occupy(stream); }},
    };
    for (int at = 1; at < count; at++) {
      shared->go = shared->over = false;
      game<<<2, 1, 0, alone.stream>>>(player, (at - 1) * (kWarmUp + kRounds), shared);
      std::thread starter([&] { usleep(100000), shared->go = true; });
      calls.at(cases[at])();
      starter.join();
      CHECK(cudaStreamSynchronize(alone.stream));
      CHECK(cudaDeviceSynchronize());
      printf("figure: %s %.0f us\n", cases[at], shared->microseconds);
      fflush(stdout);
    }
  }
  return verdict(shared->wrong);
}
