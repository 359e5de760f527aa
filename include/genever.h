/* Genever's C API: connect ranks, register windows, and get the handle that kernels pass to
 * genever.cuh. It also opens packet ports. It needs no NCCL. Link with -lnccl_net_genever.
 *
 * A call marked "collective" must be made by every rank, in the same order. If it fails on one rank
 * it fails on all. The exceptions are errors that are found before the ranks communicate, which only
 * the rank at fault reports: a null argument and, in genever_connect, a bad rank, a bad setting or a
 * GPU that cannot be used. */
#ifndef GENEVER_H
#define GENEVER_H

/* The handle that a kernel receives by value, and from which it constructs a genever::Channel. A kernel
 * may read `contexts`, `signals`, `rank` and `ranks`. The other fields are private. */
typedef struct genever_device {
  const void* queues;
  unsigned long long* status;
  unsigned long long timeout_ns;
  unsigned contexts, signals, rank, ranks;
} genever_device;

/* The device-side handle of a window, which is a buffer that every rank has registered. Kernels put a
 * pointer to it in a genever::Place. Host code must not dereference that pointer. */
typedef struct genever_device_window genever_device_window;

/* The handle of a packet port, which a kernel receives by value and from which it constructs a
 * genever::PortQueue. A kernel may read `queues`, `slots`, `send_slots` and `max_bytes`. The other fields
 * are private. */
typedef struct genever_port_device {
  void* rings;
  unsigned long long* status;
  unsigned long long timeout_ns;
  unsigned queues, slots, send_slots, max_bytes, stride, unused;
} genever_port_device;

#ifndef __CUDACC_RTC__
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The values are those of ncclResult_t. After a failure, genever_last_error returns a message. */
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

/* The all-gather with which the ranks bootstrap. The application implements it by any means that it has
 * (MPI_Allgather, a key-value store). It takes `bytes` bytes at `mine` from each rank, stores them all
 * at `all` in the order of the ranks, and returns 0 on success. The bytes grant access to the windows,
 * so they should travel only between the ranks. */
typedef int (*genever_all_gather)(void* user, const void* mine, void* all, size_t bytes);

/* Collective. Connects the calling thread's current GPU to the other ranks. Each of the `contexts` has
 * one queue to every rank, one barrier, and `signals` signals that start at 0. */
genever_result genever_connect(unsigned rank, unsigned ranks, unsigned contexts, unsigned signals,
                               genever_all_gather all_gather, void* user, genever_endpoint** endpoint);

/* Gets the handle to pass to kernels. It is valid until the endpoint is closed. */
genever_result genever_get_device(genever_endpoint* endpoint, genever_device* device);

/* Returns an error if a peer has died, a work request has failed, or an operation of a kernel has
 * returned false. It does not wait for kernels. */
genever_result genever_check(genever_endpoint* endpoint);

/* Aborts the current and future waits of all kernels that use this endpoint: those operations return
 * false. Any thread may call it. */
genever_result genever_abort(genever_endpoint* endpoint);

/* Closes the endpoint and its windows, which no kernel may still use. Null is allowed. */
genever_result genever_close(genever_endpoint* endpoint);

/* Collective. Allocates `bytes` of zeroed GPU memory and registers them as a window. Each rank
 * may ask for a different size. */
genever_result genever_window_allocate(genever_endpoint* endpoint, size_t bytes, void** memory,
                                       genever_window** window);

/* Collective. As genever_window_allocate, in pinned host memory that kernels and the CPU reach at the same
 * address. A put to one's own rank then copies between the host and the GPU. */
genever_result genever_window_allocate_host(genever_endpoint* endpoint, size_t bytes, void** memory,
                                            genever_window** window);

/* Collective. Registers memory from cuMemCreate or ncclMemAlloc, which must outlive the window. On the
 * mlx5 link, its address must be a multiple of the host's page size. */
genever_result genever_window_register(genever_endpoint* endpoint, void* memory, size_t bytes,
                                       genever_window** window);

/* Gets the window's device-side handle, to pass to kernels. */
genever_result genever_window_get_device(genever_window* window, const genever_device_window** device);

/* Revokes all access to this rank's part of the window, and frees the memory if Genever allocated it.
 * Null is allowed. */
genever_result genever_window_close(genever_window* window);

/* Kernels that are written against the open GPUNetIO device headers take these queues and keys. Their
 * addresses are offsets into windows. */
struct doca_gpu_dev_verbs_qp;

/* Collective, and once for each endpoint. Creates `contexts` queues to every rank, apart from those of
 * genever_connect. Each has at least `depth` slots, or 128 if that is 0. Pass the size of your headers'
 * struct doca_gpu_dev_verbs_qp as `qp_bytes`. genever_check reports the queues' faults, but genever_abort
 * cannot end GPUNetIO's waits. */
