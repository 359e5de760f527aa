// A library that calls NCCL, as PyTorch's does. ci/test-preload links it with the stand-in NCCL in several ways.
#include <cstddef>
#include <cstdio>

struct UniqueId {
  char text[128];
};

extern "C" {

int cuMemAlloc_v2(int**, size_t);
int cuStreamCreateWithPriority(void**, unsigned, int);
int cuStreamSynchronize(void*);

int ncclCommInitRank(void**, int, UniqueId, int);
int ncclCommCount(void*, int*);
int ncclCommDestroy(void*);
int ncclGroupStart();
int ncclGroupEnd();
int ncclAllReduce(const void*, void*, size_t, int, int, void*, void*);
void stand_in_nccl_expect(const char*, const void*, void*, size_t, int, int, void*, void*);
int stand_in_nccl_stop_expecting();

#define CALL(call) \
  if (call) return "failed in " #call

// Makes a communicator and sums a number on it. Returns who took the call, or what went wrong.
//
// Genever does not export ncclCommCount, so that call reaches the NCCL to which the loader binds this library. It
// fails if another copy has made the communicator.
const char* framework_all_reduce(const char* name, int rank, int ranks) {
  constexpr int kInt32 = 2, kSum = 0;
  UniqueId id{};
  snprintf(id.text, sizeof id.text, "%s", name);
  void *comm, *stream;
  int *number, count;
  CALL(cuMemAlloc_v2(&number, sizeof *number));
  CALL(cuStreamCreateWithPriority(&stream, 1, 0));
  CALL(ncclCommInitRank(&comm, ranks, id, rank));
  CALL(ncclCommCount(comm, &count));
  // The CPU can reach the emulated GPU's memory.
  *number = 1 << rank;
  stand_in_nccl_expect("ncclAllReduce", number, number, 1, kInt32, kSum, comm, stream);
  CALL(ncclGroupStart());
  CALL(ncclAllReduce(number, number, 1, kInt32, kSum, comm, stream));
  CALL(ncclGroupEnd());
  CALL(cuStreamSynchronize(stream));
  CALL(ncclCommDestroy(comm));
  if (!stand_in_nccl_stop_expecting()) return "passed on";
  return *number == (1 << count) - 1 ? "served" : "lost";
}

}  // extern "C"
