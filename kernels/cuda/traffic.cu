// The traffic that `genever bench` measures between two ranks. `src/traffic.rs` explains the fields.
#include "genever.cuh"

using namespace genever;

struct Traffic {
  genever_device device;
  const genever_device_window* window;
  u64 target, bytes, rounds, signalled;
  u32 peer, leads, width, unused;
};

static_assert(sizeof(Traffic) == 96, "");

// Runs round trips of a put with a signal. It is launched with one thread.
extern "C" __global__ void genever_ping_pong(const Traffic traffic) {
  const Channel channel(traffic.device, 0);
  const Place to{traffic.window, traffic.target}, from{traffic.window, 0};
  for (u64 round = traffic.signalled + 1; round <= traffic.signalled + traffic.rounds; round++) {
    if (!traffic.leads && !channel.wait(Thread{}, 0, round)) return;
    if (!channel.put_signal(Thread{}, traffic.peer, to, from, traffic.bytes, 0)) return;
    if (traffic.leads && !channel.wait(Thread{}, 0, round)) return;
  }
  channel.flush(Thread{}, traffic.peer);
}

// Streams puts, with one warp for each context. No two of 32 consecutive puts have the same target, so the
// engine cannot skip any as overwritten.
extern "C" __global__ void genever_stream(const Traffic traffic) {
  const Channel channel(traffic.device, blockIdx.x);
  const u64 slot = (blockIdx.x * traffic.width + threadIdx.x) * traffic.bytes;
  const u64 bytes = threadIdx.x < traffic.width ? traffic.bytes : 0;
  for (u64 round = 0; round < traffic.rounds; round++) {
    if (!channel.put_each(Warp{}, traffic.peer, {traffic.window, traffic.target + slot}, {traffic.window, slot}, bytes)) return;
    if (traffic.width < kWarp && !channel.flush(Warp{}, traffic.peer)) return;
  }
  channel.flush(Warp{}, traffic.peer);
}
