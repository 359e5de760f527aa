// Calls that block a CUDA context, each made while a kernel waits for a signal. One rank plays both
// sides of a game through its queue to itself, which starts only once the call is under way.
//
//   blocking CASE...      plain, synchronize, free, lazy-load, queued or streams
#include <functional>
#include <map>
#include <thread>

#include "ping_pong.cuh"

constexpr int kStreams = 64;
// An engine kernel from the case before has left by then.
constexpr int kPauseMicroseconds = 300000;

struct Shared {
  volatile bool go;
  Game game;
  unsigned wrong;
};

// How many games are over. Many kernels poll it, and their reads of host memory would hold up all copies.
__device__ volatile int games;

__global__ void game(Player player, uint64_t played, Shared* shared) {
  player.side = blockIdx.x;
  while (!shared->go) __nanosleep(1000);
  shared->game.play(player, played, &shared->wrong);
  if (player.side == 0) games = games + 1;
}

__global__ void wait_for_the_end(int of_game) {
  while (games < of_game) __nanosleep(10000);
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
    wait_for_the_end<<<1, 1>>>(0);
    CHECK(cudaDeviceSynchronize());

    int at = 1;
    // The second kernel of a stream cannot start, and holds up whatever shares its hardware queue.
    const auto occupy = [&](cudaStream_t stream) {
      for (int kernel = 0; kernel < 2; kernel++) wait_for_the_end<<<1, 1, 0, stream>>>(at);
    };
    const std::map<std::string, std::function<void()>> calls = {
        {"plain", [] {}},
        {"synchronize", [] { CHECK(cudaDeviceSynchronize()); }},
        {"free", [&] { CHECK(cudaFree(memory)); }},
        {"lazy-load", [&] { never_launched_before<<<1, 1, 0, alone.stream>>>(shared); }},
        {"queued", [&] { occupy(alone.stream); }},
        {"streams", [&] { for (cudaStream_t stream : streams) occupy(stream); }},
    };
    for (; at < count; at++) {
      shared->go = false;
      game<<<2, 1, 0, alone.stream>>>(player, (at - 1) * Game::kRounds, shared);
      std::thread starter([&] { usleep(kPauseMicroseconds), shared->go = true; });
      calls.at(cases[at])();
      starter.join();
      CHECK(cudaStreamSynchronize(alone.stream));
      CHECK(cudaDeviceSynchronize());
      shared->game.report(cases[at]);
    }
  }
  return verdict(shared->wrong);
}
