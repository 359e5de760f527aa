// Every verb of genever.cuh for a thread, a warp and a block, and how waits and bad arguments end.
#include <genever.cuh>
#include <vector>

#include "../../../examples/job.h"

using namespace genever;

// More puts than a queue has slots, and the sum of 1 to 24.
constexpr u32 kWords = 300;
// Rows of the window, each of kWords.
enum Row : u32 { kMine, kPut, kGot, kValues, kShort, kCounter, kOld, kWrong, kRows };

__device__ u64 word_of(u32 rank, u32 index, u64 lap) { return lap << 40 | u64(rank + 1) << 20 | index; }

// Each rank writes to the next and reads from it. Laps count from 1.
template <typename Team>
__global__ void verbs(genever_device device, Array<u64> words, u64 lap) {
  const Team team;
  const Channel channel(device, lap % 2);
  const u32 next = (device.rank + 1) % device.ranks, last = (device.rank + device.ranks - 1) % device.ranks;
  const auto at = [&](Row row, u32 index = 0) { return Place{words.window, (row * kWords + index) * sizeof(u64)}; };
  const auto expect = [&](Row row, u32 rank, u64 mask) {
    for (u32 index = team.rank(); index < kWords; index += team.size())
      if (words.data[row * kWords + index] != (word_of(rank, index, lap) & mask)) atomicAdd(&words.data[kWrong * kWords], 1ull);
  };
  for (u32 index = team.rank(); index < kWords; index += team.size()) words.data[index] = word_of(device.rank, index, lap);
  bool ok = channel.barrier(team);

  for (u32 index = 1; index < kWords; index++) ok = ok && channel.put(team, next, at(kPut, index), at(kMine, index), 8);
  ok = ok && channel.put_signal(team, next, at(kPut), at(kMine), 8, Signal(u32(lap), 5)) && channel.wait(team, lap, 5);
  expect(kPut, last, ~0ull);

  ok = ok && channel.get(team, next, at(kGot), at(kMine), 8 * kWords) && channel.flush(team, next);
  expect(kGot, next, ~0ull);

  // Only the barrier tells of these.
  for (u32 index = 0; index < kWords; index++)
    ok = ok && channel.put_value(team, next, at(kValues, index), u32(word_of(device.rank, index, lap)));
  ok = ok && channel.barrier(team);
  expect(kValues, last, 0xffffffff);

  // On an empty queue, those of up to 8 words take the short cut toward a mapped peer.
  u32 pieces = 0;
  for (u32 first = 0; first < kWords; first += ++pieces)
    ok = ok && channel.flush(team, next) &&
         channel.put_signal(team, next, at(kShort, first), at(kMine, first), 8 * (pieces + 1), Signal(at(kCounter, 1)));
  ok = ok && channel.wait_word(team, &words.data[kCounter * kWords + 1], pieces * lap);
  expect(kShort, last, ~0ull);

  ok = ok && channel.signal(team, next, Signal(at(kCounter), 3)) &&
       channel.wait_word(team, &words.data[kCounter * kWords], 3 * lap) && channel.barrier(team);
  if (!ok) atomicAdd(&words.data[kWrong * kWords], 1ull);
}

