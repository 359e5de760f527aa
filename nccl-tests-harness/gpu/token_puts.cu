// One rank puts to itself on 64 contexts, in the sizes of DeepEP's tokens and in longer ones. It prints each
// of several runs beside one copy of as many bytes, and checks what arrives.
//
//   token_puts MIB      about how much a run moves
#include "rank.cuh"

constexpr int kContexts = 64, kThreads = 128, kDepth = 1024, kRuns = 5;
// A token of 7,168 values takes 7,488 bytes as FP8 and 14,400 as BF16.
constexpr size_t kSizes[] = {7488, 14400, 256 << 10, 2 << 20};

// A block has a context. Its puts lie between those of the others, so no two of a queue are adjacent.
__global__ void __launch_bounds__(kThreads) put_all(const ncclDevComm device, Window source, Window target, size_t size, int puts, uint64_t launch) {
  const ncclGin gin(device, blockIdx.x);
  const ncclTeam world = ncclTeamWorld(device);
  for (size_t put = threadIdx.x; put < puts; put += kThreads) {
    const size_t at = (put * kContexts + blockIdx.x) * size;
    gin.put(world, 0, target.handle, at, source.handle, at, size);
  }
  gin.signal(world, 0, ncclGin_SignalInc{0}, ncclCoopCta());
  gin.waitSignal(ncclCoopCta(), 0, launch);
}

int main(int, char** arguments) {
  const size_t volume = std::stoul(arguments[1]) << 20;
  unsigned* wrong = pinned<unsigned>();
  {
    const Communicator alone;
    const cudaStream_t stream = alone.stream;
    const ncclDevComm device = alone.device(kContexts, 1, 0, kDepth);
    const Window source = alone.window(volume), target = alone.window(volume), spare = alone.window(volume);
    uint64_t launches = 0;
    fill<<<512, 512, 0, stream>>>(source.bytes, volume, 0);
    for (const size_t size : kSizes) {
      const int puts = volume / size / kContexts;
      const size_t bytes = size * puts * kContexts;
      CHECK(puts == 0);
      for (int run = 0; run < kRuns; run++) {
        const double copy = microseconds_of(stream, [&] { CHECK(cudaMemcpyAsync(spare.bytes, source.bytes, bytes, cudaMemcpyDeviceToDevice, stream)); });
        CHECK(cudaMemsetAsync(target.bytes, 0, bytes, stream));
        // A few puts come first, so that the time is that of a busy job.
        put_all<<<kContexts, kThreads, 0, stream>>>(device, source, spare, size, puts / 8 + 1, ++launches);
        const double time = microseconds_of(stream, [&] { put_all<<<kContexts, kThreads, 0, stream>>>(device, source, target, size, puts, ++launches); });
        count_differences<<<512, 512, 0, stream>>>(target.bytes, bytes, 0, wrong);
        CHECK(cudaGetLastError());
        printf("measured: puts of %zu B, GB/s = %f\n", size, bytes / time / 1e3);
        printf("measured: one copy, GB/s = %f\n", bytes / copy / 1e3);
        fflush(stdout);
      }
    }
    CHECK(cudaStreamSynchronize(stream));
  }
  return verdict(*wrong);
}
