// Checks the values of every atomic in both widths. The threads of all PEs contend for the same words.
#pragma once

#include "pe.cuh"

#define ATOMIC(name)                                                                                    \
  template <typename... Operands>                                                                       \
  __device__ auto remote_##name(unsigned* at, Operands... operands) {                                   \
    return nvshmem_uint_atomic_##name(at, operands...);                                                 \
  }                                                                                                     \
  template <typename... Operands>                                                                       \
  __device__ auto remote_##name(unsigned long long* at, Operands... operands) {                         \
    return nvshmem_ulonglong_atomic_##name(at, operands...);                                            \
  }
ATOMIC(inc) ATOMIC(add) ATOMIC(set) ATOMIC(and) ATOMIC(or) ATOMIC(xor) ATOMIC(fetch) ATOMIC(fetch_inc)
ATOMIC(fetch_add) ATOMIC(fetch_and) ATOMIC(fetch_or) ATOMIC(fetch_xor) ATOMIC(swap) ATOMIC(compare_swap)
#undef ATOMIC

// A value that is not 0, and has bits in every byte.
template <typename T>
__host__ __device__ T token(unsigned long long number) {
  return T((number + 1) * 0x9e3779b97f4a7c15ull >> (64 - 8 * sizeof(T))) | 1;
}

// Sums start just below a carry out of the word, which must not reach its neighbour.
template <typename T>
struct Contended {
  T added = T(-5), added_olds = 0, counted = T(-5), counted_olds = 0, increments = T(-5);
  T swapped = 0, swapped_olds = 0, xored = 0, winners = 0, neighbour = 0;
};

// Each round has one of the `elections`, which exactly one thread must win.
template <typename T>
__global__ void contend(Contended<T>* words, T* elections, unsigned rounds) {
  const unsigned threads = gridDim.x * blockDim.x, id = nvshmem_my_pe() * threads + blockIdx.x * blockDim.x + threadIdx.x;
  for (int pe = 0; pe < nvshmem_n_pes(); pe++) {
    T added = 0, counted = 0, swapped = 0, won = 0;
    for (unsigned round = 0; round < rounds; round++) {
      const T mine = token<T>(id * rounds + round);
      added += remote_fetch_add(&words->added, token<T>(0), pe);
      counted += remote_fetch_inc(&words->counted, pe);
      swapped += remote_swap(&words->swapped, mine, pe);
      won += remote_compare_swap(&elections[round], T(0), mine, pe) == 0;
      remote_inc(&words->increments, pe);
      remote_xor(&words->xored, mine, pe);
    }
    remote_add(&words->added_olds, added, pe);
    remote_add(&words->counted_olds, counted, pe);
    remote_add(&words->swapped_olds, swapped, pe);
    remote_add(&words->winners, won, pe);
  }
}

// Each thread takes a word of its own on the next PE through all operations, beside plain arithmetic.
template <typename T>
__global__ void follow(T* words, unsigned* wrong) {
  const unsigned id = blockIdx.x * blockDim.x + threadIdx.x;
  const int pe = (nvshmem_my_pe() + 1) % nvshmem_n_pes();
  T *const word = &words[id], model = 0;
  unsigned step = 16 * id, differences = 0;
  const auto fetched = [&](T old, T next) { differences += old != model, model = next, step++; };
  const auto applied = [&](T next) {
    nvshmem_quiet();
    model = next;
    fetched(remote_fetch(word, pe), next);
  };
  const auto operand = [&] { return token<T>(step); };
  remote_set(word, operand(), pe), applied(operand());
  remote_and(word, operand(), pe), applied(model & operand());
  remote_or(word, operand(), pe), applied(model | operand());
  remote_xor(word, operand(), pe), applied(model ^ operand());
  remote_add(word, operand(), pe), applied(model + operand());
  fetched(remote_fetch_and(word, operand(), pe), model & operand());
  fetched(remote_fetch_or(word, operand(), pe), model | operand());
  fetched(remote_fetch_xor(word, operand(), pe), model ^ operand());
  // A comparison must fail on a difference in the highest bit, or in the lowest.
  fetched(remote_compare_swap(word, T(model ^ T(1) << (8 * sizeof(T) - 1)), operand(), pe), model);
  fetched(remote_compare_swap(word, T(model ^ 1), operand(), pe), model);
  fetched(remote_compare_swap(word, model, operand(), pe), operand());
  fetched(remote_swap(word, operand(), pe), operand());
  applied(model);
  atomicAdd(wrong, differences);
}

// Returns how many values are wrong on this PE.
template <typename T>
unsigned check_atomics(const Pe& pe, unsigned blocks, unsigned threads, unsigned rounds) {
  const Contended<T> start;
  Contended<T>* const words = Pe::allocate<Contended<T>>();
  T *const elections = Pe::allocate<T>(rounds), *const own = Pe::allocate<T>(blocks * threads);
  unsigned* const wrong = Pe::allocate<unsigned>();
  Pe::upload(words, &start);
  Pe::meet();
  launch(contend<T>, blocks, threads, words, elections, rounds);
  launch(follow<T>, blocks, threads, own, wrong);
  Pe::meet();

  // Whatever the order, each old value was returned once.
  Contended<T> expected, found = Pe::download(words)[0];
  for (unsigned number = 0; number < pe.count * blocks * threads * rounds; number++) {
    expected.added_olds += expected.added, expected.added += token<T>(0);
    expected.counted_olds += expected.counted++, expected.increments++;
    expected.swapped_olds += token<T>(number), expected.xored ^= token<T>(number);
  }
  expected.swapped = found.swapped, expected.swapped_olds -= found.swapped, expected.winners = rounds;
  unsigned differences = Pe::download(wrong)[0];
  for (unsigned field = 0; field < sizeof found / sizeof(T); field++)
    differences += reinterpret_cast<T*>(&found)[field] != reinterpret_cast<T*>(&expected)[field];
  if (differences) printf("%u atomics of %zu bytes are wrong, with %u threads a block\n", differences, sizeof(T), threads);
  return differences;
}