// All ranks draw tickets from the low half of a word of rank 0, and signal on its high half meanwhile. Then each
// swaps a word of the next rank. Laps count from 1.
template <typename Team>
__global__ void atomics(genever_device device, Array<u64> words, u64 lap) {
  constexpr u32 kTickets = 70, kDrawn = 2, kSum = 3, kSwapped = 4;
  const Team team;
  const Channel channel(device, lap % 2);
  const auto at = [&](Row row, u32 index) { return Place{words.window, (row * kWords + index) * sizeof(u64)}; };
  const volatile u64 *old = words.data + kOld * kWords, *counters = words.data + kCounter * kWords;
  bool ok = true;
  for (u32 index = 0; index < kTickets; index++)
    ok = ok && channel.fetch_add(team, 0, at(kOld, index), at(kCounter, kDrawn), 1) &&
         channel.signal(team, 0, Signal(at(kCounter, kDrawn), 1ull << 32));
  ok = ok && channel.flush(team, 0);
  bool is_right = true;
  u64 sum = 0;
  for (u32 index = 0; index < kTickets; index++) {
    sum += u32(old[index]);
    is_right &= index == 0 || u32(old[index]) > u32(old[index - 1]);
  }
  ok = ok && channel.signal(team, 0, Signal(at(kCounter, kSum), sum)) && channel.barrier(team);
  // A ticket that was drawn twice would change the sum of all.
  const u64 drawn = lap * device.ranks * kTickets;
  if (device.rank == 0) is_right &= counters[kDrawn] == (drawn << 32 | drawn) && counters[kSum] == drawn * (drawn - 1) / 2;

  const u32 next = (device.rank + 1) % device.ranks;
  const u64 before = (lap - 1) * 0x100000001, after = lap * 0x100000001;
  ok = ok && channel.compare_swap(team, next, at(kOld, 0), at(kCounter, kSwapped), before, after) &&
       channel.compare_swap(team, next, at(kOld, 1), at(kCounter, kSwapped), before, 7) && channel.barrier(team);
  is_right &= old[0] == before && old[1] == after && counters[kSwapped] == after;
  if (!(ok && channel.barrier(team)) || !is_right) atomicAdd(&words.data[kWrong * kWords], 1ull);
}

// Signal 0 never arrives.
__global__ void misbehave(genever_device device, Array<u64> words, char how) {
  const Channel channel(device, 0);
  const Place start{words.window, 0}, beyond{words.window, 1ull << 30};
  const bool ok = how == 'p'   ? channel.put(Warp{}, device.ranks, start, start, 8)
                  : how == 's' ? channel.signal(Warp{}, 0, device.signals)
                  : how == 'r' ? channel.put_signal(Warp{}, device.rank, beyond, start, 8, 1) && channel.flush(Warp{})
                               : channel.wait(Warp{}, 0, 1);
  if (ok) atomicAdd(&words.data[kWrong * kWords], 1ull);
}

// The examples allocate their windows. This one is the middle of such an allocation, registered.
Array<u64> registered(const Job& job, size_t count, genever_window** window) {
  constexpr size_t kMargin = (64 << 10) / sizeof(u64);
  Array<u64> array{nullptr, job.allocate<u64>(count + 2 * kMargin).data + kMargin};
  check(genever_window_register(job.endpoint, array.data, count * sizeof(u64), window));
  check(genever_window_get_device(*window, &array.window));
  return array;
}

int main(int count, char** arguments) {
  const Job job(arguments[1], /*contexts=*/2, /*signals=*/4);
  genever_window* window;
  const Array<u64> words = registered(job, kRows * kWords, &window);
  const std::string ending = count > 2 ? arguments[2] : "";
  if (ending.empty()) {
    launch(verbs<Thread>, 1, 1, job.device, words, 1ull);
    launch(verbs<Warp>, 1, 32, job.device, words, 2ull);
    launch(verbs<Block>, 1, 96, job.device, words, 3ull);
    launch(atomics<Thread>, 1, 1, job.device, words, 1ull);
    launch(atomics<Block>, 1, 64, job.device, words, 2ull);
    job.finish();
  } else {  // peer, signal, range, timeout or abort
    launch(misbehave, 1, 32, job.device, words, ending[0]);
    if (ending == "abort") check(genever_abort(job.endpoint));
    check(cudaDeviceSynchronize());
    printf("ending: %s\n", genever_check(job.endpoint) == GENEVER_SUCCESS ? "none" : genever_last_error());
  }
  u64 wrong;
  check(cudaMemcpy(&wrong, words.data + kWrong * kWords, sizeof(wrong), cudaMemcpyDeviceToHost));
  check(genever_window_close(window));
  printf("wrong: %llu\n", wrong);
  return wrong != 0;
}
