// Every operation of a packet port, by each kind of team, against an ordinary socket on loopback.
//
//   packets        the operations and their failures
//   packets held   an echo whose blocks hold every SM, while another thread blocks the context in cudaFree
#include <arpa/inet.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <genever.cuh>
#include <vector>

#include "../../../examples/job.h"

using namespace genever;

constexpr u32 kSlots = 32, kMaxBytes = 1000, kBurst = 24;
constexpr u64 kForever = ~0ull, kDeadlineNs = 20000000;

unsigned wrong;

#define EXPECT(condition) ((condition) || (wrong++, fprintf(stderr, "line %d: not %s\n", __LINE__, #condition)))

u64 real_time_ns() { return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

struct Port {
  genever_port* port;
  genever_port_device device;
  unsigned number;

  Port(unsigned max_bytes, unsigned send_slots) {
    genever_port_options options{};
    options.address = "127.0.0.1:0";
    options.slots = kSlots;
    options.max_bytes = max_bytes;
    options.send_slots = send_slots;
    options.socket_bytes = 200000;
    check(genever_port_open(&options, &port));
    check(genever_port_get_device(port, &device));
    check(genever_port_get_number(port, &number));
  }

  ~Port() { check(genever_port_close(port)); }

  template <typename Condition>
  genever_port_counts counts_once(Condition condition) const {
    for (unsigned tries = 0; tries < 300000; tries++, usleep(100)) {
      genever_port_counts counts;
      check(genever_port_get_counts(port, &counts));
      if (condition(counts)) return counts;
    }
    quit("a port's counts have not moved in time");
  }

  void stop() const {
    check(genever_port_abort(port));
    check(cudaDeviceSynchronize());
    check(genever_port_check(port));
  }
};

class Client {
 public:
  u16 number;

  Client() {
    sockaddr_in own = loopback(0);
    socklen_t length = sizeof(own);
    const timeval timeout{30, 0};
    sockaddr* name = reinterpret_cast<sockaddr*>(&own);
    if (bind(socket_, name, length) || getsockname(socket_, name, &length) ||
        setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)))
      quit("there is no socket for the client");
    number = ntohs(own.sin_port);
  }

  ~Client() { close(socket_); }

  void send(const Port& port, const std::vector<u8>& bytes) const {
    const sockaddr_in to = loopback(port.number);
    if (sendto(socket_, bytes.data(), bytes.size(), 0, reinterpret_cast<const sockaddr*>(&to), sizeof(to)) < 0) quit("sendto failed");
  }

  size_t receive(void* bytes, size_t room) const {
    const ssize_t length = recv(socket_, bytes, room, MSG_TRUNC);
    if (length < 0) quit("no answer has come");
    return length;
  }

 private:
  static sockaddr_in loopback(u16 port) { return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}}; }

  const int socket_ = socket(AF_INET, SOCK_DGRAM, 0);
};

std::vector<u8> datagram(u32 length) {
  std::vector<u8> bytes(length);
  for (u32 at = 0; at < length; at++) bytes[at] = (at * 31 + length * 7) % 251;
  return bytes;
}

// Answers each packet of `in` through `out` with its slot, less the first `skip` bytes. All teams share both queues.
template <typename Team>
__global__ void reflect(genever_port_device in, genever_port_device out, u32 skip) {
  const PortQueue from(in, 0), to(out, 0);
  for (PortBatch batch; from.receive(Team{}, batch, 1, 5, kForever); from.release(Team{}, batch)) {
    for (u32 index = 0; index < batch.size(); index++) {
      const PortPacket& packet = batch[index];
      const u8* slot = reinterpret_cast<const u8*>(&packet);
      if (!to.send(Team{}, packet.peer, slot + skip, sizeof(packet) + packet.length - skip)) return;
    }
  }
}

// Sends bursts that wrap both rings, with lengths from 0 to above a slot's, and checks each answer.
void check_reflections(const Port& in, const Port& out, u32 skip, u32 bursts) {
  const Client client;
  const u8 loopback[16] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0, 0, 1};
  u64 truncated = 0;
  for (u32 burst = 0; burst < bursts; burst++) {
    const u64 start = real_time_ns();
    std::vector<u32> lengths;
    for (u32 index = 0; index < kBurst; index++) {
      lengths.push_back(index * 50 + burst % 50);
      truncated += lengths.back() > kMaxBytes;
      client.send(in, datagram(lengths.back()));
    }
    while (!lengths.empty()) {
      struct {
        PortPacket packet;
        u8 bytes[kMaxBytes];
      } answer{};
      const PortPacket& packet = answer.packet;
      const size_t length = skip + client.receive(reinterpret_cast<u8*>(&answer) + skip, sizeof(answer) - skip);
      const auto request = std::find(lengths.begin(), lengths.end(), packet.full_length);
      if (request == lengths.end()) quit("an answer has come twice, or to no request");
      const u32 kept = std::min(*request, kMaxBytes);
      EXPECT(packet.length == kept && length == sizeof(packet) + kept);
      EXPECT(std::equal(answer.bytes, answer.bytes + kept, datagram(*request).begin()));
      EXPECT(memcmp(packet.peer.bytes, loopback, 16) == 0 && packet.peer.port == client.number);
      EXPECT(start <= packet.arrival_ns && packet.arrival_ns <= real_time_ns());
      lengths.erase(request);
    }
    in.counts_once([&](auto& counts) { return counts.released == (burst + 1) * kBurst; });
  }
  EXPECT(in.counts_once([](auto&) { return true; }).truncated == truncated);
  EXPECT(out.counts_once([&](auto& counts) { return counts.sent >= bursts * kBurst; }).sent == bursts * kBurst);
}

