// A kernel fetches pinned host memory into GPU memory, works on it and stores it back, with no call on the host.
// Each copy is a put to the kernel's own rank.
//
//   RANK=0 WORLD_SIZE=1 dma FOLDER
#include <genever.cuh>

#include "job.h"

using namespace genever;

constexpr u64 kChunk = 1 << 16, kChunks = 8, kChunkBytes = kChunk * sizeof(u32);

// The GPU holds only one chunk at a time.
__global__ void triple(genever_device device, Array<u32> host, Array<u32> gpu) {
  const Channel channel(device, 0);
  const u32 self = device.rank;
  for (u64 chunk = 0; chunk < kChunks; chunk++) {
    const Place on_host{host.window, chunk * kChunkBytes}, on_gpu{gpu.window, 0};
    if (!channel.put(Block{}, self, on_gpu, on_host, kChunkBytes) || !channel.flush(Block{}, self)) return;
    for (u64 at = threadIdx.x; at < kChunk; at += blockDim.x) gpu.data[at] *= 3;
    if (!channel.put(Block{}, self, on_host, on_gpu, kChunkBytes) || !channel.flush(Block{}, self)) return;
  }
}

int main(int, char** arguments) {
  const Job job(arguments[1], /*contexts=*/1, /*signals=*/0);
  const Array<u32> host = job.allocate<u32>(kChunks * kChunk, genever_window_allocate_host);
  const Array<u32> gpu = job.allocate<u32>(kChunk);
  for (u32 at = 0; at < kChunks * kChunk; at++) host.data[at] = at + 1;

  launch(triple, 1, 256, job.device, host, gpu);
  job.finish();

  unsigned wrong = 0;
  for (u32 at = 0; at < kChunks * kChunk; at++) wrong += host.data[at] != 3 * (at + 1);
  printf("wrong: %u\n", wrong);
  return wrong != 0;
}
