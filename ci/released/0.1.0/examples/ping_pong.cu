// Two ranks pass a number back and forth inside one kernel, each adding 1, and time the round trip.
//
//   ping_pong FOLDER [ROUNDS]
#include <genever.cuh>

#include "job.h"

using namespace genever;

constexpr u32 kArrived = 0;

// Word 0 of the window receives, and word 1 is sent from.
__global__ void ping_pong(genever_device device, Array<u64> words, u64 rounds) {
  const Channel channel(device, 0);
  const u32 peer = 1 - device.rank;
  for (u64 round = 1; round <= rounds; round++) {
    if (device.rank == 1 && !channel.wait(Thread{}, kArrived, round)) return;
    // The peer has answered the last put, so its source is free without a flush.
    words.data[1] = words.data[0] + 1;
    if (!channel.put_signal(Thread{}, peer, {words.window, 0}, {words.window, 8}, 8, kArrived)) return;
    if (device.rank == 0 && !channel.wait(Thread{}, kArrived, round)) return;
  }
  channel.flush(Thread{}, peer);
}

__global__ void meet(genever_device device) { Channel(device, 0).barrier(Thread{}); }

int main(int count, char** arguments) {
  const u64 rounds = count > 2 ? strtoull(arguments[2], nullptr, 10) : 1000;
  if (rounds == 0) quit("the number of rounds must be positive");
  const Job job(arguments[1], /*contexts=*/1, /*signals=*/1);
  if (job.ranks != 2) quit("this takes two ranks");
  const Array<u64> words = job.allocate<u64>(2);
  launch(meet, 1, 1, job.device);
  job.finish();

  const auto start = std::chrono::steady_clock::now();
  launch(ping_pong, 1, 1, job.device, words, rounds);
  job.finish();
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;

  u64 last;
  check(cudaMemcpy(&last, words.data, sizeof(last), cudaMemcpyDeviceToHost));
  const bool wrong = last != 2 * rounds - job.rank;
  if (job.rank == 0) printf("figure: round trip %.1f us\n", time.count() / rounds);
  printf("wrong: %d\n", wrong);
  return wrong;
}
