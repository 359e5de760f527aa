"""Start the plugin's three tables as NCCL does, and print how many devices each offers.

init_tables.py LIBRARY [--on-gpu] [--without-net]
"""

import ctypes
import sys
from ctypes import CFUNCTYPE, byref, c_int, c_size_t, c_void_p

TABLES = {"net": "ncclNetPlugin_v12", "RMA": "ncclRmaPlugin_v14", "GIN": "ncclGinPlugin_v14"}


def devices(library: ctypes.CDLL, symbol: str) -> int:
    """Every table starts with its name, `init` and `devices`. One whose `init` fails has none."""
    _, init, count_devices = (c_size_t * 3).in_dll(library, symbol)
    context, count = c_void_p(), c_int()
    if CFUNCTYPE(c_int, *[c_void_p] * 5)(init)(byref(context), 1, None, None, None) == 0:
        assert CFUNCTYPE(c_int, c_void_p)(count_devices)(byref(count)) == 0
    return count.value


def main() -> None:
    if "--on-gpu" in sys.argv:
        cuda, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
        assert cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
        assert cuda.cuCtxSetCurrent(context) == 0
    library = ctypes.CDLL(sys.argv[1])
    names = [name for name in TABLES if name != "net" or "--without-net" not in sys.argv]
    print(", ".join(f"{name} {devices(library, TABLES[name])}" for name in names))


if __name__ == "__main__":
    main()
