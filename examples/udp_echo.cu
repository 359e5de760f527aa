// A kernel sends each UDP datagram back to its sender, until the standard input ends.
//
//   udp_echo 127.0.0.1:5000
#include <genever.cuh>

#include "job.h"

using namespace genever;

// Each block serves one queue, and each of its warps sends one datagram at a time.
__global__ void echo(genever_port_device port) {
  const PortQueue queue(port, blockIdx.x);
  PortBatch batch;
  while (queue.receive(Block{}, batch, /*least=*/1, /*most=*/64, /*timeout_ns=*/1000000)) {
    for (u32 index = threadIdx.x / kWarp; index < batch.size(); index += blockDim.x / kWarp) {
      const PortPacket& packet = batch[index];
      // If a send fails, so does the next receive.
      if (!packet.is_truncated()) queue.send(Warp{}, packet.peer, packet.data(), packet.length);
    }
    queue.release(Block{}, batch);
  }
}

int main(int count, char** arguments) {
  if (count != 2) quit("give the address to bind, such as 127.0.0.1:5000");
  genever_port_options options{};
  options.address = arguments[1];
  options.queues = 2;
  options.send_slots = 256;
  genever_port* port;
  genever_port_device device;
  unsigned number;
  check(cudaSetDevice(0));
  check(genever_port_open(&options, &port));
  check(genever_port_get_device(port, &device));
  check(genever_port_get_number(port, &number));

  launch(echo, device.queues, 4 * kWarp, device);
  printf("listening on port %u\n", number);
  fflush(stdout);
  while (getchar() != EOF) continue;
  check(genever_port_abort(port));
  check(cudaDeviceSynchronize());
  check(genever_port_check(port));

  genever_port_counts counts;
  check(genever_port_get_counts(port, &counts));
  printf("received %llu, truncated %llu, dropped %llu\n", counts.received, counts.truncated,
         counts.dropped_ring + counts.dropped_socket);
  check(genever_port_close(port));
}
