// A kernel that knows only the open GPUNetIO device headers. Each rank puts a message to the next one, with a
// signal there and a counter here, and then gets it back. Only the set-up is Genever's.
//
//   RANK=r WORLD_SIZE=n ring FOLDER
#include <nccl_device/gin/gdaki/doca_gpunetio/doca_gpunetio_device.h>

#include <cstddef>

#include "../job.h"

constexpr unsigned kWords = 1024, kRounds = 48;

// The window.
struct Shared {
  uint64_t signal, counter, unwanted, wrong;
  unsigned outbox[kWords], inbox[kRounds][kWords], returned[kWords];
};

struct Route {
  doca_gpu_dev_verbs_qp *qp, *companion;
  unsigned lkey, next_rkey, own_rkey;
};

__device__ unsigned word(unsigned rank, unsigned round, unsigned at) { return (rank * kRounds + round) * kWords + at + 1; }

__device__ void wait_for(uint64_t* value, uint64_t least) {
  const cuda::atomic_ref<uint64_t, cuda::thread_scope_system> polled(*value);
  while (polled.load(cuda::memory_order_acquire) < least) continue;
}

__global__ void pass_on(Route route, Shared* shared, unsigned rank, unsigned previous) {
  // An address is an offset in the window, with a key.
  using Address = doca_gpu_dev_verbs_addr;
  const Address outbox{offsetof(Shared, outbox), route.lkey}, returned{offsetof(Shared, returned), route.lkey};
  const Address signal{offsetof(Shared, signal), route.next_rkey}, counter{offsetof(Shared, counter), route.own_rkey};
  const Address unwanted{offsetof(Shared, unwanted), route.lkey};
  constexpr size_t kBytes = sizeof shared->outbox;

  for (unsigned round = 0; round < kRounds; round++) {
    const Address inbox{offsetof(Shared, inbox) + round * kBytes, route.next_rkey};
    for (unsigned at = 0; at < kWords; at++) shared->outbox[at] = word(rank, round, at);
    doca_gpu_dev_verbs_put_signal_counter<DOCA_GPUNETIO_VERBS_SIGNAL_OP_ADD>(
        route.qp, inbox, outbox, kBytes, signal, unwanted, 1, route.companion, counter, unwanted, 1);
    wait_for(&shared->counter, round + 1);
    doca_gpu_dev_verbs_ticket_t ticket;
    doca_gpu_dev_verbs_get(route.qp, inbox, returned, kBytes, unwanted, &ticket);
    doca_gpu_dev_verbs_wait(route.qp, ticket);
    wait_for(&shared->signal, round + 1);
    for (unsigned at = 0; at < kWords; at++) {
      shared->wrong += shared->returned[at] != word(rank, round, at);
      shared->wrong += shared->inbox[round][at] != word(previous, round, at);
    }
  }
}

int main(int, char** arguments) {
  const Job job(arguments[1], /*contexts=*/1, /*signals=*/0);
  const unsigned next = (job.rank + 1) % job.ranks, previous = (job.rank + job.ranks - 1) % job.ranks;
  void* memory;
  genever_window* window;
  Route route;
  check(genever_window_allocate(job.endpoint, sizeof(Shared), &memory, &window));
  check(genever_gpunetio_create(job.endpoint, /*contexts=*/1, /*depth=*/0, sizeof(doca_gpu_dev_verbs_qp)));
  check(genever_gpunetio_get_qp(job.endpoint, /*context=*/0, next, &route.qp, &route.companion));
  check(genever_gpunetio_get_keys(job.endpoint, window, next, &route.lkey, &route.next_rkey));
  check(genever_gpunetio_get_keys(job.endpoint, window, job.rank, &route.lkey, &route.own_rkey));

  Shared* shared = static_cast<Shared*>(memory);
  launch(pass_on, 1, 1, route, shared, job.rank, previous);
  job.finish();
  // Allocating is collective, so no rank closes its window while another still gets from it.
  job.allocate<char>(1);

  uint64_t wrong;
  check(cudaMemcpy(&wrong, &shared->wrong, sizeof wrong, cudaMemcpyDeviceToHost));
  printf("wrong: %u\n", unsigned(wrong));
  return wrong != 0;
}
