// Runs a kernel: each block is a thread, and each of its CUDA threads a fiber.
#pragma once

#include <cstdint>
#include <functional>

namespace emulated {

struct Index {
  unsigned x, y, z;
};

struct Position {
  Index thread, block, block_size, grid_size;
};

// Where the running fiber is.
inline thread_local Position position;

// Returns when every block has ended.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);

// Lets the block's other fibers run. Every polling loop must get here.
void yield();

// Waits for the whole warp, and returns what each of its 32 lanes gave.
const uint64_t* warp_exchange(uint64_t value);

// Waits for the whole block, and returns whether any thread gave true.
bool block_barrier(bool value);

}  // namespace emulated
