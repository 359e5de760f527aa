// Compiles only if our layouts are those of the NCCL release whose headers are on the include path.
#include <cstddef>
#include <cstdint>
#include <cstdio>

// Genever's device code, as the emulator compiles it for the CPU.
#include "emulated-cuda/device.h"
#include "genever.cuh"

#include <nccl_device/gin/gdaki/doca_gpunetio/common/doca_gpunetio_verbs_dev.h>
#include <nccl_device/gin/gdaki/gin_gdaki_device_host_common.h>

// NCCL_MAJOR and its like, from nccl.h, which itself needs CUDA's headers.
#include "release.h"
#define SINCE(major, minor, patch) \
  (NCCL_MAJOR * 10000 + NCCL_MINOR * 100 + NCCL_PATCH >= major * 10000 + minor * 100 + patch)

using Table = ncclGinGdakiGlobalGPUBufferTable<uint64_t>;
// Its own name differs between releases.
using WaitSegment = decltype(doca_gpu_dev_verbs_wqe::wait_dseg);

#define WIDTH(type, field) sizeof(static_cast<type*>(nullptr)->field)
#define FIELD(type, field, offset, width) \
  static_assert(offsetof(type, field) == (offset)); \
  static_assert(WIDTH(type, field) == (width));

#include "gin_abi.inc"

// The kernels' own declarations.
namespace genever {

using detail::Context;
using detail::SendQueue;

#define SAME(ours, our_field, theirs, their_field) \
  FIELD(theirs, their_field, offsetof(ours, our_field), WIDTH(ours, our_field))

#if SINCE(2, 30, 7)
static_assert(sizeof(SendQueue) == sizeof(doca_gpu_dev_verbs_qp));
SAME(SendQueue, reserved_index, doca_gpu_dev_verbs_qp, sq_rsvd_index)
SAME(SendQueue, ready_index, doca_gpu_dev_verbs_qp, sq_ready_index)
SAME(SendQueue, number, doca_gpu_dev_verbs_qp, sq_num)
SAME(SendQueue, depth, doca_gpu_dev_verbs_qp, sq_wqe_num)
SAME(SendQueue, mask, doca_gpu_dev_verbs_qp, sq_wqe_mask)
SAME(SendQueue, requests, doca_gpu_dev_verbs_qp, sq_wqe_daddr)
SAME(SendQueue, record, doca_gpu_dev_verbs_qp, sq_dbrec)
SAME(SendQueue, doorbell, doca_gpu_dev_verbs_qp, sq_db)
SAME(SendQueue, completions, doca_gpu_dev_verbs_qp, cq_sq.cqe_daddr)
SAME(SendQueue, seen_index, doca_gpu_dev_verbs_qp, cq_sq.cqe_ci)

static_assert(sizeof(Context) == sizeof(ncclGinGdakiGPUContext));
SAME(Context, queues, ncclGinGdakiGPUContext, gdqp)
SAME(Context, signals, ncclGinGdakiGPUContext, signals_table.buffer)
SAME(Context, signal_keys, ncclGinGdakiGPUContext, signals_table.rkeys)
SAME(Context, signal_offset, ncclGinGdakiGPUContext, signals_table.offset)
SAME(Context, sink_key, ncclGinGdakiGPUContext, sink_buffer_lkey)
#endif

SAME(genever_device_window, remote_keys, ncclGinGdakiMemHandle, rkeys)
SAME(genever_device_window, local_key, ncclGinGdakiMemHandle, lkey)

static_assert(sizeof(mlx5::Slot) == sizeof(doca_gpu_dev_verbs_wqe));
static_assert(mlx5::kNop == DOCA_GPUNETIO_IB_MLX5_OPCODE_NOP);
static_assert(mlx5::kWrite == DOCA_GPUNETIO_IB_MLX5_OPCODE_RDMA_WRITE);
static_assert(mlx5::kWait == DOCA_GPUNETIO_IB_MLX5_OPCODE_WAIT);
static_assert(mlx5::kRead == DOCA_GPUNETIO_IB_MLX5_OPCODE_RDMA_READ);
static_assert(mlx5::kAdd == DOCA_GPUNETIO_IB_MLX5_OPCODE_ATOMIC_FA);
static_assert(mlx5::kDump == DOCA_GPUNETIO_IB_MLX5_OPCODE_DUMP);
static_assert(mlx5::kInline == DOCA_GPUNETIO_IB_MLX5_INLINE_SEG);
static_assert(mlx5::kMaxInline == DOCA_GPUNETIO_VERBS_MAX_INLINE_SIZE);
static_assert(mlx5::kCompletionWanted == DOCA_GPUNETIO_IB_MLX5_WQE_CTRL_CQ_UPDATE);
static_assert(mlx5::kMaxTransfer == DOCA_GPUNETIO_VERBS_MAX_TRANSFER_SIZE);
static_assert(mlx5::kCqeSuccess == DOCA_GPUNETIO_IB_MLX5_CQE_REQ);
static_assert(mlx5::kCqeError == DOCA_GPUNETIO_IB_MLX5_CQE_REQ_ERR);

}  // namespace genever

int main() { printf("The layouts are those of NCCL %d.%d.%d\n", NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH); }
