// Measures the round trip, the message rate and the bandwidth between the kernels of two PEs.
//
//   speed REPEATS
#include "pe.cuh"

constexpr unsigned kBlocks = 8, kShortPuts = 32;
constexpr size_t kLongBytes = 1 << 20;

struct Buffers {
  uint64_t signal, word;
  char inbox[kBlocks][kLongBytes], outbox[kBlocks][kLongBytes];
};

__global__ void ping_pong(Buffers* buffers, uint64_t first, unsigned trips) {
  const int me = nvshmem_my_pe();
  for (uint64_t trip = first; trip < first + trips; trip++) {
    if (me == 1) nvshmem_signal_wait_until(&buffers->signal, NVSHMEM_CMP_EQ, trip);
    nvshmem_putmem_signal_nbi(&buffers->word, buffers->outbox, 8, &buffers->signal, 1, NVSHMEM_SIGNAL_ADD, 1 - me);
    if (me == 0) nvshmem_signal_wait_until(&buffers->signal, NVSHMEM_CMP_EQ, trip);
  }
}

// Each thread puts its own `bytes`, so many times.
__global__ void stream(Buffers* buffers, size_t bytes, unsigned puts) {
  const size_t at = threadIdx.x * bytes;
  for (unsigned put = 0; put < puts; put++) nvshmem_putmem_nbi(buffers->inbox[blockIdx.x] + at, buffers->outbox[blockIdx.x] + at, bytes, 1);
  nvshmem_quiet();
}

// Returns the seconds of the second of two runs.
template <typename Run>
double timed(Run run) {
  run(0);
  Pe::meet();
  const auto start = std::chrono::steady_clock::now();
  run(1);
  check(cudaDeviceSynchronize());
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  Pe::meet();
  return seconds.count();
}

int main(int count, char** arguments) {
  if (count != 2) quit("usage: speed REPEATS");
  const unsigned repeats = atoi(arguments[1]), long_puts = repeats / 100 + 1;
  const Pe pe;
  if (pe.count != 2) quit("speed needs two PEs");
  Buffers* const buffers = Pe::allocate<Buffers>();
  std::vector<char> sent(sizeof buffers->outbox);
  for (size_t at = 0; at < sent.size(); at++) sent[at] = char(at % 251);
  Pe::upload(buffers->outbox[0], sent.data(), sent.size());

  const double trips = timed([&](unsigned run) { launch(ping_pong, 1, 1, buffers, uint64_t(1 + run * repeats), repeats); });
  const auto streamed = [&](unsigned threads, size_t bytes, unsigned puts) {
    return timed([&](unsigned) {
      if (pe.me == 0) launch(stream, kBlocks, threads, buffers, bytes, puts);
    });
  };
  const double rate = double(kBlocks) * kShortPuts * repeats / streamed(kShortPuts, 8, repeats);
  const double bandwidth = double(kBlocks) * kLongBytes * long_puts / streamed(1, kLongBytes, long_puts);
  if (pe.me == 0)
    printf("figure: round trip %.1f us, %.2f M puts/s of 8 B, %.1f GB/s in puts of 1 MiB\n", trips / repeats * 1e6, rate / 1e6, bandwidth / 1e9);

  const bool is_wrong = pe.me == 1 && Pe::download(buffers->inbox[0], sent.size()) != sent;
  printf("moved: %zu\nwrong: %d\n", pe.me == 0 ? 2 * kBlocks * kLongBytes * long_puts : 0, is_wrong);
  return is_wrong;
}
