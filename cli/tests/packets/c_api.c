/* Opens a port through the C API on host memory, and prints what each call says. */
#include <arpa/inet.h>
#include <genever.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

static void say(const char* what, genever_result result) {
  printf("%s: %d %s\n", what, result, result ? genever_last_error() : "");
  fflush(stdout);
}

int main(void) {
  genever_port_options frames = {.interface = "lo"}, named = {.address = "localhost:5000"};
  genever_port_options low = {.address = "127.0.0.1:7"}, unzeroed = {.address = "127.0.0.1:0", .reserved = {1}};
  genever_port_options options = {.address = "127.0.0.1:0", .slots = 2, .max_bytes = 4, .socket_bytes = 1000000000};
  genever_port* port;
  genever_port_device device;
  genever_port_counts counts = {0};
  unsigned number;
  say("null", genever_port_open(NULL, &port));
  say("frames", genever_port_open(&frames, &port));
  say("named", genever_port_open(&named, &port));
  say("low", genever_port_open(&low, &port));
  say("unzeroed", genever_port_open(&unzeroed, &port));
  say("open", genever_port_open(&options, &port));
  say("device", genever_port_get_device(port, &device));
  say("number", genever_port_get_number(port, &number));

  if (fork() == 0) {
    say("child check", genever_port_check(port));
    say("child close", genever_port_close(port));
    _exit(0);
  }
  wait(NULL);

  const struct sockaddr_in to = {AF_INET, htons(number), {htonl(INADDR_LOOPBACK)}, {0}};
  const int client = socket(AF_INET, SOCK_DGRAM, 0);
  for (size_t length = 3; length < 13; length += 2) sendto(client, "abcdefghijkl", length, 0, (const void*)&to, sizeof(to));
  for (int tries = 0; tries < 30000 && counts.dropped_ring < 3; tries++, usleep(1000)) genever_port_get_counts(port, &counts);
  printf("counts: %llu %llu %llu %llu\n", counts.received, counts.received_bytes, counts.truncated, counts.dropped_ring);
  say("abort", genever_port_abort(port));
  say("check", genever_port_check(port));
  say("close", genever_port_close(port));
  say("closed", genever_port_check(port));
  return 0;
}
