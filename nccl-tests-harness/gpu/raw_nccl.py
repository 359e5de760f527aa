"""NCCL and the CUDA driver through ctypes, so that programs also run on the stand-ins under ci/."""

import ctypes
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FOLDER = Path(os.environ["HARNESS_FOLDER"])
IN_PROGRESS = 7

CUDA = ctypes.CDLL("libcuda.so.1")
# Locally, as PyTorch loads it. What the preloaded library exports comes first.
NCCL, PRELOADED = ctypes.CDLL("libnccl.so.2"), ctypes.CDLL(None)


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    """ncclConfig_t as NCCL 2.27 has it."""

    _fields_ = (
        *(("size", c_size_t), ("magic", c_uint), ("version", c_uint)),
        *((name, c_int) for name in ("blocking", "cgaClusterSize", "minCTAs", "maxCTAs")),
        *(("netName", c_void_p), ("splitShare", c_int), ("trafficClass", c_int)),
        ("commName", c_void_p),
        *((name, c_int) for name in ("collnetEnable", "CTAPolicy", "shrinkShare", "nvlsCTAs")),
    )


def config(blocking: bool, **fields: int) -> Any:
    undefined = {field[0]: -(2**31) for field in Config._fields_ if field[1] is c_int}
    values = undefined | {"blocking": int(blocking)} | fields
    return byref(Config(ctypes.sizeof(Config), 0xCAFEBEEF, 22700, **values))


def cuda(name: str, *arguments: object) -> None:
    status = getattr(CUDA, name)(*arguments)
    assert status == 0, f"{name} returned {status}"


def try_nccl(name: str, *arguments: object) -> int:
    return int((getattr(PRELOADED, name, None) or getattr(NCCL, name))(*arguments))


def nccl(name: str, *arguments: object) -> None:
    status = try_nccl(name, *arguments)
    assert status in (0, IN_PROGRESS), f"{name} returned {status}"


@contextmanager
def group() -> Iterator[None]:
    nccl("ncclGroupStart")
    yield
    nccl("ncclGroupEnd")


def until(condition: Callable[[], object], pause: float = 0.002) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the wait took too long"
        time.sleep(pause)


def share(name: str, data: bytes) -> list[bytes]:
    """Wait for all ranks, and return what each gave."""
    (FOLDER / f"{name}-{RANK}.new").write_bytes(data)
    (FOLDER / f"{name}-{RANK}.new").rename(FOLDER / f"{name}-{RANK}")
    files = [FOLDER / f"{name}-{rank}" for rank in range(RANKS)]
    until(lambda: all(file.exists() for file in files))
    return [file.read_bytes() for file in files]


def unique_id(name: str, to_grow: c_void_p | None = None) -> UniqueId:
    made = UniqueId()
    if RANK == 0 and to_grow:
        nccl("ncclCommGetUniqueId", to_grow, byref(made))
    elif RANK == 0:
        nccl("ncclGetUniqueId", byref(made))
    return UniqueId.from_buffer_copy(share(name, bytes(made))[0])


def made_by(call: Callable[..., None], name: str, *arguments: object) -> c_void_p:
    """Return the handle that a function writes to its first argument."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def connect(name: str, **fields: int) -> c_void_p:
    """Make a blocking communicator, with these fields of its configuration."""
    if fields:
        arguments = (RANKS, unique_id(name), RANK, config(True, **fields))
        return made_by(nccl, "ncclCommInitRankConfig", *arguments)
    return made_by(nccl, "ncclCommInitRank", RANKS, unique_id(name), RANK)


def state(comm: c_void_p) -> int:
    result = c_int()
    nccl("ncclCommGetAsyncError", comm, byref(result))
    return result.value


def settle(comm: c_void_p) -> None:
    until(lambda: state(comm) != IN_PROGRESS)
    assert state(comm) == 0


def new_stream() -> c_void_p:
    return made_by(cuda, "cuStreamCreateWithPriority", 1, 0)


def select_gpu() -> None:
    cuda("cuInit", 0)
    cuda("cuCtxSetCurrent", made_by(cuda, "cuDevicePrimaryCtxRetain", 0))
