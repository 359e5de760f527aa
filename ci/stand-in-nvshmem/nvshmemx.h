// The stand-in has NVSHMEM's extensions in the one header.
#include "nvshmem.h"
