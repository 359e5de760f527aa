// A stand-in libnccl.so.2 for ci/emulated-cuda: enough to make communicators, for testing the drop-in.
//
// Ranks talk through files in HARNESS_FOLDER. Like NCCL, it calls its own ncclCommGetAsyncError through the
// dynamic linker.
//
// Of the collectives it executes only the all-gather of bytes, which the drop-in needs for its set-up. It
// refuses the others, unless a test has announced the call with stand_in_nccl_expect. Calls on bf16, which a
// calibration times, succeed after STAND_IN_NCCL_MICROSECONDS and move no data.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

constexpr int kInvalidArgument = 4, kInvalidUsage = 5, kInProgress = 7, kBFloat16 = 9;
constexpr size_t kGranule = 2 << 20;

struct UniqueId {
  char text[128];
};

struct Config {
  size_t size;
  unsigned magic, version;
  int blocking;
};

// Its address tells this copy of the stand-in from others in the process.
const char kThisCopy = 0;

struct Comm {
  std::string name;
  int ranks, rank;
  bool blocking;
  int exchanges = 0;
  std::atomic<int> state = 0;
  const char* maker = &kThisCopy;
};

// A call of a collective. `op_or_root` is 0 for those that have neither.
struct Call {
  std::string name;
  const void* input;
  void* output;
  size_t count;
  int datatype, op_or_root;
  Comm* comm;
  void* stream;
};

thread_local std::optional<Call> expected;
thread_local int depth;
thread_local std::deque<std::function<void()>> grouped;

std::string path(const Comm& comm, const std::string& what) {
  return std::string(getenv("HARNESS_FOLDER")) + "/nccl-" + comm.name + "-" + what;
}

void post(const std::string& file, const void* data, size_t bytes) {
  std::ofstream(file).write(static_cast<const char*>(data), bytes);
}

void collect(const std::string& file, void* data, size_t bytes) {
  while (!std::ifstream(file).read(static_cast<char*>(data), bytes)) usleep(1000);
}

void exchange(Comm& comm, const void* mine, void* all, size_t bytes) {
  const std::string step = path(comm, std::to_string(comm.exchanges++) + "-");
  post(step + std::to_string(comm.rank), mine, bytes);
  for (int rank = 0; rank < comm.ranks; rank++) collect(step + std::to_string(rank), static_cast<char*>(all) + rank * bytes, bytes);
}

void meet(Comm& comm) { exchange(comm, "", std::string(comm.ranks, 0).data(), 1); }

// Runs `work` now, at the end of the group, or in the background.
int perform(Comm* comm, std::function<void()> work) {
  if (depth > 0) return grouped.push_back(work), 0;
  if (comm->blocking) return work(), 0;
  comm->state = kInProgress;
  std::thread([=] { work(), comm->state = 0; }).detach();
  return kInProgress;
}

int check_maker(const Comm* comm) { return comm->maker == &kThisCopy ? 0 : kInvalidArgument; }

// Compares a call with the expected one, and names the first argument that differs.
int check(const Call& call) {
  if (!expected && call.datatype == kBFloat16) return usleep(atoi(getenv("STAND_IN_NCCL_MICROSECONDS") ?: "0")), 0;
  if (!expected) return kInvalidArgument;
  const Call wanted = *std::exchange(expected, std::nullopt);
#define COMPARE(field) \
  if (call.field != wanted.field) return fprintf(stderr, "%s: wrong " #field "\n", call.name.c_str()), kInvalidUsage;
  COMPARE(name) COMPARE(input) COMPARE(output) COMPARE(count) COMPARE(datatype) COMPARE(op_or_root) COMPARE(comm) COMPARE(stream)
  return 0;
}

int init(Comm** out, const std::string& name, int ranks, int rank, const Config* config) {
  Comm* comm = *out = new Comm{name, ranks, rank, !config || config->blocking};
  return perform(comm, [=] { meet(*comm); });
}

}  // namespace

