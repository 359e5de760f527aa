// Checks the values of NVSHMEM's puts, gets, signals and atomics, from kernels and from the host.
//
//   operations ROUNDS ADDS [alone]
//
// Contention lasts ROUNDS rounds. Then a warp posts ADDS adds from each thread without waiting: with one queue to
// each PE, 2,048 take its 16-bit counter around. It prints the fewest bytes that the PE has sent or fetched.
// With `alone`, elements and atomics come only from blocks of one thread, and not from whole warps too.
#include "atomics.cuh"

constexpr unsigned kWords = 1 << 15, kBytes = kWords * sizeof(unsigned), kWarp = 32;

struct Buffers {
  unsigned inbox[kWords], outbox[kWords];
  uint64_t signal, sum;
  unsigned wrong;
};

__device__ int next_pe() { return (nvshmem_my_pe() + 1) % nvshmem_n_pes(); }

// One thread puts with a signal, and must find the previous PE's last word once its signal has come.
__global__ void put_with_signal(Buffers* buffers, const unsigned* source, int operation, uint64_t value, uint64_t sum,
                                unsigned last_word) {
  nvshmem_putmem_signal(buffers->inbox, source, kBytes, &buffers->signal, value, operation, next_pe());
  nvshmem_signal_wait_until(&buffers->signal, NVSHMEM_CMP_EQ, sum);
  buffers->wrong += buffers->inbox[kWords - 1] != last_word;
}

__global__ void put_by_block(Buffers* buffers) { nvshmemx_putmem_block(buffers->inbox, buffers->outbox, kBytes, next_pe()); }
__global__ void get_by_block(Buffers* buffers) { nvshmemx_getmem_block(buffers->inbox, buffers->outbox, kBytes, next_pe()); }
__global__ void put_to_self(Buffers* buffers) { nvshmem_putmem(buffers->inbox, buffers->outbox, kBytes, nvshmem_my_pe()); }

// NVSHMEM packs a warp's adjacent elements into one WQE of up to five slots.
__global__ void put_elements(Buffers* buffers, unsigned words) {
  const auto source = [&](auto* type, unsigned at) { return reinterpret_cast<decltype(type)>(buffers->outbox)[at]; };
  const unsigned quarter = words / 4, lane = threadIdx.x;
  unsigned char* const bytes = reinterpret_cast<unsigned char*>(buffers->inbox);
  unsigned long long* const longs = reinterpret_cast<unsigned long long*>(buffers->inbox);
  for (unsigned at = lane; at < 4 * quarter; at += blockDim.x) nvshmem_uchar_p(bytes + at, source(bytes, at), next_pe());
  for (unsigned at = quarter + lane; at < 2 * quarter; at += blockDim.x) nvshmem_uint_p(buffers->inbox + at, buffers->outbox[at], next_pe());
  for (unsigned at = quarter + lane; at < 2 * quarter; at += blockDim.x) nvshmem_ulonglong_p(longs + at, source(longs, at), next_pe());
}

__global__ void get_elements(Buffers* buffers, unsigned words) {
  for (unsigned at = threadIdx.x; at < words; at += blockDim.x) buffers->inbox[at] = nvshmem_uint_g(buffers->outbox + at, next_pe());
}

__global__ void add_without_waiting(Buffers* buffers, unsigned adds) {
  for (unsigned add = 0; add < adds; add++) nvshmemx_signal_op(&buffers->sum, threadIdx.x + 1, NVSHMEM_SIGNAL_ADD, next_pe());
}

// Runs transfers, each of fresh words from an outbox to an inbox.
class Transfers {
 public:
  Buffers* const buffers = Pe::allocate<Buffers>();
  // The outbox again, in the host's memory.
  std::vector<unsigned> on_host = std::vector<unsigned>(kWords);
  unsigned wrong = 0;

  explicit Transfers(const Pe& pe) : pe_(pe) {}

  unsigned word(int pe, unsigned at) const { return token<unsigned>((step_ * pe_.count + pe) * kWords + at); }

