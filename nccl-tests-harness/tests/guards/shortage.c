// Preloaded, this fails one of the calls through which a process gets threads, memory and sockets.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stddef.h>

// The call that takes this from 1 to 0 fails.
_Atomic int calls_until_failure;

#define WRAP(type, name, failure, code, parameters, arguments)                  \
  type name parameters {                                                        \
    if (calls_until_failure > 0 && --calls_until_failure == 0) {                \
      errno = code;                                                             \
      return failure;                                                           \
    }                                                                           \
    return ((type(*) parameters)dlsym(RTLD_NEXT, #name))arguments;              \
  }

WRAP(int, pthread_create, EAGAIN, EAGAIN, (void* a, void* b, void* c, void* d), (a, b, c, d))
WRAP(void*, mmap64, (void*)-1, ENOMEM, (void* a, size_t b, int c, int d, int e, long f), (a, b, c, d, e, f))
WRAP(int, socket, -1, ENOBUFS, (int a, int b, int c), (a, b, c))
WRAP(int, bind, -1, EADDRNOTAVAIL, (int a, void* b, unsigned c), (a, b, c))
WRAP(int, listen, -1, EADDRINUSE, (int a, int b), (a, b))
WRAP(int, connect, -1, EADDRNOTAVAIL, (int a, void* b, unsigned c), (a, b, c))
