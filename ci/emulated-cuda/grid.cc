#include "grid.h"

#include <sched.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

namespace emulated {

namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackBytes = 32 << 10;

// Results alternate between two sets, since a fast fiber may arrive again before a slow one has read.
struct Barrier {
  unsigned members = 0, arrived = 0;
  uint64_t round = 0, values[2][kWarp] = {};

  void release_if_full() {
    if (arrived && arrived == members) arrived = 0, round++;
  }
};

struct Fiber {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  jmp_buf resume;
  const Barrier* waits_for = nullptr;
  uint64_t round = 0;
  bool started = false, ended = false;
};

struct Block {
  const std::function<void()>& kernel;
  std::vector<Fiber> fibers;
  std::vector<Barrier> warps;
  Barrier all;
  jmp_buf scheduler;
};

thread_local Block* block;

Fiber& running() { return block->fibers[position.thread.x]; }

void arrive(Barrier& barrier) {
  running().waits_for = &barrier;
  running().round = barrier.round;
  barrier.arrived++;
  barrier.release_if_full();
  yield();
}

void fiber_main() {
  block->kernel();
  running().ended = true;
  for (Barrier* barrier : {&block->all, &block->warps[position.thread.x / kWarp]}) {
    barrier->members--;
    barrier->release_if_full();
  }
  _longjmp(block->scheduler, 1);
}

__attribute__((noinline)) void switch_to(Fiber& fiber) {
  if (_setjmp(block->scheduler)) return;
  if (fiber.started) _longjmp(fiber.resume, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

void run_block(Position where, const std::function<void()>& kernel) {
  const unsigned threads = where.block_size.x;
  Block state{kernel, std::vector<Fiber>(threads), std::vector<Barrier>((threads + kWarp - 1) / kWarp), {threads}, {}};
  for (unsigned thread = 0; thread < threads; thread++) state.warps[thread / kWarp].members++;
  block = &state;
  position = where;
  for (unsigned pass = 1; state.all.members; pass++) {
    bool ran = false;
    for (unsigned thread = 0; thread < threads; thread++) {
      Fiber& fiber = state.fibers[thread];
      if (fiber.ended || (fiber.waits_for && fiber.waits_for->round == fiber.round)) continue;
      fiber.waits_for = nullptr;
      position.thread.x = thread;
      switch_to(fiber);
      ran = true;
    }
    if (!ran) {
      fprintf(stderr, "emulated CUDA: the threads of block %u wait at different barriers\n", where.block.x);
      abort();
    }
    if (pass % 16 == 0) sched_yield();
  }
  block = nullptr;
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  std::vector<std::thread> workers;
  for (unsigned index = 0; index < blocks; index++)
    workers.emplace_back(run_block, Position{{0}, {index}, {threads, 1, 1}, {blocks, 1, 1}}, std::cref(kernel));
  for (std::thread& worker : workers) worker.join();
}

void yield() {
  if (!_setjmp(running().resume)) _longjmp(block->scheduler, 1);
}

const uint64_t* warp_exchange(uint64_t value) {
  Barrier& warp = block->warps[position.thread.x / kWarp];
  uint64_t* values = warp.values[warp.round % 2];
  values[position.thread.x % kWarp] = value;
  arrive(warp);
  return values;
}

bool block_barrier(bool value) {
  uint64_t& any = block->all.values[block->all.round % 2][0];
  any = (block->all.arrived ? any : 0) | value;
  arrive(block->all);
  return any;
}

}  // namespace emulated
