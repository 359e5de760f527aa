// Compiles only if our layouts are those of the NVSHMEM release whose headers are on the include path.
#include <cstddef>

#include "device_host_transport/nvshmem_common_ibgda.h"
#include "device_host_transport/nvshmem_common_transport.h"
#include "non_abi/nvshmem_version.h"

#ifdef HAS_TRANSPORT_HEADER
#include "internal/host_transport/transport.h"
#endif

#define SINCE(major, minor, patch) (NVSHMEM_VENDOR_MAJOR_VERSION * 100 + NVSHMEM_VENDOR_MINOR_VERSION >= major * 100 + minor)
#define FIELD(type, field, offset, width) static_assert(offsetof(type, field) == (offset) && sizeof(type{}.field) == (width));

#include "nvshmem.inc"
