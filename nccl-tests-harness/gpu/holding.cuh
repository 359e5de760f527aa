// Runs device code while the job's ranks hold every SM between them, so that no other kernel can start.
#pragma once

#include "rank.cuh"

constexpr int kBlockThreads = 256;

// Lets the host keep a kernel at one point until the kernels of all ranks have reached it.
class Gate {
  unsigned* arrived;
  volatile bool *reached, *open;

 public:
  Gate() : arrived(zeros<unsigned>(1)), reached(pinned<bool>()), open(pinned<bool>()) {}

  // Every thread of the grid calls it, once.
  __device__ void pass() const {
    __syncthreads();
    if (threadIdx.x == 0) {
      // Only the last block asks the host: reads of one host word take turns, and copies wait behind them.
      if (atomicAdd(arrived, 1) + 1 == gridDim.x) {
        *reached = true;
        while (!*open) __nanosleep(20000);
        atomicAdd(arrived, 1);
      }
      while (*static_cast<volatile unsigned*>(arrived) <= gridDim.x) __nanosleep(20000);
    }
    __syncthreads();
  }

  void open_once_all_wait(const Communicator& job) const {
    while (!*reached) {
      const cudaError_t state = cudaStreamQuery(job.stream);
      CHECK(state == cudaErrorNotReady ? cudaSuccess : state);
      // The runtime may keep "not ready" as the last error.
      cudaGetLastError();
      usleep(1000);
    }
    job.meet();
    *open = true;
  }
};

// Lets a kernel take all of an SM's shared memory, which leaves no room for any other block. Returns the bytes.
template <typename Kernel>
size_t allow_all_shared_memory(Kernel kernel) {
  cudaFuncAttributes attributes;
  CHECK(cudaFuncGetAttributes(&attributes, kernel));
  const int bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - attributes.sharedSizeBytes;
  CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  return bytes;
}

template <typename Work>
__global__ void __launch_bounds__(kBlockThreads) between_gates(const Gate start, const Gate end, int blocks, const Work work) {
  start.pass();
  if (blockIdx.x < blocks) work();
  end.pass();
}

// Runs `work` on so many blocks of each rank, and waits for all ranks. If `held`, further blocks take all other
// SMs from before any rank starts its work until after all have ended theirs. Several ranks then need MPS.
template <typename Work>
void run_together(const Communicator& job, bool held, int blocks, const Work& work) {
  const int share = (attribute(cudaDevAttrMultiProcessorCount) + job.rank) / job.ranks;
  CHECK(held && blocks > share);
  const size_t shared_memory = allow_all_shared_memory(between_gates<Work>);
  const Gate start, end;
  // Making a gate uses the GPU, which another rank must not have filled yet.
  job.meet();
  between_gates<<<held ? share : blocks, kBlockThreads, held ? shared_memory : 0, job.stream>>>(start, end, blocks, work);
  CHECK(cudaGetLastError());
  start.open_once_all_wait(job);
  end.open_once_all_wait(job);
  CHECK(cudaStreamSynchronize(job.stream));
}
