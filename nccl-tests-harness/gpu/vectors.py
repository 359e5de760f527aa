"""Buffers for the programs that call NCCL through `raw_nccl`."""

from collections.abc import Sequence
from ctypes import c_int, c_size_t, c_void_p

from raw_nccl import RANKS, cuda, made_by, nccl, new_stream

INT32, SUM = 2, 0


class Vector:
    """Equal 32-bit integers on the GPU."""

    def __init__(self, value: int = 0, count: int = 3001, for_window: bool = False) -> None:
        self.count, self.bytes, self.stream = c_size_t(count), c_size_t(4 * count), new_stream()
        allocator = (nccl, "ncclMemAlloc") if for_window else (cuda, "cuMemAlloc_v2")
        self.address = made_by(*allocator, self.bytes)
        self.fill(value, self.stream)
        cuda("cuStreamSynchronize", self.stream)

    def fill(self, value: int, stream: c_void_p) -> None:
        cuda("cuMemsetD32Async", self.address, value, self.count, stream)

    def expect(self, value: int, stream: c_void_p) -> None:
        values = (c_int * self.count.value)()
        cuda("cuMemcpyDtoHAsync_v2", values, self.address, self.bytes, stream)
        cuda("cuStreamSynchronize", stream)
        assert set(values) == {value}, f"{sorted(set(values))[:4]} instead of {value}"

    def sum_to(self, target: "Vector", comm: c_void_p, stream: c_void_p) -> None:
        nccl("ncclAllReduce", self.address, target.address, self.count, INT32, SUM, comm, stream)

    def send(self, peer: int, comm: c_void_p, stream: c_void_p) -> None:
        nccl("ncclSend", self.address, self.count, INT32, peer, comm, stream)

    def receive(self, peer: int, comm: c_void_p, stream: c_void_p) -> None:
        nccl("ncclRecv", self.address, self.count, INT32, peer, comm, stream)


def total(members: Sequence[int] = range(RANKS)) -> int:
    return sum(1 << rank for rank in members)
