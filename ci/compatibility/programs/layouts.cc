// Prints the layouts and values that the headers compile into a user's program.
//
// The words in quotes are those of the releases' records. If a name in `detail` changes, which is no
// API, change the expression and keep the words.
#include <cstddef>
#include <cstdio>
#include <genever.cuh>

using namespace genever::detail;

#define SIZE(words, type) printf("%s has %zu bytes, aligned to %zu\n", words, sizeof(type), alignof(type))
#define FIELD(words, type, field) \
  printf("%s has %zu bytes at offset %zu\n", words, sizeof(static_cast<type*>(nullptr)->field), offsetof(type, field))
#define VALUE(words, value) printf("%s is %d\n", words, int(value))

#define PUBLIC_FIELD(type, field) FIELD(#type "." #field, type, field)
#define PUBLIC_VALUE(name) VALUE(#name, name)

int main() {
  SIZE("genever_device", genever_device);
  PUBLIC_FIELD(genever_device, queues);
  PUBLIC_FIELD(genever_device, status);
  PUBLIC_FIELD(genever_device, timeout_ns);
  PUBLIC_FIELD(genever_device, contexts);
  PUBLIC_FIELD(genever_device, signals);
  PUBLIC_FIELD(genever_device, rank);
  PUBLIC_FIELD(genever_device, ranks);

  SIZE("genever_device_window", genever_device_window);
  PUBLIC_FIELD(genever_device_window, remote_keys);
  PUBLIC_FIELD(genever_device_window, local_key);

  SIZE("genever_result", genever_result);
  PUBLIC_VALUE(GENEVER_SUCCESS);
  PUBLIC_VALUE(GENEVER_CUDA_ERROR);
  PUBLIC_VALUE(GENEVER_SYSTEM_ERROR);
  PUBLIC_VALUE(GENEVER_INTERNAL_ERROR);
  PUBLIC_VALUE(GENEVER_INVALID_USAGE);
  PUBLIC_VALUE(GENEVER_REMOTE_ERROR);

  // The other fields of a queue and a context are NCCL's, and ci/check-layouts holds them.
  SIZE("a send queue", SendQueue);
  SIZE("a context", Context);
  FIELD("a send queue's doorbell mode", SendQueue, way);
  FIELD("a send queue's BlueFlame size", SendQueue, half_bytes);
  FIELD("a send queue's BlueFlame state", SendQueue, register_state);
  FIELD("a send queue's counters", SendQueue, tally);
  VALUE("the number of the barrier's signals", kBarrierSignals);

  VALUE("doorbell mode: engine", kEngine);
  VALUE("doorbell mode: record", kRecord);
  VALUE("doorbell mode: no record", kRecordless);
  VALUE("doorbell mode: BlueFlame", kBlueFlame);
  VALUE("doorbell mode: CPU", kAssisted);
  VALUE("doorbell mode: direct", kDirect);

  VALUE("status: signal timed out", kSignalTimedOut);
  VALUE("status: queue timed out", kQueueTimedOut);
  VALUE("status: queue failed", kQueueFailed);
  VALUE("status: barrier timed out", kBarrierTimedOut);
  VALUE("status: no such peer", kNoSuchPeer);
  VALUE("status: no such signal", kNoSuchSignal);
  VALUE("status: too long", kTooLong);
}
