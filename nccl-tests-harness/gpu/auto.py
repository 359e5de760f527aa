"""What GENEVER_COLLECTIVES=auto does before and at a communicator's first collective.

The arguments name the scenarios. Those that end in `-on-nccl` need the real NCCL.
"""

import os
import struct
import subprocess
import sys
import time
from ctypes import byref, c_size_t, c_void_p

from raw_nccl import NCCL, RANK, RANKS, connect, cuda, group, made_by, nccl, select_gpu, share
from vectors import SUM, Vector, total

FLOAT32 = 7
AFTER, BEFORE = (RANK + 1) % RANKS, (RANK - 1) % RANKS


class Floats(Vector):
    def __init__(self, rank: int = RANK) -> None:
        super().__init__(self.bits(1 << rank), 200)

    @staticmethod
    def bits(value: float) -> int:
        return int(struct.unpack("i", struct.pack("f", value))[0])

    def arguments(self, comm: c_void_p) -> tuple[object, ...]:
        return (self.address, self.address, self.count, FLOAT32, SUM, comm, self.stream)

    def sum(self, comm: c_void_p) -> None:
        nccl("ncclAllReduce", *self.arguments(comm))

    def expect_sum(self, value: int = total()) -> None:
        self.expect(self.bits(value), self.stream)


def sum_on(comm: c_void_p) -> c_void_p:
    floats = Floats()
    floats.sum(comm)
    floats.expect_sum()
    return comm


def pass_around(comm: c_void_p, floats: Floats | None = None) -> None:
    """Send and receive in a group, with a sum in between if there are `floats`."""
    sent, received = Vector(RANK), Vector(-1)
    with group():
        sent.send(AFTER, comm, sent.stream)
        if floats:
            floats.sum(comm)
        received.receive(BEFORE, comm, sent.stream)
    received.expect(BEFORE, sent.stream)


def unused() -> None:
    comm = connect("pairs")
    pass_around(comm)
    nccl("ncclCommDestroy", comm)


def twice() -> None:
    """The second communicator's first collective is in a group."""
    first = sum_on(sum_on(connect("first")))
    if launcher := os.environ.get("HARNESS_GENEVER"):
        command = [launcher, "top", "--once", "--pid", str(os.getpid())]
        top = subprocess.check_output(command, text=True)
        print(*(f"top: {line}" for line in top.splitlines()), sep="\n")
    nccl("ncclCommDestroy", first)
    second, floats = connect("second"), Floats()
    pass_around(second, floats)
    floats.expect_sum()
    nccl("ncclCommDestroy", second)


def late() -> None:
    comm = connect("late")
    time.sleep(2 * RANK)
    nccl("ncclCommDestroy", sum_on(comm))


def one_thread() -> None:
    """Both ranks are on this GPU, which only the stand-in NCCL allows."""
    os.environ["STAND_IN_NCCL_MICROSECONDS"] = "20000"
    comms, vectors = (c_void_p * 2)(), [Floats(0), Floats(1)]
    nccl("ncclCommInitAll", comms, 2, None)
    with group():
        for comm, floats in zip(comms, vectors, strict=True):
            floats.sum(c_void_p(comm))
    for comm, floats in zip(comms, vectors, strict=True):
        floats.expect_sum(3)
        nccl("ncclCommDestroy", c_void_p(comm))


def passed_on() -> None:
    comm, floats = connect("passed-on"), Floats()
    NCCL.stand_in_nccl_expect(b"ncclAllReduce", *floats.arguments(comm))
    floats.sum(comm)
    assert not NCCL.stand_in_nccl_is_expecting()
    nccl("ncclCommDestroy", comm)


def captured_on_nccl() -> None:
    """The first call is captured, and its graph is replayed before and after the set-up."""
    comm, floats, graph = connect("captured"), Floats(), c_void_p()
    cuda("cuStreamBeginCapture_v2", floats.stream, 0)
    floats.sum(comm)
    cuda("cuStreamEndCapture", floats.stream, byref(graph))
    executable = made_by(cuda, "cuGraphInstantiateWithFlags", graph, c_size_t(0))
    for replay in range(2):
        cuda("cuGraphLaunch", executable, floats.stream)
        floats.expect_sum(total() * RANKS**replay)
        sum_on(comm)
    cuda("cuGraphExecDestroy", executable)
    cuda("cuGraphDestroy", graph)
    nccl("ncclCommDestroy", comm)


def pending_on_nccl() -> None:
    """Rank 0 has a receive pending while all make a communicator and first use it."""
    pairs, message, floats = connect("pending"), Vector(RANK), Floats()
    pass_around(pairs)
    if RANK == 0:
        message.receive(BEFORE, pairs, message.stream)
    comm = connect("meanwhile")
    floats.sum(comm)
    if AFTER == 0:
        message.send(0, pairs, message.stream)
    message.expect(BEFORE if RANK == 0 else RANK, message.stream)
    floats.expect_sum()
    for each in (pairs, comm):
        nccl("ncclCommDestroy", each)


def memory_on_nccl() -> None:
    def free_bytes(name: str) -> int:
        free = c_size_t()
        share(f"{name}-before", b"")
        cuda("cuMemGetInfo_v2", byref(free), byref(c_size_t()))
        share(f"{name}-after", b"")
        return free.value

    comms = [sum_on(connect("memory"))]
    before = free_bytes("one")
    comms += [sum_on(connect(f"memory{number}")) for number in range(16)]
    each = (before - free_bytes("all")) / 16 / RANKS / 2**20
    print(f"measured: each of 16 further communicators, MiB = {each}")
    for comm in comms:
        nccl("ncclCommDestroy", comm)


def main() -> None:
    select_gpu()
    for scenario in sys.argv[1:]:
        globals()[scenario.replace("-", "_")]()
    print("wrong: 0")


if __name__ == "__main__":
    main()
