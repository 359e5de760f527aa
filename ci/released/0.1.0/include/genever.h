/* Genever's C API: connect ranks, register windows, and get the handle that kernels pass to
 * genever.cuh. It needs no NCCL. Link with -lnccl_net_genever.
 *
 * A call marked "collective" must be made by every rank, in the same order. If it fails on one rank
 * it fails on all. Only that rank notices a null argument and, in genever_connect, a bad rank, a bad
 * setting or a GPU that it cannot use. */
#ifndef GENEVER_H
#define GENEVER_H

/* What a kernel receives by value. It may read `contexts`, `signals`, `rank` and `ranks`. */
typedef struct genever_device {
  const void* queues;
  unsigned long long* status;
  unsigned long long timeout_ns;
  unsigned contexts, signals, rank, ranks;
} genever_device;

/* A window as kernels name it. The pointer is opaque to the host. */
typedef struct genever_device_window genever_device_window;

#ifndef __CUDACC_RTC__
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The values are those of ncclResult_t. genever_last_error says more. */
typedef enum genever_result {
  GENEVER_SUCCESS = 0,
  GENEVER_CUDA_ERROR = 1,
  GENEVER_SYSTEM_ERROR = 2,
  GENEVER_INTERNAL_ERROR = 3,
  GENEVER_INVALID_USAGE = 5,
  GENEVER_REMOTE_ERROR = 6
} genever_result;

typedef struct genever_endpoint genever_endpoint;
typedef struct genever_window genever_window;

/* Gives every rank every rank's `bytes` at `mine`, in the order of the ranks, by any means that the
 * application has (MPI_Allgather, a key-value store). Returns 0 on success. The bytes grant access to
 * the windows, so they should travel only between the ranks. */
typedef int (*genever_all_gather)(void* user, const void* mine, void* all, size_t bytes);

/* Collective. Connects the calling thread's current GPU to the other ranks. Each of the `contexts` has
 * one queue to every rank, one barrier, and `signals` signals that start at 0. */
genever_result genever_connect(unsigned rank, unsigned ranks, unsigned contexts, unsigned signals,
                               genever_all_gather all_gather, void* user, genever_endpoint** endpoint);

/* The handle for kernels. It is valid until the endpoint is closed. */
genever_result genever_get_device(genever_endpoint* endpoint, genever_device* device);

/* Fails if a peer has died, a work request was refused, or a kernel's wait has given up. */
genever_result genever_check(genever_endpoint* endpoint);

/* Ends every wait of every kernel, now and later. Any thread may call it. */
genever_result genever_abort(genever_endpoint* endpoint);

/* Closes the endpoint and its windows, which no kernel may still use. Null is allowed. */
genever_result genever_close(genever_endpoint* endpoint);

/* Collective. Allocates `bytes` of zeroed GPU memory and registers them. Sizes may differ. */
genever_result genever_window_allocate(genever_endpoint* endpoint, size_t bytes, void** memory,
                                       genever_window** window);

/* Collective. Registers memory from cuMemCreate or ncclMemAlloc, which must outlive the window. On mlx5
 * it must start on a page of the host. */
genever_result genever_window_register(genever_endpoint* endpoint, void* memory, size_t bytes,
                                       genever_window** window);

/* The window's name in kernels. */
genever_result genever_window_get_device(genever_window* window, const genever_device_window** device);

/* Ends all access to this rank's part, and frees it if Genever allocated it. Null is allowed. */
genever_result genever_window_close(genever_window* window);

/* A CUstream on the current GPU whose kernels keep off the SMs that GENEVER_SMS reserves; an ordinary
 * non-blocking stream if none are reserved. The caller destroys it with cudaStreamDestroy. */
genever_result genever_compute_stream_create(void** stream);

/* Why this thread's last failing call failed. Valid until its next failing call. */
const char* genever_last_error(void);

#ifdef __cplusplus
}
#endif
#endif /* __CUDACC_RTC__ */
#endif /* GENEVER_H */
