// The few names of CUDA's driver header that other projects' headers use.
#pragma once

#define CUDA_VERSION 13000

using cudaStream_t = struct CUstream_st*;

struct cudaUUID_t {
  char bytes[16];
};
