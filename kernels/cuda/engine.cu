// Two kernels. The engine kernel executes send queues and the host's copies. Its block 0 is the engine, and
// its other blocks are workers, which take over queues when there is a backlog. The copy kernel
// (`genever_movers`) helps with long copies.
//
// Neither stays resident, because a kernel that never ends would hang cudaDeviceSynchronize. The engine exits
// after `linger_ns` without work or after `lifetime_ns`, and the host launches it again whenever the doorbell
// is set. The engine leaves the doorbell clear only if no work is left.
//
// A block makes passes over its work until its last warp, the supervisor, interrupts them. All warps then
// synchronise, and the supervisor decides how the block goes on.
#include "engine/workers.cuh"

namespace genever {
namespace engine {

// How long the engine waits for a CPU to open the gate. It then exits, because the CPU may be waiting for it
// to.
constexpr u64 kGateTimeoutNs = 1000000;
// Every load of a polling warp slows the others down, so most passes look only for work. One in this many
// also checks the timeouts, the gate, the directory and the workers.
constexpr u32 kPassesPerFullCheck = 4;

enum Interrupt : u32 {
  kNone,
  kStart,          // The block has not made a pass yet.
  kGate,           // A CPU has closed the gate.
  kAddWorkers,     // A worker is waiting for a share of the queues.
  kRemoveWorkers,  // The workers have had no bulk copies for a while.
  kIdle,           // Nothing has had work for a while.
  kExpired,        // The lifetime is over, or the directory has changed.
  kIdleCheck,      // These two mark one last pass after the doorbell has been cleared. If
  kExpiredCheck,   // that pass finds no work, no doorbell was missed.
  kLeave,
};

struct Shared {
  CachedDirectory cache;
  Jobs<kWarps> jobs;
  u64 taken[kCommandRings];
  u64 directory, started, last_work, last_bulk;
  Share share;
  u32 interrupt, worked, is_on_board, has_backlog;
  // In the engine, the mask of its active workers. In a worker, the value of its word on the board.
  u32 workers;
};

// Waits until no CPU serves the queues or adds to a signal, and returns false after a timeout. This stores
// `executing` and then reads the CPUs' words. A CPU stores its word and then reads `executing` or `started`.
// So at least one side sees the other.
__device__ inline bool pass_gate(const Parameters& engine) {
  const auto is_open = [&] { return (load_relaxed(&engine.gate->holder) | load_relaxed(&engine.control->cpu_serves)) == 0; };
  for (const u64 deadline = now_ns() + kGateTimeoutNs;;) {
    store_relaxed(&engine.gate->executing, 1);
    fence_sequential();
    if (is_open()) return fence_system(), true;
    store_relaxed(&engine.gate->executing, 0);
    while (!is_open())
      if (now_ns() > deadline) return false;
  }
}

// Handles an interrupt in the engine. The supervisor calls it while the other warps wait. Returns the next
// interrupt.
__device__ inline Interrupt handle_engine_interrupt(const Parameters& engine, Shared& shared) {
  Control* control = engine.control;
  const Workers workers{engine.board};
  const u32 cause = shared.interrupt;
  workers.release(shared.workers, cause == kGate || cause == kAddWorkers ? kPause : kExit);
  if (shared.workers && load_relaxed(&engine.board->last_bulk) > shared.started) store_relaxed(&control->workers_used, 1);
  const auto leave = [&](bool has_work) {
    if (lane() == 0 && has_work) store_relaxed(&control->doorbell, 1);
    return kLeave;
  };
  if (cause == kExpiredCheck || (cause == kIdleCheck && !shared.worked)) return leave(shared.worked);
  if (cause == kStart || cause == kGate) {
    if (cause == kGate) fence_system(), store_relaxed(&engine.gate->executing, 0);
    __syncwarp();
    if (!__shfl_sync(kAllLanes, lane() == 0 && pass_gate(engine), 0)) return leave(true);
  }
  if (cause == kStart) {
    // The fence in `pass_gate` follows the store to `started`. So either the host sees this start, or this
    // kernel sees the host's newest directory. The CPU may have executed commands since the last run.
    const u64 word = load_acquire(lane() < kCommandRings ? &control->executed[lane()] : &control->directory);
    if (lane() < kCommandRings) shared.taken[lane()] = word;
    if (lane() == kCommandRings) {
      engine.board->directory = shared.directory = word;
      store_relaxed(&control->directory_in_use, word);
    }
    __syncwarp();
  }
  const u32 active = cause == kAddWorkers ? workers.add_waiting() : 0;
  __syncwarp();
  if (lane() == 0) shared.workers = active, shared.share = {0, 1 + u32(__popc(active))};
  if (cause != kIdle && cause != kExpired) return kNone;
  if (lane() == 0) store_relaxed(&control->doorbell, 0), fence_sequential();
  return cause == kIdle ? kIdleCheck : kExpiredCheck;
}

// Handles an interrupt in a worker: waits for a new share of the queues, or exits.
__device__ inline Interrupt handle_worker_interrupt(const Parameters& engine, Shared& shared) {
  const u32 word = __shfl_sync(kAllLanes, lane() == 0 ? await_share(engine, shared.workers == kAbsent) : 0, 0);
  if (lane() == 0) {
    shared.workers = word, shared.share = {word & 0xff, word >> 8};
    shared.directory = load_relaxed(&engine.board->directory);
  }
  return word == kAbsent ? kLeave : kNone;
}

// One pass of the engine's supervisor: executes the host's commands, and looks for a reason to interrupt.
__device__ inline bool supervise_engine(const Copier& copier, Shared& state, u32 pass) {
  enum : u32 { kDirectoryLane = kCommandRings, kHolderLane, kLastWorkLane, kLastBulkLane };
  const Parameters& engine = copier.engine;
  volatile Shared& shared = state;
  Board* board = engine.board;
  // One read across PCIe brings all of `posted` and `directory`, which follows it. Most passes make no other.
  const bool is_full_check = pass % kPassesPerFullCheck == 1;
  const u64* word = lane() < kCommandRings      ? &engine.control->posted[lane()]
                    : lane() == kDirectoryLane ? &engine.control->directory
                    : lane() == kHolderLane    ? &engine.gate->holder
                    : lane() == kLastWorkLane  ? &board->last_work
                                               : &board->last_bulk;
  const u32 worker = is_full_check ? load_relaxed(&board->workers[lane()]) : kAbsent;
  const u64 seen = is_full_check || lane() < kCommandRings ? load_relaxed(word) : 0;
  const bool worked = serve_commands(copier, seen, state.taken);
  if (!is_full_check) return worked;

  const u64 own = lane() == kLastWorkLane ? shared.last_work : shared.last_bulk, now = now_ns();
  const u32 stale = __ballot_sync(kAllLanes, now > (own > seen ? own : seen) + engine.linger_ns);
  const bool needs_workers = shared.has_backlog || !(stale >> kLastBulkLane & 1);
  const bool is_expired = __ballot_sync(kAllLanes, lane() == kDirectoryLane && (seen != shared.directory || now > shared.started + engine.lifetime_ns));
  const bool is_closed = __ballot_sync(kAllLanes, lane() == kHolderLane && seen != 0);
  const bool worker_waits = __ballot_sync(kAllLanes, worker == kWaiting);
  if (lane() != 0) return worked;
  if (shared.has_backlog && !shared.workers && !worker_waits) store_relaxed(&engine.control->workers_wanted, 1);
  shared.has_backlog = false;
  if (shared.interrupt != kNone) return worked;
  shared.interrupt = is_expired                              ? kExpired
                     : is_closed                             ? kGate
                     : stale >> kLastWorkLane & 1 && !worked ? kIdle
                     : needs_workers                         ? (worker_waits ? kAddWorkers : kNone)
                                                             : (shared.workers ? kRemoveWorkers : kNone);
  return worked;
}

// One pass of a worker's supervisor: tells the engine when the block last had work, and interrupts the block
// if the engine has changed the worker's word.
__device__ inline void supervise_worker(const Parameters& engine, volatile Shared& shared, u64& reported) {
  if (lane() != 0) return;
  Board* board = engine.board;
  if (load_relaxed(&board->workers[engine.block()]) != shared.workers) shared.interrupt = kRemoveWorkers;
  if (shared.last_work == reported) return;
  atomicMax(&board->last_work, reported = shared.last_work);
  atomicMax(&board->last_bulk, u64(shared.last_bulk));
}

// Makes at least one pass, and more until the supervisor interrupts.
__device__ inline void make_passes(const Parameters& engine, Shared& state) {
  volatile Shared& shared = state;
  const Copier copier{engine, state.jobs, state.is_on_board};
  const Share share = state.share;
  SlotWatch first = SlotWatch::of(warp() < kQueueWarps ? share.queue(state.cache.directory, 0) : nullptr);
  const auto is_interrupted = [&] { return __shfl_sync(kAllLanes, shared.interrupt, 0) != kNone; };
  const bool is_spare = warp() < kQueueWarps && share.place(0, 0) >= state.cache.directory.queue_count;
  u64 reported = 0;
  bool helped = false;
  for (u32 pass = 1;; pass++) {
    // This load overlaps with those of the doorbell records.
    const int on_board = is_spare || helped || pass % kPassesPerFullCheck == 0 ? chunks_left(engine.board->jobs) : 0;
    BacklogMeter load{shared.has_backlog};
    bool worked = false;
    if (warp() < kQueueWarps) worked = serve_queues(copier, state.cache, share, first, load, is_interrupted);
    else if (engine.block()) supervise_worker(engine, shared, reported);
    else worked = supervise_engine(copier, state, pass);
    __syncwarp();
    helped = copier.help_others(on_board);
    if (lane() == 0 && (worked || helped)) {
      const u64 now = now_ns();
      if (load.bulk || helped) shared.last_bulk = now;
      shared.last_work = now, shared.worked = true;
    }
    if (is_interrupted()) break;
    // A warp without queues leaves the SM's issue slots to those that have some.
    if (is_spare && !helped) pause_ns(500);
  }
  while (help(engine.board->jobs, chunks_left(engine.board->jobs), ~0u)) continue;
}

__device__ inline void run(const Parameters& engine, Shared& shared) {
  if (threadIdx.x < kWarps) shared.jobs.chunks_left[threadIdx.x] = 0;
  if (threadIdx.x == 0) {
    shared.started = shared.last_work = now_ns();
    // The engine claims the workers that were launched with it, before it has seen a backlog.
    shared.last_bulk = engine.block() ? 0 : shared.started;
    shared.interrupt = kStart;
    shared.is_on_board = shared.has_backlog = shared.workers = 0;
  }
  for (;;) {
    __syncthreads();
    if (warp() == kQueueWarps) {
      const Interrupt next =
          engine.block() ? handle_worker_interrupt(engine, shared) : handle_engine_interrupt(engine, shared);
      __syncwarp();
      if (lane() == 0) shared.interrupt = next, shared.worked = false;
      if (lane() == 0 && next != kLeave) shared.cache.directory = *reinterpret_cast<const Directory*>(shared.directory);
    }
    __syncthreads();
    if (shared.interrupt == kLeave) return;
    const Directory& directory = shared.cache.directory;
    static_assert(CachedDirectory::kCached == kWarps * kWarp, "each thread caches one window");
    if (threadIdx.x < directory.window_count) shared.cache.cached[threadIdx.x] = directory.windows[threadIdx.x];
    __syncthreads();
    make_passes(engine, shared);
  }
}

}  // namespace engine
}  // namespace genever