extern "C" {

int cuStreamSynchronize(void*);
int cuMemCreate(void**, size_t, const void*, unsigned long long);
int cuMemAddressReserve(void**, size_t, size_t, void*, unsigned long long);
int cuMemMap(void*, size_t, size_t, void*, unsigned long long);
int cuMemSetAccess(void*, size_t, const void*, size_t);

// The calling thread's next collective must be this one. It then succeeds, and moves no data.
void stand_in_nccl_expect(const char* name, const void* input, void* output, size_t count, int datatype, int op_or_root,
                          Comm* comm, void* stream) {
  expected = Call{name, input, output, count, datatype, op_or_root, comm, stream};
}

// Returns 1 if the expected collective has not been called yet.
int stand_in_nccl_is_expecting() { return expected.has_value(); }

// As above, and expects nothing from then on.
int stand_in_nccl_stop_expecting() { return std::exchange(expected, std::nullopt).has_value(); }

#define API(name, ...)                                            \
  int name(__VA_ARGS__) __attribute__((weak, alias("p" #name))); \
  int p##name(__VA_ARGS__)

const char* ncclGetErrorString(int) __attribute__((weak, alias("pncclGetErrorString")));
const char* pncclGetErrorString(int status) { return status == kInvalidArgument ? "invalid argument" : "another status"; }

API(ncclGetVersion, int* version) { return *version = 22809, 0; }
API(ncclCommGetAsyncError, Comm* comm, int* state) { return *state = comm->state, check_maker(comm); }
API(ncclCommCount, Comm* comm, int* ranks) { return *ranks = comm->ranks, check_maker(comm); }
API(ncclCommUserRank, Comm* comm, int* rank) { return *rank = comm->rank, 0; }
API(ncclCommCuDevice, Comm*, int* device) { return *device = 0, 0; }
API(ncclCommFinalize, Comm*) { return 0; }
API(ncclCommDestroy, Comm* comm) { return check_maker(comm) ?: (delete comm, 0); }
API(ncclCommAbort, Comm* comm) { return delete comm, 0; }
API(ncclCommRevoke, Comm*, int flags) { return flags ? kInvalidArgument : 0; }
API(ncclCommWindowDeregister, Comm*, void*) { return 0; }
API(ncclGroupStart, void) { return depth++, 0; }

API(ncclGroupEnd, void) {
  for (depth--; depth == 0 && !grouped.empty(); grouped.pop_front()) grouped.front()();
  return 0;
}

API(ncclGetUniqueId, UniqueId* id) {
  static int made;
  return snprintf(id->text, sizeof(id->text), "%d.%d", getpid(), made++), 0;
}

API(ncclCommInitRank, Comm** comm, int ranks, UniqueId id, int rank) { return init(comm, id.text, ranks, rank, nullptr); }

API(ncclCommInitRankConfig, Comm** comm, int ranks, UniqueId id, int rank, Config* config) {
  return init(comm, id.text, ranks, rank, config);
}

API(ncclCommInitRankScalable, Comm** comm, int ranks, int rank, int, UniqueId* ids, Config* config) {
  return init(comm, ids->text, ranks, rank, config);
}

API(ncclCommInitAll, Comm** comms, int count, const int*) {
  UniqueId id;
  pncclGetUniqueId(&id);
  for (int rank = 0; rank < count; rank++) comms[rank] = new Comm{id.text, count, rank, true};
  return 0;
}

// As in NCCL, the child is written only when the split has finished, and a non-blocking split returns success.
API(ncclCommSplit, Comm* parent, int color, int key, Comm** child, Config*) {
  *child = nullptr;
  perform(parent, [=] {
    struct Wish {
      int color, key;
    };
    std::vector<Wish> all(parent->ranks);
    const Wish mine{color, key};
    exchange(*parent, &mine, all.data(), sizeof(mine));
    const int ranks = std::count_if(all.begin(), all.end(), [&](Wish it) { return it.color == color; });
    const int rank = std::count_if(all.begin(), all.end(), [&](Wish it) { return it.color == color && it.key < key; });
    if (color >= 0) *child = new Comm{parent->name + ".split" + std::to_string(color), ranks, rank, parent->blocking};
  });
  return 0;
}

API(ncclCommShrink, Comm* parent, int* excluded, int count, Comm** child, Config* config, int) {
  const int before = std::count_if(excluded, excluded + count, [&](int rank) { return rank < parent->rank; });
  return init(child, parent->name + ".shrunk", parent->ranks - count, parent->rank - before, config);
}

API(ncclCommGetUniqueId, Comm* comm, UniqueId* id) {
  return snprintf(id->text, sizeof(id->text), "%s.grown", comm->name.c_str()), 0;
}

API(ncclCommGrow, Comm* parent, int ranks, const UniqueId* id, int rank, Comm** child, Config* config) {
  return init(child, parent ? parent->name + ".grown" : id->text, ranks, parent ? parent->rank : rank, config);
}

API(ncclCommWindowRegister, Comm* comm, void* buffer, size_t, void** window, int) {
  return *window = nullptr, perform(comm, [=] { *window = buffer; });
}

API(ncclMemAlloc, void** memory, size_t bytes) {
  // Pinned, shareable by a descriptor and on GPU 0; and readable and writable there.
  const int shareable[] = {1, 1, 1, 0}, access[] = {1, 0, 3};
  void* handle;
  bytes = (bytes + kGranule - 1) / kGranule * kGranule;
  return cuMemCreate(&handle, bytes, shareable, 0) || cuMemAddressReserve(memory, bytes, 0, nullptr, 0) ||
         cuMemMap(*memory, bytes, 0, handle, 0) || cuMemSetAccess(*memory, bytes, access, 1);
}

API(ncclAllReduce, const void* input, void* output, size_t count, int datatype, int op, Comm* comm, void* stream) {
  // A lone rank's 32-bit elements are copied.
  if (!expected && comm->ranks == 1) return cuStreamSynchronize(stream), memmove(output, input, 4 * count), 0;
  return check({"ncclAllReduce", input, output, count, datatype, op, comm, stream});
}

// The operation and the root are compared as one number.
API(ncclReduce, const void* input, void* output, size_t count, int datatype, int op, int root, Comm* comm, void* stream) {
  return check({"ncclReduce", input, output, count, datatype, 100 * op + root, comm, stream});
}

API(ncclReduceScatter, const void* input, void* output, size_t count, int datatype, int op, Comm* comm, void* stream) {
  return check({"ncclReduceScatter", input, output, count, datatype, op, comm, stream});
}

API(ncclBroadcast, const void* input, void* output, size_t count, int datatype, int root, Comm* comm, void* stream) {
  return check({"ncclBroadcast", input, output, count, datatype, root, comm, stream});
}

API(ncclAlltoAll, const void* input, void* output, size_t count, int datatype, Comm* comm, void* stream) {
  return check({"ncclAlltoAll", input, output, count, datatype, 0, comm, stream});
}

// The all-gather takes every element for a byte. It fails while STAND_IN_NCCL_REFUSES is set.
API(ncclAllGather, const void* input, void* output, size_t count, int datatype, Comm* comm, void* stream) {
  if (expected || datatype == kBFloat16) return check({"ncclAllGather", input, output, count, datatype, 0, comm, stream});
  int state;
  if (ncclCommGetAsyncError(comm, &state) || state || getenv("STAND_IN_NCCL_REFUSES")) return kInvalidArgument;
  return perform(comm, [=] { cuStreamSynchronize(stream), exchange(*comm, input, output, count); });
}

// One message of 32-bit elements from each rank.
API(ncclSend, const void* data, size_t count, int, int, Comm* comm, void* stream) {
  return perform(comm, [=] { cuStreamSynchronize(stream), post(path(*comm, "sent" + std::to_string(comm->rank)), data, 4 * count); });
}

API(ncclRecv, void* data, size_t count, int, int peer, Comm* comm, void*) {
  return perform(comm, [=] { collect(path(*comm, "sent" + std::to_string(peer)), data, 4 * count); });
}

}  // extern "C"
