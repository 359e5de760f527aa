// `ncclPutSignal` and `ncclWaitSignal` around a ring of ranks. They run on the RMA table.
#include "rank.cuh"

int main() {
#if SINCE(2, 30, 7)
  constexpr size_t kLongest = (16 << 20) + 3;
  unsigned* wrong = pinned<unsigned>();
  {
    const Communicator ring;
    const int next = (ring.rank + 1) % ring.ranks, previous = (ring.rank + ring.ranks - 1) % ring.ranks;
    const Window source = ring.window(kLongest), target = ring.window(kLongest);
    const auto wait_for = [&](int peer) {
      ncclWaitSignalDesc_t one{1, peer, 0, 0};
      CHECK(ncclWaitSignal(1, &one, ring.comm, ring.stream));
    };
    for (size_t size : {size_t(1), size_t(8), size_t(4097), size_t(300001), kLongest}) {
      fill<<<64, 512, 0, ring.stream>>>(source.bytes, size, size + ring.rank);
      CHECK(ncclPutSignal(source.bytes, size, ncclUint8, next, target.handle, 0, 0, 0, 0, ring.comm, ring.stream));
      wait_for(previous);
      count_differences<<<64, 512, 0, ring.stream>>>(target.bytes, size, size + previous, wrong);
      // The target may be overwritten only after it has been checked.
      CHECK(ncclSignal(previous, 0, 0, 0, ring.comm, ring.stream));
      wait_for(next);
      CHECK(cudaStreamSynchronize(ring.stream));
    }
  }
  return verdict(*wrong);
#else
  fprintf(stderr, "this release does not use a plugin's RMA table\n");
  return 2;
#endif
}