  // `transfer` must fill the first `words` of the inbox from the outbox of the PE `from`.
  template <typename Transfer>
  void run(const char* name, int from, unsigned words, Transfer transfer) {
    step_++;
    for (unsigned at = 0; at < kWords; at++) on_host[at] = word(pe_.me, at);
    Pe::upload(buffers->outbox, on_host.data(), kWords);
    Pe::meet();
    transfer();
    Pe::meet();
    const std::vector<unsigned> inbox = Pe::download(buffers->inbox, words);
    unsigned differences = 0;
    for (unsigned at = 0; at < words; at++) differences += inbox[at] != word(from, at);
    if (differences) printf("%s: %u of %u words are wrong\n", name, differences, words);
    wrong += differences;
  }

 private:
  const Pe& pe_;
  unsigned step_ = 0;
};

int main(int count, char** arguments) {
  if (count < 3) quit("usage: operations ROUNDS ADDS [alone]");
  std::vector<unsigned> block_sizes{1};
  if (count == 3) block_sizes.push_back(kWarp);
  const unsigned rounds = atoi(arguments[1]), adds = atoi(arguments[2]), few = 4 * kWarp;
  const Pe pe;
  const int next = (pe.me + 1) % pe.count, previous = (pe.me + pe.count - 1) % pe.count;
  Transfers transfers(pe);
  Buffers* const buffers = transfers.buffers;
  unsigned* const on_host = transfers.on_host.data();
  const auto signalled = [&](const char* name, const unsigned* source, int operation, uint64_t value, uint64_t sum) {
    transfers.run(name, previous, kWords, [&] {
      launch(put_with_signal, 1, 1, buffers, source, operation, value, sum, transfers.word(previous, kWords - 1));
    });
  };

  signalled("a put that sets a signal", buffers->outbox, NVSHMEM_SIGNAL_SET, 5ull << 32, 5ull << 32);
  signalled("a put that adds to a signal", buffers->outbox, NVSHMEM_SIGNAL_ADD, 2, (5ull << 32) + 2);
  transfers.run("a block's put", previous, kWords, [&] { launch(put_by_block, 1, kWarp, buffers); });
  transfers.run("a block's get", next, kWords, [&] { launch(get_by_block, 1, kWarp, buffers); });
  transfers.run("a put to the PE itself", pe.me, kWords, [&] { launch(put_to_self, 1, 1, buffers); });
  for (const unsigned threads : block_sizes) {
    transfers.run("puts of elements", previous, few, [&] { launch(put_elements, 1, threads, buffers, few); });
    transfers.run("gets of elements", next, few, [&] { launch(get_elements, 1, threads, buffers, few); });
  }

  transfers.run("the host's put", previous, kWords, [&] { nvshmem_putmem(buffers->inbox, buffers->outbox, kBytes, next); });
  transfers.run("the host's get", next, kWords, [&] { nvshmem_getmem(buffers->inbox, buffers->outbox, kBytes, next); });
  transfers.run("the host's elements", previous, 300, [&] {
    for (unsigned at = 0; at < 300; at++) nvshmem_uint_p(buffers->inbox + at, on_host[at], next);
  });
  // The second registration takes the place of the first.
  for (const uint64_t value : {1, 2}) {
    if (nvshmemx_buffer_register(on_host, kBytes)) quit("NVSHMEM did not register a buffer");
    signalled("a put from a registered buffer", on_host, NVSHMEM_SIGNAL_SET, value, value);
    transfers.run("the host's put from it", previous, kWords, [&] { nvshmem_putmem(buffers->inbox, on_host, kBytes, next); });
    if (nvshmemx_buffer_unregister(on_host)) quit("NVSHMEM did not unregister a buffer");
  }

  unsigned wrong = transfers.wrong + Pe::download(&buffers->wrong)[0];
  for (const unsigned threads : block_sizes)
    wrong += check_atomics<unsigned>(pe, 2, threads, rounds) + check_atomics<unsigned long long>(pe, 2, threads, rounds);
  launch(add_without_waiting, 1, kWarp, buffers, adds);
  Pe::meet();
  wrong += Pe::download(&buffers->sum)[0] != uint64_t(adds) * (kWarp * (kWarp + 1) / 2);
  printf("moved: %u\nwrong: %u\n", 10 * kBytes, wrong);
  return wrong != 0;
}
