/* Calls every function of the first release's genever.h, as a lone rank on the stand-in driver. */
#include <genever.h>
#include <stdio.h>
#include <string.h>

int cuDevicePrimaryCtxRetain(void** context, int gpu);
int cuCtxSetCurrent(void* context);
int cuStreamDestroy_v2(void* stream);

#define REQUIRE(condition) \
  if (!(condition)) return printf("not true: %s\nthe last error: %s\n", #condition, genever_last_error()), 1

static int all_gather(void* calls, const void* mine, void* all, size_t bytes) {
  ++*(int*)calls;
  memcpy(all, mine, bytes);
  return 0;
}

int main(void) {
  enum { kBytes = 1 << 20, kGuard = 0xa5 };
  void *context, *memory = NULL, *stream = NULL;
  genever_endpoint* endpoint;
  genever_window *allocated, *registered;
  const genever_device_window *first = NULL, *second = NULL;
  int calls = 0;
  /* The guard shows whether the library writes a longer structure than the header declares. */
  struct {
    genever_device device;
    unsigned char guard[8];
  } out;
  memset(&out, kGuard, sizeof(out));
  REQUIRE(cuDevicePrimaryCtxRetain(&context, 0) == 0 && cuCtxSetCurrent(context) == 0);

  REQUIRE(genever_connect(1, 1, 3, 5, all_gather, &calls, &endpoint) == GENEVER_INVALID_USAGE);
  REQUIRE(strstr(genever_last_error(), "genever_connect"));
  REQUIRE(genever_connect(0, 1, 3, 5, all_gather, &calls, &endpoint) == GENEVER_SUCCESS && calls > 0);

  REQUIRE(genever_get_device(endpoint, &out.device) == GENEVER_SUCCESS && out.guard[0] == kGuard);
  REQUIRE(out.device.rank == 0 && out.device.ranks == 1 && out.device.contexts == 3 && out.device.signals == 5);
  /* The check sets GENEVER_TIMEOUT=30. */
  REQUIRE(out.device.queues && *out.device.status == 0 && out.device.timeout_ns == 30000000000ull);

  REQUIRE(genever_window_allocate(endpoint, kBytes, &memory, &allocated) == GENEVER_SUCCESS && memory);
  REQUIRE(genever_window_register(endpoint, memory, kBytes / 2, &registered) == GENEVER_SUCCESS);
  REQUIRE(genever_window_get_device(allocated, &first) == GENEVER_SUCCESS && first);
  REQUIRE(genever_window_get_device(registered, &second) == GENEVER_SUCCESS && second && second != first);
  REQUIRE(genever_compute_stream_create(&stream) == GENEVER_SUCCESS && stream && cuStreamDestroy_v2(stream) == 0);

  REQUIRE(genever_check(endpoint) == GENEVER_SUCCESS);
  REQUIRE(genever_abort(endpoint) == GENEVER_SUCCESS && *out.device.status != 0);
  REQUIRE(genever_check(endpoint) != GENEVER_SUCCESS);

  REQUIRE(genever_window_close(registered) == GENEVER_SUCCESS && genever_window_close(NULL) == GENEVER_SUCCESS);
  REQUIRE(genever_close(endpoint) == GENEVER_SUCCESS && genever_close(NULL) == GENEVER_SUCCESS);
  return puts("wrong: 0") < 0;
}
