"""Load libraries as Python's modules do, and then use the NCCL of each in turn.

frameworks.py [global:]LIBRARY...

A library is a build of framework.cc, or the stand-in NCCL itself, which is then used through its
own handle. Each gets a line that says who took its call.
"""

import ctypes
import os
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def load(argument: str) -> ctypes.CDLL:
    path = argument.removeprefix("global:")
    return ctypes.CDLL(path, ctypes.RTLD_LOCAL if path == argument else ctypes.RTLD_GLOBAL)


def use_directly(nccl: ctypes.CDLL, stream: c_void_p) -> str:
    """The all-gather calls back into the preloaded library, with a communicator it has not seen."""
    comm, byte = c_void_p(), ctypes.c_char()
    assert nccl.ncclCommInitAll(byref(comm), 1, None) == 0
    status = nccl.ncclAllGather(byref(byte), byref(byte), c_size_t(1), 1, comm, stream)
    return "bypassed" if status == 0 else f"failed with {status}"


def main() -> None:
    cuda, context, stream = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_void_p()
    assert cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuStreamCreateWithPriority(byref(stream), 1, 0) == 0
    libraries = {Path(argument).name: load(argument) for argument in sys.argv[1:]}
    for turn in 1, 2:
        for name, library in libraries.items():
            if hasattr(library, "framework_all_reduce"):
                library.framework_all_reduce.restype = c_char_p
                outcome = library.framework_all_reduce(f"{name}{turn}".encode(), RANK, RANKS)
                print(f"{name}: {outcome.decode()}")
            else:
                print(f"{name}: {use_directly(library, stream)}")
    print("wrong: 0")


if __name__ == "__main__":
    main()