using namespace genever;
using namespace genever::engine;

// The engine is one block, and has up to 31 workers. Two CUDA contexts may launch it; the owner word lets one
// instance run at a time.
extern "C" __global__ void __launch_bounds__(kWarps* kWarp, 2) genever_engine(const Parameters engine) {
  __shared__ Shared shared;
  Control* control = engine.control;
  const bool reports = threadIdx.x == 0 && engine.block() == 0;
  u64 launch = 0;
  bool owns = engine.block() != 0;
  if (reports) {
    launch = load_relaxed(&control->started[engine.launcher]) + 1;
    store_relaxed(&control->started[engine.launcher], launch);
    owns = atomicCAS(&engine.board->owner, 0u, 1u) == 0;
  }
  if (__syncthreads_or(owns)) run(engine, shared);
  if (reports) {
    fence_system();
    if (owns) store_relaxed(&engine.gate->executing, 0);
    fence_system();
    if (owns) atomicExch(&engine.board->owner, 0u);
    store_relaxed(&control->ended[engine.launcher], launch);
  }
}

// The copy kernel, with any number of blocks. While there is no job, one warp of a block polls and the others
// sleep.
extern "C" __global__ void __launch_bounds__(kCopyKernelWarps* kWarp, 2) genever_movers(const Parameters engine) {
  Jobs<kWarp>& jobs = engine.board->jobs;
  if (threadIdx.x == 0) atomicAdd(&engine.board->copy_blocks, 1u);
  for (;;) {
    bool found = false;
    if (warp() == 0) {
      const u64 deadline = now_ns() + engine.linger_ns;
      while (!(found = __ballot_sync(kAllLanes, chunks_left(jobs) > 0)) && __shfl_sync(kAllLanes, now_ns() < deadline, 0)) pause_ns(64);
    }
    if (!__syncthreads_or(found)) break;
    while (help(jobs, chunks_left(jobs), ~0u)) continue;
  }
  if (threadIdx.x == 0) atomicSub(&engine.board->copy_blocks, 1u);
}
