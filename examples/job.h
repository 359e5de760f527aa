// What the examples share: checking calls, launching, and connecting the ranks.
//
// Each rank is a process with RANK and WORLD_SIZE set, as under torchrun. The ranks exchange addresses
// through an empty folder that all can see; a real application would use MPI_Allgather or its key-value
// store.
#pragma once

#include <cuda_runtime.h>
#include <genever.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>

[[noreturn]] inline void quit(const char* why) {
  fprintf(stderr, "%s\n", why);
  exit(1);
}

inline void check(cudaError_t result) {
  if (result != cudaSuccess) quit(cudaGetErrorString(result));
}

inline void check(genever_result result) {
  if (result != GENEVER_SUCCESS) quit(genever_last_error());
}

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, Arguments... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = blocks;
  config.blockDim = threads;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// A window's device-side handle, and the address of this rank's part of the window.
template <typename T>
struct Array {
  const genever_device_window* window;
  T* data;
};

class Job {
 public:
  const unsigned rank = variable("RANK"), ranks = variable("WORLD_SIZE");
  genever_endpoint* endpoint;
  genever_device device;

  Job(const char* folder, unsigned contexts, unsigned signals) {
    if (!folder) quit("give an empty folder, in which the ranks meet");
    folder_ = folder;
    int gpus;
    check(cudaGetDeviceCount(&gpus));
    check(cudaSetDevice(rank % gpus));
    check(genever_connect(rank, ranks, contexts, signals, all_gather, this, &endpoint));
    check(genever_get_device(endpoint, &device));
  }

  ~Job() { genever_close(endpoint); }

  template <typename T>
  Array<T> allocate(size_t count, decltype(genever_window_allocate) allocator = genever_window_allocate) const {
    void* memory;
    genever_window* window;
    Array<T> array;
    check(allocator(endpoint, count * sizeof(T), &memory, &window));
    check(genever_window_get_device(window, &array.window));
    array.data = static_cast<T*>(memory);
    return array;
  }

  // Waits for the kernels, and quits if one of their operations failed.
  void finish() const {
    check(cudaDeviceSynchronize());
    check(genever_check(endpoint));
  }

 private:
  static unsigned variable(const char* name) {
    if (!getenv(name)) quit("set RANK and WORLD_SIZE");
    return atoi(getenv(name));
  }

  static int all_gather(void* user, const void* mine, void* all, size_t bytes) {
    const Job& job = *static_cast<Job*>(user);
    const auto file = [&](unsigned rank) { return job.folder_ + "/address-" + std::to_string(rank); };
    if (!std::ofstream(file(job.rank)).write(static_cast<const char*>(mine), bytes).flush()) return 1;
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    for (unsigned rank = 0; rank < job.ranks; rank++) {
      while (!std::ifstream(file(rank)).read(static_cast<char*>(all) + rank * bytes, bytes)) {
        if (std::chrono::steady_clock::now() > deadline) return 1;
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
      }
    }
    return 0;
  }

  std::string folder_;
};
