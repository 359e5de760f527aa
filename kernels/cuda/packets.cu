// The kernels of `genever bench packets`. `src/port/traffic.rs` explains the fields.
#include "genever.cuh"

using namespace genever;

struct PacketCheck {
  genever_port_device port;
  u64* totals;
  u64 step;
  u32 bytes, unused;
};

constexpr u32 kBatch = 256;
constexpr u64 kTimeoutNs = 1000000;

// Returns true if the bytes that this lane looks at are right. Word `k` must be the first word plus `k` steps.
__device__ bool is_right(const PacketCheck& check, const PortPacket& packet) {
  if (packet.length != check.bytes || packet.is_truncated()) return false;
  const u64* words = reinterpret_cast<const u64*>(packet.data());
  const u32 whole = check.bytes / 8, rest = check.bytes % 8;
  const u64 tag = words[0];
  u64 difference = 0;
  for (u32 at = Warp{}.rank(); at < whole; at += kWarp) difference |= words[at] ^ (tag + at * check.step);
  if (rest) difference |= (words[whole] ^ (tag + whole * check.step)) << (64 - 8 * rest);
  return difference == 0;
}

// Checks every byte of every packet until the port is aborted. Blocks share the queues, and each warp takes one
// packet at a time.
extern "C" __global__ void genever_check_packets(const PacketCheck check) {
  const PortQueue queue(check.port, blockIdx.x % check.port.queues);
  u64 packets = 0, wrong = 0, tags = 0;
  for (PortBatch batch; queue.receive(Block{}, batch, 1, kBatch, kTimeoutNs); queue.release(Block{}, batch)) {
    for (u32 index = threadIdx.x / kWarp; index < batch.size(); index += blockDim.x / kWarp) {
      packets++;
      wrong += !Warp{}.all(is_right(check, batch[index]));
      tags += *reinterpret_cast<const u64*>(batch[index].data());
    }
  }
  if (Warp{}.rank() != 0) return;
  atomicAdd(check.totals, packets);
  atomicAdd(check.totals + 1, wrong);
  atomicAdd(check.totals + 2, tags);
}

// Sends each packet back until the port is aborted. It is launched with one warp for each queue.
extern "C" __global__ void genever_echo_packets(const genever_port_device port) {
  const PortQueue queue(port, blockIdx.x);
  for (PortBatch batch; queue.receive(Warp{}, batch, 1, kBatch, kTimeoutNs); queue.release(Warp{}, batch)) {
    for (u32 index = 0; index < batch.size(); index++)
      if (!queue.send(Warp{}, batch[index].peer, batch[index].data(), batch[index].length)) return;
  }
}