genever_result genever_gpunetio_create(genever_endpoint* endpoint, unsigned contexts, unsigned depth,
                                       size_t qp_bytes);

/* Gets a context's queue to `peer`, in GPU memory, and unless `companion` is null the queue to this rank
 * that GPUNetIO's calls with a counter need beside it. Both are valid until the endpoint is closed. */
genever_result genever_gpunetio_get_qp(genever_endpoint* endpoint, unsigned context, unsigned peer,
                                       struct doca_gpu_dev_verbs_qp** qp,
                                       struct doca_gpu_dev_verbs_qp** companion);

/* Gets the key for this rank's part of the window as the local side, and for `peer`'s part as the remote
 * side. They are big-endian, as struct doca_gpu_dev_verbs_addr wants them. */
genever_result genever_gpunetio_get_keys(genever_endpoint* endpoint, genever_window* window, unsigned peer,
                                         unsigned* lkey, unsigned* rkey);

/* Creates a CUstream on the current GPU whose kernels do not run on the SMs that GENEVER_SMS reserves.
 * If none are reserved, it is an ordinary non-blocking stream. The caller destroys it with
 * cudaStreamDestroy. */
genever_result genever_compute_stream_create(void** stream);

/* A packet port receives and sends UDP datagrams or Ethernet frames for kernels. It needs no endpoint. */
typedef struct genever_port genever_port;

/* What to open. Zero the structure first: a field that is 0 or null takes its default. */
typedef struct genever_port_options {
  /* The UDP address to bind, such as "192.0.2.1:5000" or "[2001:db8::1]:5000". A multicast group is joined,
   * and port 0 takes a free one. Null opens a port of whole frames, which needs CAP_NET_RAW. */
  const char* address;
  /* The only interface to use. A port of frames needs one. */
  const char* interface;
  /* Which frames to take: what `tcpdump -ddd EXPRESSION` prints. By default all. */
  const char* filter;
  size_t socket_bytes; /* The socket's buffer, for each queue: 4 MiB. */
  unsigned queues;     /* Each has a CPU thread, and Linux hashes each flow to one: 1. */
  unsigned slots;      /* The packets in a receive ring, a power of two: 4096. */
  unsigned send_slots; /* The packets in a send ring, a power of two. With 0 the port cannot send. */
  unsigned max_bytes;  /* A longer packet is truncated and flagged: 2048. */
  unsigned gro;        /* If 1, Linux may hand over many datagrams at once, and counts their loss as one. */
  unsigned promiscuous; /* If 1, a port of frames also takes those for other Ethernet addresses. */
  unsigned long long reserved[4];
} genever_port_options;

/* What all queues of a port have done since it was opened. */
typedef struct genever_port_counts {
  unsigned long long received, received_bytes; /* Put into a receive ring. */
  unsigned long long truncated, released;      /* Of those: longer than max_bytes, and given back. */
  unsigned long long dropped_ring;             /* Lost because kernels had not released enough. */
  unsigned long long dropped_socket;           /* Lost because the socket's buffer was full. */
  unsigned long long sent, sent_bytes;         /* Handed to Linux. */
  unsigned long long send_errors;              /* Refused by Linux. */
  unsigned long long reserved[7];
} genever_port_counts;

/* Opens a port for the calling thread's current GPU. It allocates memory, and so may wait for running
 * kernels: open all ports before launching a resident one. */
genever_result genever_port_open(const genever_port_options* options, genever_port** port);

/* Gets the handle to pass to kernels. It is valid until the port is closed. Without a GPU this fails. */
genever_result genever_port_get_device(genever_port* port, genever_port_device* device);

/* Gets the number of the UDP port that is bound. */
genever_result genever_port_get_number(genever_port* port, unsigned* number);

genever_result genever_port_get_counts(genever_port* port, genever_port_counts* counts);

/* Returns an error if the port, or a kernel's operation on it, has failed. An abort is no failure. */
genever_result genever_port_check(genever_port* port);

/* Makes all current and future operations of kernels on this port return false. This is how a resident
 * kernel is stopped. Any thread may call it. */
genever_result genever_port_abort(genever_port* port);

/* Sends what kernels have left in the send rings, and closes the port, which no kernel may still use. It
 * frees memory, and so may wait for other kernels. Null is allowed. */
genever_result genever_port_close(genever_port* port);

/* Returns the message of this thread's last failed call. It is valid until the thread's next failure. */
const char* genever_last_error(void);

#ifdef __cplusplus
}
#endif
#endif /* __CUDACC_RTC__ */
#endif /* GENEVER_H */
