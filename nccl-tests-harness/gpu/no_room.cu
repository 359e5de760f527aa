// Kernels that leave the library no room on the GPU, and wait for its signals.
//
//   no_room round-trip     one or two ranks time round trips while every SM is held
//   no_room adds           all ranks add to the same signals, with every SM held and without, in turns
//   no_room epilogue       a dependent launch starts early and takes all shared memory, as in DeepEP
//   no_room grid           one rank: each of 4,096 blocks waits for a signal of its own
//   no_room memory         one rank: round trips with 300 MiB of GPU memory free, and every SM held
#include <map>

#include "holding.cuh"
#include "ping_pong.cuh"

struct TimedGame {
  Player player;
  Game* game;
  unsigned* wrong;

  __device__ void operator()() const {
    Player own = player;
    own.side += blockIdx.x;
    if (threadIdx.x == 0) game->play(own, 0, wrong);
  }
};

// A single rank plays both sides.
Player player_of(const Communicator& job) {
  return {job.device(1, 2, 0, 0), job.window(4096), job.rank, job.ranks - 1 - job.rank};
}

void time_held_game(const Communicator& job, const Player& player, unsigned* wrong) {
  const TimedGame timed{player, pinned<Game>(), wrong};
  run_together(job, true, 2 / job.ranks, timed);
  if (job.rank == 0) timed.game->report("every SM held");
}

void round_trip(const Communicator& job, unsigned* wrong) { time_held_game(job, player_of(job), wrong); }

void leave_free(size_t bytes) {
  constexpr size_t kPage = 2 << 20;
  size_t free, total;
  void* memory;
  for (size_t step = size_t(16) << 30; step >= kPage;) {
    CHECK(cudaMemGetInfo(&free, &total));
    if (free < bytes + step) {
      step /= 2;
    } else {
      CHECK(cudaMalloc(&memory, step));
    }
  }
}

// A context takes about 500 MiB, so none fits from before the queues are made.
void memory(const Communicator& job, unsigned* wrong) {
  allow_all_shared_memory(between_gates<TimedGame>);
  leave_free(380 << 20);
  const Player player = player_of(job);
  leave_free(300 << 20);
  time_held_game(job, player, wrong);
}

// Every rank adds to two words of every rank: to a signal through one context, and to a word of a window through all.
struct Adds {
  static constexpr int kContexts = 8, kAdders = 32, kRepeats = 8;
  // Sums carry into the upper half of the word.
  static constexpr uint64_t kLeast = 0x40000001;
  // What one rank adds to each word in a turn.
  static constexpr uint64_t kSum = kContexts * kRepeats * (kAdders * kLeast + kAdders * (kAdders - 1) / 2);
  ncclDevComm device;
  Window window;
  uint64_t expected;

  __device__ void operator()() const {
    if (threadIdx.x >= kAdders) return;
    const ncclTeam world = ncclTeamWorld(device);
    const ncclGin first(device, 0), own(device, blockIdx.x);
    for (int add = 0; add < kRepeats * world.nRanks; add++) {
      first.signal(world, add % world.nRanks, ncclGin_SignalAdd{0, kLeast + threadIdx.x});
      own.signal(world, add % world.nRanks, ncclGin_VASignalAdd{window.handle, 0, kLeast + threadIdx.x});
    }
    first.flush(ncclCoopWarp());
    own.flush(ncclCoopWarp());
    // A lost add shows in the comparison afterwards, so this wait is bounded.
    for (const uint64_t start = now_ns(); now_ns() - start < 2'000'000'000; __nanosleep(1000))
      if (first.readSignal(0) >= expected && own.readSignal(window.handle, 0) >= expected) return;
  }
};

__global__ void compare_sums(const Adds adds, unsigned* wrong) {
  const ncclGin gin(adds.device, 0);
  const unsigned long long signal = gin.readSignal(0), word = gin.readSignal(adds.window.handle, 0), expected = adds.expected;
  if (signal == expected && word == expected) return;
  printf("the signal is %#llx and the word %#llx, instead of %#llx\n", signal, word, expected);
  ++*wrong;
}

void adds(const Communicator& job, unsigned* wrong) {
  Adds adds{job.device(Adds::kContexts, 1, 0, 0), job.window(4096), 0};
  for (const bool held : {true, false, true}) {
    adds.expected += job.ranks * Adds::kSum;
    run_together(job, held, Adds::kContexts, adds);
    compare_sums<<<1, 1, 0, job.stream>>>(adds, wrong);
    CHECK(cudaStreamSynchronize(job.stream));
  }
}

// One step of a dispatch: each block sends tokens to the same block of the next rank.
struct Step {
  static constexpr int kBlocks = 16, kTokens = 8;
  static constexpr size_t kToken = 7488, kBytes = kBlocks * kTokens * kToken;
  ncclDevComm device;
  Window source, target;
  int number;
  unsigned* started;  // counts the epilogue's blocks
  unsigned* early;    // how many of those had started before the first put
  unsigned* wrong;
};

__global__ void __launch_bounds__(kBlockThreads) dispatch(const Step step, const Gate all_run) {
  // An epilogue that started any earlier could shut another rank's first kernel out.
  all_run.pass();
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  for (const uint64_t start = now_ns(); now_ns() - start < 2'000'000;) __nanosleep(1000);
  if (blockIdx.x == 0 && threadIdx.x == 0) *step.early += atomicAdd(step.started, 0);
  const ncclTeam world = ncclTeamWorld(step.device);
  const ncclGin gin(step.device, blockIdx.x);
  const size_t at = (threadIdx.x * Step::kBlocks + blockIdx.x) * Step::kToken;
  if (threadIdx.x < Step::kTokens)
    gin.put(world, (world.rank + 1) % world.nRanks, step.target.handle, at, step.source.handle, at, Step::kToken, ncclGin_SignalInc{0});
  gin.waitSignal(ncclCoopCta(), 0, step.number * Step::kTokens);
  gin.flush(ncclCoopCta());
}

__global__ void __launch_bounds__(kBlockThreads) check_tokens(const Step step) {
  if (threadIdx.x == 0) atomicAdd(step.started, 1);
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
  unsigned mine = 0;
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < Step::kBytes; at += gridDim.x * blockDim.x)
    mine += step.target.bytes[at] != pattern(step.number, at);
  if (mine) atomicAdd(step.wrong, mine);
}

