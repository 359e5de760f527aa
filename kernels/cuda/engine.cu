// The engine kernel, which executes send queues and the host's copies, and the movers that help it
// with long copies.
//
// Neither stays resident: a kernel that never ends would hang cudaDeviceSynchronize. The engine
// leaves after `linger_ns` without work or after `lifetime_ns`, and the host launches it again
// whenever the doorbell is set. It leaves the doorbell clear only if no work is left.
#include "engine/queue.cuh"

namespace genever {
namespace engine {

// The last warp serves the host's command rings and watches the clock. The others share the queues.
constexpr u32 kQueueWarps = kWarps - 1;
// An engine warp returns to its own queues after this many chunks of another's job.
constexpr u32 kChunksPerVisit = 2;

struct Shared {
  Catalogue catalogue;
  u64 directory_address, last_work;
  u32 owns, leaving;
};

enum Leaving : u32 { kStay, kIdle, kDue };

// Queues are dealt to the warps in turn, and then to their lanes. A lane also watches the next slot of
// its first queue, if the engine executes that queue itself.
struct Watch {
  Queue* queue;
  const mlx5::Slot* requests;
  u32 mask, number, next;
  bool looked;

  __device__ static Watch of(Queue* queue) {
    return {queue, queue->flags & kMapped ? queue->requests : nullptr, queue->depth - 1, queue->number, 0, false};
  }

  __device__ Segment load_head() const { return requests ? load_fresh(requests[next & mask].segments) : Segment{}; }

  // Whether `head` shows that a kernel has begun to write WQE `fetched`. It says so once.
  __device__ bool foresees(Segment head, u32 fetched) {
    if (fetched != next) {
      next = fetched;
      return looked = false;
    }
    if (looked || !requests || !has_header(head, next, number)) return false;
    return looked = true;
  }
};

__device__ inline bool serve_queues(const Parameters& engine, const Catalogue& catalogue, Watch& first) {
  const Directory& directory = catalogue.directory;
  bool worked = false;
  for (u32 row = warp(); row < directory.queue_count; row += kQueueWarps * kWarp) {
    const u32 place = row + lane() * kQueueWarps;
    const bool watched = row == warp();
    Queue* mine = watched ? first.queue : place < directory.queue_count ? directory.queues[place] : nullptr;
    const Segment head = first.load_head();
    const Glance glance = Glance::at(mine);
    const bool foreseen = watched && first.foresees(head, glance.fetched);
    // An early look waits for the doorbell, so it is taken only while no queue has real work.
    u32 todo = __ballot_sync(kAllLanes, glance.wants_service());
    if (!todo) todo = __ballot_sync(kAllLanes, foreseen);
    if (!todo) continue;
    Completions owed{};
    for (; todo; todo &= todo - 1) {
      const u32 owner = __ffs(todo) - 1;
      const u64 queue = __shfl_sync(kAllLanes, reinterpret_cast<u64>(mine), owner);
      worked |= serve(engine, catalogue, reinterpret_cast<Queue*>(queue), owner, owed);
    }
    owed.write();
  }
  return worked;
}

// Executes one batch from each command ring. Also notices a new directory.
__device__ inline bool serve_commands(const Parameters& engine, volatile Shared& shared) {
  Control* control = engine.control;
  // One read across PCIe brings all of `posted` and `directory`, which follows it.
  const u64* word = lane() < kCommandRings ? &control->posted[lane()] : &control->directory;
  const u64 seen = lane() <= kCommandRings ? load_relaxed(word) : 0;
  if (lane() == kCommandRings && seen != shared.directory_address) shared.leaving = kDue;
  const u64 taken = lane() < kCommandRings ? load_relaxed(&engine.board->taken[lane()]) : seen;
  u32 todo = __ballot_sync(kAllLanes, seen != taken);
  if (!todo) return false;
  publish(true);  // Acquires what the host released with `posted`.
  for (; todo; todo &= todo - 1) {
    const u32 ring = __ffs(todo) - 1;
    const u64 first = __shfl_sync(kAllLanes, taken, ring), end = __shfl_sync(kAllLanes, seen, ring);
    Command command{};
    if (first + lane() < end) command = snapshot(&control->commands[ring][(first + lane()) % kCommandsPerRing]);
    Operation operation{command.source, command.target, command.amount};
    const u32 count = independent_prefix(operation, leading(first + lane() < end));
    LaneCopy loaded;
    loaded.load(operation.source, operation.lane_bytes());
    execute(engine, operation, loaded, true);
    if (lane() == ring) {
      store_relaxed(&engine.board->taken[ring], first + count);
      store_relaxed(&control->executed[ring], first + count);
    }
  }
  return true;
}

__device__ inline bool pass(const Parameters& engine, Shared& shared, Watch& first) {
  const u32 left = chunks_left(engine.board);  // Loads beside the doorbell records.
  const bool served = warp() < kQueueWarps ? serve_queues(engine, shared.catalogue, first) : serve_commands(engine, shared);
  return help(engine.board, open_jobs(left), kChunksPerVisit) || served;
}

__device__ inline void run(const Parameters& engine, Shared& state) {
  volatile Shared& shared = state;
  const Directory& directory = state.catalogue.directory;
  static_assert(Catalogue::kCached == kWarps * kWarp, "each thread caches one window");
  if (threadIdx.x < directory.window_count) state.catalogue.cached[threadIdx.x] = directory.windows[threadIdx.x];
  __syncthreads();
  const u32 place = warp() + lane() * kQueueWarps;
  Watch first{};
  if (place < directory.queue_count) first = Watch::of(directory.queues[place]);
  const u64 due = now_ns() + engine.lifetime_ns;

  // `checking` marks the pass that follows a cleared doorbell: if it finds nothing, nothing was missed.
  for (bool checking = false;;) {
    const bool worked = pass(engine, state, first);
    if (lane() == 0 && worked) shared.last_work = now_ns();
    if (checking) {
      const bool busy = __syncthreads_or(worked);
      if (!busy || shared.leaving == kDue) {
        if (threadIdx.x == 0 && busy) store_relaxed(&engine.control->doorbell, 1);
        return;
      }
      __syncthreads();
      if (threadIdx.x == 0) shared.leaving = kStay;
      __syncthreads();
      checking = false;
      continue;
    }
    if (warp() == kQueueWarps && lane() == kCommandRings) {
      const u64 last_work = shared.last_work, now = now_ns();
      if (now > last_work + engine.linger_ns && shared.leaving == kStay) shared.leaving = kIdle;
      if (now > due) shared.leaving = kDue;
    }
    if (!__shfl_sync(kAllLanes, shared.leaving, 0)) continue;
    while (help(engine.board, open_jobs(chunks_left(engine.board)), kChunksPerVisit)) continue;
    __syncthreads();
    if (threadIdx.x == 0) {
      store_relaxed(&engine.control->doorbell, 0);
      fence_sequential();
    }
    __syncthreads();
    checking = true;
  }
}

}  // namespace engine
}  // namespace genever

