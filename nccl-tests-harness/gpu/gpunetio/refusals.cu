// The GPUNetIO calls refuse bad arguments, and the host reports a kernel's bad work request.
//
//   RANK=0 WORLD_SIZE=1 refusals FOLDER
#include <nccl_device/gin/gdaki/doca_gpunetio/doca_gpunetio_device.h>

#include <cstring>

#include "../../../examples/job.h"

constexpr size_t kWindowBytes = 4096;
constexpr uint64_t kWord = 0x0102030405060708;
unsigned wrong;

void expect_refusal(genever_result result, const char* cause) {
  if (result == GENEVER_INVALID_USAGE && strstr(genever_last_error(), cause)) return;
  wrong++;
  printf("expected \"%s\", and got %d: %s\n", cause, result, genever_last_error());
}

// The first put ends with the window, and the second beyond it.
__global__ void overrun(doca_gpu_dev_verbs_qp* qp, unsigned lkey, unsigned rkey, uint64_t* memory) {
  memory[0] = kWord;
  doca_gpu_dev_verbs_put(qp, {kWindowBytes - 8, rkey}, {0, lkey}, 8);
  doca_gpu_dev_verbs_wait(qp);
  doca_gpu_dev_verbs_put(qp, {kWindowBytes - 4, rkey}, {0, lkey}, 8);
}

int main(int, char** arguments) {
  const Job job(arguments[1], 1, 0), other(arguments[1], 1, 0);
  void* memory;
  genever_window* window;
  doca_gpu_dev_verbs_qp* qp;
  unsigned lkey, rkey;
  check(genever_window_allocate(job.endpoint, kWindowBytes, &memory, &window));

  expect_refusal(genever_gpunetio_get_qp(job.endpoint, 0, 0, &qp, nullptr), "genever_gpunetio_create first");
  expect_refusal(genever_gpunetio_create(job.endpoint, 2, 0, 300), "of 300 bytes is not known");
  expect_refusal(genever_gpunetio_create(job.endpoint, 0, 0, sizeof *qp), "number of contexts");
  check(genever_gpunetio_create(job.endpoint, 2, 0, sizeof *qp));
  expect_refusal(genever_gpunetio_create(job.endpoint, 2, 0, sizeof *qp), "already");
  expect_refusal(genever_gpunetio_get_qp(job.endpoint, 2, 0, &qp, nullptr), "no context 2 of 2");
  expect_refusal(genever_gpunetio_get_qp(job.endpoint, 1, 1, &qp, nullptr), "no rank 1 of 1");
  expect_refusal(genever_gpunetio_get_qp(job.endpoint, 1, 0, nullptr, nullptr), "null pointer");
  expect_refusal(genever_gpunetio_get_keys(job.endpoint, window, 1, &lkey, &rkey), "no rank 1 of 1");
  expect_refusal(genever_gpunetio_get_keys(other.endpoint, window, 0, &lkey, &rkey), "another endpoint");

  check(genever_gpunetio_get_qp(job.endpoint, 1, 0, &qp, nullptr));
  check(genever_gpunetio_get_keys(job.endpoint, window, 0, &lkey, &rkey));
  launch(overrun, 1, 1, qp, lkey, rkey, static_cast<uint64_t*>(memory));
  for (int tries = 0; tries < 2000 && genever_check(job.endpoint) == GENEVER_SUCCESS; tries++)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  expect_refusal(genever_check(job.endpoint), "context 1");
  uint64_t last;
  check(cudaMemcpy(&last, static_cast<char*>(memory) + kWindowBytes - 8, 8, cudaMemcpyDeviceToHost));
  wrong += last != kWord;
  printf("wrong: %u\n", wrong);
  return wrong != 0;
}
