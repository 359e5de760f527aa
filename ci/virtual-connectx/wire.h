// The cable. Each process is a node with up to eight ports, and listens on an abstract Unix socket.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <string>

namespace connectx {

constexpr unsigned kPortsPerNode = 8, kMaxPacket = 256 << 10;

// A request is one piece of a message. Its response repeats the header.
struct Header {
  uint32_t payload;  // bytes that follow
  bool response, roce;
  uint8_t opcode, syndrome, rnr_retries;
  uint16_t from_port, to_port;
  uint32_t from_qp, to_qp, psn, mtu, ece, rkey, immediate, size;
  uint64_t work, address, length, offset, operand, compare;
  uint64_t patience_ns;  // how long the requester would go on retrying
};

inline uint32_t psn_after(const Header& packet) {
  return (packet.psn + std::max(1u, (packet.size + packet.mtu - 1) / packet.mtu)) & 0xffffff;
}

struct Packet {
  Header header;
  std::string payload;
  std::chrono::steady_clock::time_point arrived;
};

uint16_t own_node();
// Queues a packet for `node`, and returns where to put its payload, or null if nobody is there.
char* send_to(uint16_t node, const Header& header);
// Takes back the packet that was just queued.
void unsend(uint16_t node, const Header& header);

// For the NIC's thread: hands over what has arrived, sends what is queued, and sleeps without the lock.
bool receive_packets();
void flush_packets();
void await_packets(std::chrono::nanoseconds limit);
void wake_nic();

}  // namespace connectx
