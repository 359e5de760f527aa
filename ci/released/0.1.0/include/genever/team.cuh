// The threads that make one call of genever.cuh together.
#pragma once

#include "types.cuh"

namespace genever {

// The calling thread alone.
struct Thread {
  __device__ u32 rank() const { return 0; }
  __device__ u32 size() const { return 1; }
  __device__ void sync() const {}
  __device__ bool all(bool holds) const { return holds; }
};

// Every thread of the block.
struct Block {
  __device__ u32 rank() const { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
  __device__ u32 size() const { return blockDim.x * blockDim.y * blockDim.z; }
  __device__ void sync() const { __syncthreads(); }
  __device__ bool all(bool holds) const { return !__syncthreads_or(!holds); }
};

// All 32 lanes of a warp.
struct Warp {
  __device__ u32 rank() const { return Block{}.rank() % kWarp; }
  __device__ u32 size() const { return kWarp; }
  __device__ void sync() const { __syncwarp(); }

  __device__ bool all(bool holds) const {
    __syncwarp();  // A vote alone orders no memory.
    return __ballot_sync(kAllLanes, holds) == kAllLanes;
  }
};

}  // namespace genever