using namespace genever;
using namespace genever::engine;

// One block. Two contexts may launch it; the owner word lets one instance run at a time.
extern "C" __global__ void __launch_bounds__(kWarps* kWarp, 2) genever_engine(const Parameters engine) {
  __shared__ Shared shared;
  Control* control = engine.control;
  u64 launch = 0;
  if (threadIdx.x == 0) {
    launch = load_relaxed(&control->started[engine.launcher]) + 1;
    store_relaxed(&control->started[engine.launcher], launch);
    shared.owns = atomicCAS(&engine.board->owner, 0u, 1u) == 0;
    // Either the host sees this start, or this kernel sees the host's newest directory.
    fence_sequential();
    shared.directory_address = load_acquire(&control->directory);
    if (shared.owns) {
      shared.catalogue.directory = *reinterpret_cast<const Directory*>(shared.directory_address);
      store_relaxed(&control->directory_in_use, shared.directory_address);
    }
    shared.last_work = now_ns();
    shared.leaving = kStay;
  }
  __syncthreads();
  if (shared.owns) run(engine, shared);
  __syncthreads();
  if (threadIdx.x == 0) {
    fence_system();
    if (shared.owns) atomicExch(&engine.board->owner, 0u);
    fence_system();
    store_relaxed(&control->ended[engine.launcher], launch);
  }
}

// Any number of blocks. While there is no job, one warp of a block polls and the others sleep.
extern "C" __global__ void __launch_bounds__(kMoverWarps* kWarp, 2) genever_movers(const Parameters engine) {
  Board* board = engine.board;
  if (threadIdx.x == 0) atomicAdd(&board->movers, 1u);
  for (;;) {
    bool found = false;
    if (warp() == 0) {
      const u64 due = now_ns() + engine.linger_ns;
      while (!(found = open_jobs(chunks_left(board))) && __shfl_sync(kAllLanes, now_ns() < due, 0)) pause_ns(64);
    }
    if (!__syncthreads_or(found)) break;
    while (help(board, open_jobs(chunks_left(board)), ~0u)) continue;
  }
  if (threadIdx.x == 0) atomicSub(&board->movers, 1u);
}
