// Round trips of an 8-byte put with a signal, made with NCCL's device code.
#pragma once

#include <algorithm>
#include <iterator>

#include "rank.cuh"

// One side of a game. Each value is checked as it arrives.
struct Player {
  ncclDevComm device;
  Window window;
  int side;  // 0 serves
  int peer;

  // Plays rounds `first` to `last`, counted from 1, and returns the mean round trip in microseconds.
  __device__ double play(uint64_t first, uint64_t last, unsigned* wrong) const {
    const ncclTeam world = ncclTeamWorld(device);
    ncclGin gin(device, 0);
    volatile uint64_t* words = reinterpret_cast<uint64_t*>(window.bytes);
    const int other = 1 - side;
    // Each side has a word to send from, a word to receive in, and a signal, on lines of their own.
    const auto send = [&](uint64_t round) {
      words[64 * side] = round;
      gin.put(world, peer, window.handle, 512 * other + 256, window.handle, 512 * side, 8, ncclGin_SignalInc{ncclGinSignal_t(other)});
    };
    const uint64_t start = now_ns();
    for (uint64_t round = first; round <= last; round++) {
      if (side == 0) send(round);
      gin.waitSignal(ncclCoopThread(), side, round);
      const uint64_t received = words[64 * side + 32];
      if (side == 1) send(round);
      if (received != round) atomicAdd(wrong, 1);
    }
    return (now_ns() - start) / 1e3 / (last - first + 1);
  }
};

// A game in which each round trip is timed. It lives in pinned memory.
struct Game {
  static constexpr int kRounds = 101;
  double microseconds[kRounds];

  // Plays the rounds that follow the `played` ones.
  __device__ void play(const Player& player, uint64_t played, unsigned* wrong) {
    for (int round = 0; round < kRounds; round++) {
      const double time = player.play(played + round + 1, played + round + 1, wrong);
      if (player.side == 0) microseconds[round] = time;
    }
  }

  // Prints the median, and the first round trip, which includes whatever the library needs to get going.
  void report(const std::string& name) {
    const double first = microseconds[0];
    std::sort(std::begin(microseconds), std::end(microseconds));
    printf("figure: %s %.0f us\n", name.c_str(), microseconds[kRounds / 2]);
    printf("measured: %s, us = %f\n", name.c_str(), microseconds[kRounds / 2]);
    printf("measured: %s, first, us = %f\n", name.c_str(), first);
    fflush(stdout);
  }
};
