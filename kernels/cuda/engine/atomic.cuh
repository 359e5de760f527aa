// Executing the host's atomics, other than 64-bit adds whose results are discarded.
//
// Each is a compare-and-swap loop. That is atomic against the adds of this and other GPUs.
#pragma once

#include "engine/state.cuh"

namespace genever {
namespace engine {

// Returns what a word becomes, as `Atomic::apply` does in `transport/src/wqe/atomic.rs`.
__device__ inline u64 updated(const AtomicCommand& atomic, u64 old) {
  const u64 value = atomic.operands[0], expected = atomic.operands[1];
  const u64 mask = atomic.operands[2], expected_mask = atomic.operands[3];
  if (!(atomic.form & kAtomicCompares)) return ((old & ~mask) + (value & ~mask)) ^ ((old ^ value) & mask);
  return (old ^ expected) & expected_mask ? old : (old & ~mask) | (value & mask);
}

// Applies `atomic` and returns the word's old value. A word that keeps its value is only loaded.
template <typename Word>
__device__ inline Word apply(const AtomicCommand& atomic, Word* word) {
  for (Word old = load_relaxed(word);;) {
    const Word next = Word(updated(atomic, old));
    const Word found = next == old ? old : compare_swap_relaxed(word, old, next);
    if (found == old) return old;
    old = found;
  }
}

// Executes the commands of the first `count` lanes, which are atomics. Each is visible everywhere before the
// next starts. The whole warp calls this.
__device__ inline void execute_atomics(const Command& command, u32 count) {
  AtomicCommand* rest = reinterpret_cast<AtomicCommand*>(command.amount);
  const AtomicCommand atomic = lane() < count ? snapshot(rest) : AtomicCommand{};
#pragma unroll 1
  for (u32 turn = 0; turn < count; turn++) {
    if (lane() == turn) {
      const bool is_wide = atomic.form & kAtomicIsWide;
      const u64 old = is_wide ? apply(atomic, reinterpret_cast<u64*>(command.target))
                              : apply(atomic, reinterpret_cast<u32*>(command.target));
      store_relaxed(&rest->old, old);
      if (atomic.result && is_wide) store_relaxed(reinterpret_cast<u64*>(atomic.result), old);
      if (atomic.result && !is_wide) store_relaxed(reinterpret_cast<u32*>(atomic.result), swap_bytes(u32(old)));
    }
    publish(true);
  }
}

}  // namespace engine
}  // namespace genever
