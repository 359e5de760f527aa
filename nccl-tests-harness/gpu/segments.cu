// Windows over two physical segments, as PyTorch's expandable segments and DeepEP's CPU buffers make them.
// Each rank puts across the boundary to the next rank, and gets from it.
//
//   segments gpu|host      where the second segment lies
#include <cuda.h>

#include <algorithm>

#include "rank.cuh"

constexpr size_t kSegment = 4 << 20, kWindow = 2 * kSegment;

// The runtime finds the driver's functions, so the program needs no libcuda to link with.
#define DRIVER(name) reinterpret_cast<decltype(&name)>(driver_function(#name))

void* driver_function(const char* name) {
  void* function = nullptr;
  CHECK(cudaGetDriverEntryPointByVersion(name, &function, 12020, cudaEnableDefault));
  CHECK(function == nullptr);
  return function;
}

void map_segment(CUdeviceptr address, bool on_host) {
  const CUmemLocation gpu = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
  const CUmemLocation host = {CU_MEM_LOCATION_TYPE_HOST_NUMA, std::max(0, attribute(cudaDevAttrHostNumaId))};
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location = on_host ? host : gpu;
  properties.allocFlags.gpuDirectRDMACapable = !on_host;
  CUmemGenericAllocationHandle handle;
  CHECK(DRIVER(cuMemCreate)(&handle, kSegment, &properties, 0));
  CHECK(DRIVER(cuMemMap)(address, kSegment, 0, handle, 0));
  const CUmemAccessDesc access[] = {{gpu, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, {host, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}};
  CHECK(DRIVER(cuMemSetAccess)(address, kSegment, access, on_host ? 2 : 1));
}

// The window is zeroed by a kernel, which reaches both kinds of segment alike.
__global__ void clear(uint8_t* bytes) {
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < kWindow; at += gridDim.x * blockDim.x) bytes[at] = 0;
}

Window two_segments(const Communicator& job, bool second_on_host) {
  CUdeviceptr address;
  CHECK(DRIVER(cuMemAddressReserve)(&address, kWindow, 2 << 20, 0, 0));
  map_segment(address, false);
  map_segment(address + kSegment, second_on_host);
  Window window{reinterpret_cast<uint8_t*>(address)};
  clear<<<64, 512>>>(window.bytes);
  CHECK(cudaDeviceSynchronize());
  CHECK(ncclCommWindowRegister(job.comm, window.bytes, kWindow, &window.handle, NCCL_WIN_COLL_SYMMETRIC));
  return window;
}

struct Piece {
  size_t from, to, bytes;
};

// Within the first segment, from the second to the first, across the boundary at different points of the source
// and the target, from the first to the second, and at the end of the second.
constexpr int kPieces = 5;
__constant__ Piece pieces[kPieces] = {{5, 3, 7488},
                                      {kSegment + 64, 16384, 14400},
                                      {kSegment - 300001, kSegment - 700003, (1 << 20) + 5},
                                      {4096, kSegment + (1 << 20), 600000},
                                      {kWindow - 8, kWindow - 8, 8}};

template <typename Segments>
__global__ void put_and_get(const ncclDevComm device, Window source, Window target, Window fetched) {
  const ncclTeam world = ncclTeamWorld(device);
  const ncclGin gin(device, 0);
  const int next = (world.rank + 1) % world.nRanks;
  for (const Piece& piece : pieces) {
    gin.put(world, next, target.handle, piece.to, source.handle, piece.from, piece.bytes, ncclGin_SignalInc{0}, ncclGin_None{},
            ncclCoopThread(), ncclGin_None{}, cuda::thread_scope_thread, cuda::thread_scope_device, ncclGinOptFlagsDefault, Segments{});
    gin.get(world, next, source.handle, piece.from, fetched.handle, piece.to, piece.bytes, ncclCoopThread(), ncclGin_None{},
            ncclGinOptFlagsDefault, Segments{});
  }
  gin.flush(ncclCoopThread());
  gin.waitSignal(ncclCoopThread(), 0, kPieces);
}

// The window must hold the pieces of `owner`'s source, and nothing else.
__global__ void expect_pieces(const uint8_t* bytes, int owner, unsigned* wrong) {
  unsigned mine = 0;
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < kWindow; at += gridDim.x * blockDim.x) {
    uint8_t expected = 0;
    for (const Piece& piece : pieces)
      if (at >= piece.to && at < piece.to + piece.bytes) expected = pattern(owner, at - piece.to + piece.from);
    mine += bytes[at] != expected;
  }
  if (mine) atomicAdd(wrong, mine);
}

int main(int, char** arguments) {
  const bool on_host = arguments[1] == std::string("host");
  unsigned* wrong = pinned<unsigned>();
  {
    const Communicator job;
    const ncclDevComm device = job.device(1, 1, 0, 0);
    const Window source = two_segments(job, on_host), target = two_segments(job, on_host), fetched = two_segments(job, on_host);
    fill<<<64, 512, 0, job.stream>>>(source.bytes, kWindow, job.rank);
    CHECK(cudaStreamSynchronize(job.stream));
    job.meet();
    const auto kernel = on_host ? put_and_get<ncclGin_SegmentMixed> : put_and_get<ncclGin_SegmentDevice>;
    kernel<<<1, 1, 0, job.stream>>>(device, source, target, fetched);
    CHECK(cudaStreamSynchronize(job.stream));
    expect_pieces<<<64, 512, 0, job.stream>>>(target.bytes, (job.rank + job.ranks - 1) % job.ranks, wrong);
    expect_pieces<<<64, 512, 0, job.stream>>>(fetched.bytes, (job.rank + 1) % job.ranks, wrong);
    CHECK(cudaGetLastError());
    CHECK(cudaStreamSynchronize(job.stream));
    job.meet();
  }
  return verdict(*wrong);
}
