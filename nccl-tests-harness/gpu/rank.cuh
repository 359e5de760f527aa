// What the test programs share: one rank of a job that the harness starts, with communicators and windows.
//
// The harness gives each process RANK, WORLD_SIZE and HARNESS_FOLDER, through which ranks share NCCL's ids.
#pragma once

#include <cuda_runtime.h>
#include <nccl.h>
#include <nccl_device.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

#define SINCE(major, minor, patch) (NCCL_VERSION_CODE >= NCCL_VERSION(major, minor, patch))

// Both libraries report success as 0.
#define CHECK(call)                                                                    \
  if (const int status = (call)) {                                                     \
    fprintf(stderr, "%s:%d: %s failed with %d\n", __FILE__, __LINE__, #call, status); \
    exit(1);                                                                           \
  }

inline std::string variable(const char* name) {
  if (const char* value = getenv(name)) return value;
  fprintf(stderr, "%s is not set\n", name);
  exit(2);
}

struct Window {
  uint8_t* bytes;
  ncclWindow_t handle;
};

// A communicator of all ranks, with a stream. Every rank makes its communicators in the same order.
struct Communicator {
  const int rank = std::stoi(variable("RANK")), ranks = std::stoi(variable("WORLD_SIZE"));
  ncclComm_t comm;
  cudaStream_t stream;

  Communicator() {
    static int made = 0;
    const std::string path = variable("HARNESS_FOLDER") + "/id" + std::to_string(made++);
    ncclUniqueId id;
    CHECK(cudaSetDevice(0));
    if (rank == 0) {
      CHECK(ncclGetUniqueId(&id));
      std::ofstream(path + ".new").write(id.internal, sizeof id);
      CHECK(rename((path + ".new").c_str(), path.c_str()));
    }
    while (!std::ifstream(path).read(id.internal, sizeof id)) usleep(1000);
    CHECK(ncclCommInitRank(&comm, ranks, id, rank));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  }

  ~Communicator() {
    ncclResult_t error;
    CHECK(ncclCommGetAsyncError(comm, &error));
    CHECK(error);
    CHECK(ncclCommDestroy(comm));
  }

  // Zeroed. It is left to the communicator's end, as applications do.
  Window window(size_t size) const {
    Window window;
    CHECK(ncclMemAlloc(reinterpret_cast<void**>(&window.bytes), size));
    CHECK(cudaMemset(window.bytes, 0, size));
    CHECK(cudaDeviceSynchronize());
    CHECK(ncclCommWindowRegister(comm, window.bytes, size, &window.handle, NCCL_WIN_COLL_SYMMETRIC));
    return window;
  }

  // Waits for all ranks to call it. It uses files, so it works whatever the GPU is doing.
  void meet() const {
    static int meetings = 0;
    const std::string path = variable("HARNESS_FOLDER") + "/meeting" + std::to_string(meetings++) + "-";
    std::ofstream(path + std::to_string(rank)).put('\n');
    for (int other = 0; other < ranks; other++)
      while (access((path + std::to_string(other)).c_str(), F_OK) != 0) usleep(100);
  }

  // Releases before 2.29.7 choose the depth, and give at most four contexts.
  ncclDevComm device(int contexts, int signals, int counters, int depth) const {
#if SINCE(2, 29, 7)
    ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
    needs.ginQueueDepth = depth;
#else
    ncclDevCommRequirements needs = {};
    needs.ginForceEnable = true;
#endif
    needs.ginContextCount = contexts;
    needs.ginSignalCount = signals;
    needs.ginCounterCount = counters;
    needs.barrierCount = contexts;
    ncclDevComm device;
    CHECK(ncclDevCommCreate(comm, &needs, &device));
    return device;
  }
};

// Zeroed memory that both the host and kernels reach.
template <typename T>
T* pinned() {
  T* value;
  CHECK(cudaMallocHost(&value, sizeof(T)));
  *value = T{};
  return value;
}

// Zeroed GPU memory.
template <typename T>
T* zeros(size_t count) {
  T* values;
  CHECK(cudaMalloc(&values, count * sizeof(T)));
  CHECK(cudaMemset(values, 0, count * sizeof(T)));
  CHECK(cudaDeviceSynchronize());
  return values;
}

inline int attribute(cudaDeviceAttr name) {
  int value;
  CHECK(cudaDeviceGetAttribute(&value, name, 0));
  return value;
}

// The byte at `index` of a source that `seed` names. Never 0, so an unwritten byte shows.
__host__ __device__ inline uint8_t pattern(uint64_t seed, uint64_t index) {
  return ((index + (seed << 40)) * 0x9e3779b97f4a7c15ull >> 40) % 255 + 1;
}

static __global__ void fill(uint8_t* bytes, size_t size, uint64_t seed) {
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < size; at += gridDim.x * blockDim.x) bytes[at] = pattern(seed, at);
}

static __global__ void count_differences(const uint8_t* bytes, size_t size, uint64_t seed, unsigned* wrong) {
  unsigned mine = 0;
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < size; at += gridDim.x * blockDim.x) mine += bytes[at] != pattern(seed, at);
  if (mine) atomicAdd(wrong, mine);
}

// Prints the verdict that the harness reads, and returns the exit status.
inline int verdict(unsigned wrong) {
  printf("wrong: %u\n", wrong);
  return wrong != 0;
}

__device__ inline uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

template <typename Work>
double microseconds_of(cudaStream_t stream, Work work) {
  cudaEvent_t start, end;
  float milliseconds;
  CHECK(cudaEventCreate(&start) || cudaEventCreate(&end) || cudaEventRecord(start, stream));
  work();
  CHECK(cudaEventRecord(end, stream) || cudaEventSynchronize(end) || cudaEventElapsedTime(&milliseconds, start, end));
  return milliseconds * 1e3;
}