template <typename Team>
void check_team(unsigned blocks, unsigned threads) {
  // The second source is not aligned.
  for (u32 skip : {0, 3}) {
    const Port in(kMaxBytes, 0), out(2 * kMaxBytes, 4);
    launch(reflect<Team>, blocks, threads, in.device, out.device, skip);
    check_reflections(in, out, skip, 4);
    in.stop();
  }
}

struct Batches {
  u64 sizes[3], first_lengths[2], waited_ns;
};

// Takes a full ring in two batches, and releases the earlier one only after a packet on `control`.
__global__ void take_batches(genever_port_device in, genever_port_device control, u16 client) {
  const PortQueue queue(in, 0), commands(control, 0);
  PortBatch by_count, by_deadline, empty, command;
  if (!queue.receive(Warp{}, by_count, 5, 5, kForever)) return;
  const u64 start = now_ns();
  if (!queue.receive(Warp{}, by_deadline, kSlots, kSlots, kDeadlineNs) || !queue.receive(Warp{}, empty, 1, 1, 0)) return;
  const Batches report{{by_count.size(), by_deadline.size(), empty.size()}, {by_count[0].length, by_deadline[0].length}, now_ns() - start};
  queue.release(Warp{}, empty);
  queue.release(Warp{}, by_deadline);
  if (threadIdx.x == 0) commands.send(Thread{}, PortAddress::ipv4(127, 0, 0, 1, client), &report, sizeof(report));
  if (commands.receive(Warp{}, command, 1, 1, kForever)) queue.release(Warp{}, by_count);
}

void check_batches() {
  const Port in(kMaxBytes, 0), control(kMaxBytes, 1);
  const Client client;
  for (u32 length = 1; length <= kSlots + 8; length++) client.send(in, datagram(length));
  EXPECT(in.counts_once([](auto& counts) { return counts.dropped_ring == 8; }).received == kSlots);

  launch(take_batches, 1, kWarp, in.device, control.device, client.number);
  Batches found{};
  EXPECT(client.receive(&found, sizeof(found)) == sizeof(found));
  EXPECT(found.sizes[0] == 5 && found.sizes[1] == kSlots - 5 && found.sizes[2] == 0);
  EXPECT(found.first_lengths[0] == 1 && found.first_lengths[1] == 6 && found.waited_ns >= kDeadlineNs);
  client.send(in, datagram(1));
  EXPECT(in.counts_once([](auto& counts) { return counts.dropped_ring == 9; }).released == 0);
  client.send(control, {});
  in.counts_once([](auto& counts) { return counts.released == kSlots; });
  in.stop();
}

// One thread fails, which must also end the other's wait.
__global__ void misuse(genever_port_device port, u32 queue, u32 length) {
  PortBatch batch;
  if (blockIdx.x == 0) PortQueue(port, 0).receive(Thread{}, batch, 1, 1, kForever);
  else PortQueue(port, queue).send(Thread{}, {}, nullptr, length);
}

void check_failure(u32 send_slots, u32 queue, u32 length, const char* message) {
  const Port port(kMaxBytes, send_slots);
  launch(misuse, 2, 1, port.device, queue, length);
  check(cudaDeviceSynchronize());
  EXPECT(genever_port_check(port.port) == GENEVER_INVALID_USAGE && strstr(genever_last_error(), message));
}

void check_held() {
#ifdef __CUDACC__
  const Port in(kMaxBytes, 0), out(2 * kMaxBytes, 4);
  int sms, shared_bytes;
  cudaFuncAttributes attributes;
  void* memory;
  check(cudaMalloc(&memory, 1 << 20));
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0));
  check(cudaFuncGetAttributes(&attributes, reflect<Block>));
  shared_bytes -= attributes.sharedSizeBytes;
  check(cudaFuncSetAttribute(reflect<Block>, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  // The blocks beyond the first of each SM cannot start.
  reflect<Block><<<2 * sms, 256, shared_bytes>>>(in.device, out.device, 0);
  check(cudaGetLastError());
  std::atomic<bool> is_freed{false};
  std::thread blocker([&] { check(cudaFree(memory)), is_freed = true; });
  usleep(200000);

  const u64 start = real_time_ns();
  check_reflections(in, out, 0, 200);
  printf("figure: %.0f us for a burst of %u\n", (real_time_ns() - start) / 200e3, kBurst);
  EXPECT(!is_freed);
  in.stop();
  blocker.join();
#else
  quit("only a real GPU has SMs to hold");
#endif
}

int main(int count, char** arguments) {
  check(cudaSetDevice(0));
  // An open port keeps the private context, which the others then share.
  const Port first(kMaxBytes, 0);
  if (count > 1 && strcmp(arguments[1], "held") == 0) {
    check_held();
  } else {
    check_team<Thread>(2, 3);
    check_team<Warp>(2, 2 * kWarp);
    check_team<Block>(2, 2 * kWarp);
    check_batches();
    check_failure(1, 1, 0, "there is no queue 1");
    check_failure(1, 0, kMaxBytes + 1, "a packet of 1001 bytes cannot be sent");
    check_failure(0, 0, 0, "opened with send_slots 0");
  }
  printf("wrong: %u\n", wrong);
  return wrong != 0;
}
