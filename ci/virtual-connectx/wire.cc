#include "wire.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>

#include "objects.h"

namespace connectx {
namespace {

constexpr unsigned kNodes = 4095;

// One direction between two nodes.
struct Cable {
  int socket;
  std::string bytes = "";
  size_t done = 0;
};

struct Wire {
  uint16_t node;
  int listener, waker = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  std::map<uint16_t, Cable> outgoing;
  std::vector<Cable> incoming;
  std::set<uint16_t> hung_up;
};

int attach(int (*how)(int, const sockaddr*, socklen_t), uint16_t node) {
  sockaddr_un name{AF_UNIX};
  snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "virtual-connectx-%u-%u", geteuid(), node);
  const int made = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), room = 4 << 20;
  setsockopt(made, SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
  return how(made, reinterpret_cast<sockaddr*>(&name), sizeof name) ? close(made), -1 : made;
}

Wire& wire() {
  static Wire& made = *[] {
    Wire* wire = new Wire;
    for (unsigned tried = 0; tried < kNodes; tried++) {
      wire->node = (getpid() + tried) % kNodes + 1;
      if ((wire->listener = attach(bind, wire->node)) >= 0 && ::listen(wire->listener, 1024) == 0) return wire;
    }
    perror("virtual ConnectX: listening on an abstract Unix socket");
    abort();
  }();
  return made;
}

// A packet can write to registered memory, and an abstract socket has no permissions.
bool is_ours(int socket) {
  ucred peer;
  socklen_t size = sizeof peer;
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

// Hands over the whole packets among what one read brings. Returns what recv returned.
ssize_t read_cable(Cable& cable) {
  static char buffer[4 * kMaxPacket];
  const ssize_t got = recv(cable.socket, buffer, sizeof buffer, MSG_DONTWAIT);
  if (got <= 0) return got < 0 && errno == EAGAIN ? -1 : 0;
  cable.bytes.append(buffer, got);
  size_t done = 0;
  for (Header header; cable.bytes.size() - done >= sizeof header; done += sizeof header + header.payload) {
    memcpy(&header, &cable.bytes[done], sizeof header);
    if (cable.bytes.size() - done - sizeof header < header.payload) break;
    Packet packet{header, cable.bytes.substr(done + sizeof header, header.payload), Clock::now()};
    header.response ? take_response(packet) : take_request(std::move(packet));
  }
  cable.bytes.erase(0, done);
  return got;
}

}  // namespace

uint16_t own_node() { return wire().node; }

char* send_to(uint16_t node, const Header& header) {
  auto found = wire().outgoing.find(node);
  if (found == wire().outgoing.end()) {
    const int socket = attach(connect, node);
    if (socket < 0) return nullptr;
    found = wire().outgoing.emplace(node, Cable{socket}).first;
  }
  std::string& bytes = found->second.bytes;
  bytes.append(reinterpret_cast<const char*>(&header), sizeof header).append(header.payload, 0);
  return bytes.data() + bytes.size() - header.payload;
}

void unsend(uint16_t node, const Header& header) {
  std::string& bytes = wire().outgoing.at(node).bytes;
  bytes.resize(bytes.size() - sizeof header - header.payload);
}

bool receive_packets() {
  Wire& all = wire();
  for (int socket; (socket = accept4(all.listener, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;)
    is_ours(socket) ? all.incoming.push_back({socket}) : void(close(socket));
  bool busy = false;
  for (auto cable = all.incoming.begin(); cable != all.incoming.end();) {
    const ssize_t got = read_cable(*cable);
    busy |= got >= 0;
    cable = got ? cable + 1 : (close(cable->socket), all.incoming.erase(cable));
  }
  // A node is lost only when its last responses have been read.
  if (busy) return true;
  for (const uint16_t node : std::exchange(all.hung_up, {})) {
    close(all.outgoing.at(node).socket);
    all.outgoing.erase(node);
    lose_node(node);
  }
  return false;
}

void flush_packets() {
  for (auto& [node, cable] : wire().outgoing) {
    if (cable.bytes.empty()) continue;
    const ssize_t sent = send(cable.socket, &cable.bytes[cable.done], cable.bytes.size() - cable.done, MSG_NOSIGNAL);
    if (sent > 0) cable.done += sent;
    if (cable.done >= cable.bytes.size() / 2) cable.bytes.erase(0, std::exchange(cable.done, 0));
  }
}

void await_packets(std::chrono::nanoseconds limit) {
  Wire& all = wire();
  std::vector<pollfd> sockets;
  std::vector<uint16_t> nodes;
  for (const auto& [node, cable] : all.outgoing) {
    sockets.push_back({cable.socket, short(cable.bytes.empty() ? POLLIN : POLLIN | POLLOUT)});
    nodes.push_back(node);
  }
  for (const Cable& cable : all.incoming) sockets.push_back({cable.socket, POLLIN});
  sockets.push_back({all.listener, POLLIN});
  sockets.push_back({all.waker, POLLIN});
  const timespec time{limit.count() / 1'000'000'000, limit.count() % 1'000'000'000};
  big_lock().unlock();
  ppoll(sockets.data(), sockets.size(), &time, nullptr);
  eventfd_t ignored;
  if (sockets.back().revents) eventfd_read(all.waker, &ignored);
  big_lock().lock();
  // Nothing is ever sent the other way, so input is the end.
  for (size_t i = 0; i < nodes.size(); i++)
    if (sockets[i].revents & ~POLLOUT) all.hung_up.insert(nodes[i]);
}

void wake_nic() { eventfd_write(wire().waker, 1); }

}  // namespace connectx
