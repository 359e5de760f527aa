#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>

#include "host.h"

unsigned stand_in::reset_connections() {
  unsigned resets = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    // The copy stays the same socket, also if the library closes its own meanwhile.
    const int socket = dup(std::stoi(entry.path().filename()));
    sockaddr_storage peer;
    socklen_t length = sizeof peer;
    const bool is_connected = getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &length) == 0;
    const sockaddr nowhere{AF_UNSPEC, {}};
    if (is_connected && peer.ss_family != AF_UNIX) resets += connect(socket, &nowhere, sizeof nowhere) == 0;
    close(socket);
  }
  return resets;
}
