// Tests a ConnectX queue in the way that kernels will use it, with the device header's own code.
#include "queue.cuh"

using namespace genever;

// `Probe` in src/probe.rs.
struct Probe {
  genever_device device;
  detail::SendQueue* queue;
  u64 source, landing, counter, addend;
  u32 bytes, local_key, remote_key, sink_key;
};

// Posts a write and then an add to an unused queue, and waits for neither.
extern "C" __global__ void genever_probe(const __grid_constant__ Probe probe) {
  const detail::Poster poster{probe.device, probe.queue, 0};
  u64 first;
  if (!poster.reserve(2, first)) return;
  poster.transfer(first, mlx5::kWrite, {probe.landing, probe.remote_key}, {probe.source, probe.local_key}, probe.bytes);
  if (!poster.ring(first, first + 1)) return;
  poster.add(first + 1, {probe.counter, probe.remote_key}, probe.addend, probe.sink_key);
  poster.ring(first + 1, first + 2);
}