void epilogue(const Communicator& job, unsigned* wrong) {
  constexpr int kSteps = 6;
  Step step{job.device(Step::kBlocks, 1, 0, 0), job.window(Step::kBytes), job.window(Step::kBytes), 0, nullptr, pinned<unsigned>(), wrong};
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const unsigned sms = attribute(cudaDevAttrMultiProcessorCount);
  const cudaLaunchConfig_t launch = {sms, kBlockThreads, allow_all_shared_memory(check_tokens), job.stream, &early, 1};
  const size_t shared_memory = allow_all_shared_memory(dispatch);
  const Gate gates[kSteps];
  step.started = zeros<unsigned>(kSteps);
  for (step.number = 1; step.number <= kSteps; step.number++, step.started++) {
    const Gate& all_run = gates[step.number - 1];
    fill<<<64, 512, 0, job.stream>>>(step.source.bytes, Step::kBytes, step.number);
    // Every other step begins after a pause, in which the engine kernel leaves.
    if (step.number % 2) usleep(300000);
    dispatch<<<Step::kBlocks, kBlockThreads, shared_memory, job.stream>>>(step, all_run);
    CHECK(cudaGetLastError());
    CHECK(cudaLaunchKernelEx(&launch, check_tokens, step));
    all_run.open_once_all_wait(job);
    CHECK(cudaStreamSynchronize(job.stream));
  }
  printf("early blocks: %u\n", *step.early);
}

constexpr int kGrid = 4096, kGridContexts = 4;
constexpr size_t kRow = 4096;

__global__ void __launch_bounds__(kBlockThreads) put_row_and_wait(const ncclDevComm device, Window source, Window target, uint64_t run, unsigned* wrong) {
  const ncclGin gin(device, blockIdx.x % kGridContexts);
  const ncclGinSignal_t signal = blockIdx.x / kGridContexts;
  const size_t row = blockIdx.x * kRow;
  gin.put(ncclTeamWorld(device), 0, target.handle, row, source.handle, row, kRow, ncclGin_SignalInc{signal}, ncclGin_None{}, ncclCoopCta());
  gin.waitSignal(ncclCoopCta(), signal, run);
  unsigned mine = 0;
  for (size_t at = row + threadIdx.x; at < row + kRow; at += kBlockThreads) mine += target.bytes[at] != pattern(run, at);
  if (mine) atomicAdd(wrong, mine);
}

void grid(const Communicator& job, unsigned* wrong) {
  const ncclDevComm device = job.device(kGridContexts, kGrid / kGridContexts, 0, 0);
  const Window source = job.window(kGrid * kRow), target = job.window(kGrid * kRow);
  for (int run = 1; run <= 3; run++) {
    fill<<<64, 512, 0, job.stream>>>(source.bytes, kGrid * kRow, run);
    const auto launch = [&] { put_row_and_wait<<<kGrid, kBlockThreads, 0, job.stream>>>(device, source, target, run, wrong); };
    printf("figure: %.1f ms\n", microseconds_of(job.stream, launch) / 1e3);
    CHECK(cudaGetLastError());
  }
}

int main(int, char** arguments) {
  const std::map<std::string, void (*)(const Communicator&, unsigned*)> cases = {
      {"round-trip", round_trip}, {"adds", adds}, {"epilogue", epilogue}, {"grid", grid}, {"memory", memory}};
  unsigned* wrong = pinned<unsigned>();
  cases.at(arguments[1])(Communicator(), wrong);
  return verdict(*wrong);
}
