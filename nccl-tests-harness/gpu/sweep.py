"""Call every collective on unaligned buffers that end where their allocations do, for memcheck."""

import struct
from ctypes import c_size_t, c_void_p, create_string_buffer

from raw_nccl import RANK, RANKS, connect, cuda, made_by, nccl, new_stream, select_gpu

# By ncclDataType_t. A bfloat16 is the upper half of a float.
FORMATS = "bBiIqQefdf"
BFLOAT16, FLOAT, SUM = 9, 7, 0


def pack(datatype: int, value: int) -> bytes:
    packed = struct.pack(FORMATS[datatype], value)
    return packed[2:] if datatype == BFLOAT16 else packed


def is_wrong(name: str, datatype: int, count: int, comm: c_void_p, stream: c_void_p) -> bool:
    parts = [pack(datatype, rank + 1) * count for rank in range(RANKS)]
    total = pack(datatype, RANKS * (RANKS + 1) // 2) * count
    given, expected, further = {
        "ncclAllReduce": (parts[RANK], total, [SUM]),
        "ncclReduceScatter": (parts[RANK] * RANKS, total, [SUM]),
        "ncclAllGather": (parts[RANK], b"".join(parts), []),
        "ncclAlltoAll": (parts[RANK] * RANKS, b"".join(parts), []),
        "ncclBroadcast": (parts[RANK], parts[1], [1]),
    }[name]
    shift = len(pack(datatype, 0)) * (count % 2)
    starts = [made_by(cuda, "cuMemAlloc_v2", c_size_t(shift + len(it))) for it in (given, expected)]
    source, target = (c_void_p((start.value or 0) + shift) for start in starts)
    got = create_string_buffer(len(expected))
    cuda("cuMemcpyHtoDAsync_v2", source, given, c_size_t(len(given)), stream)
    nccl(name, source, target, c_size_t(count), datatype, *further, comm, stream)
    cuda("cuMemcpyDtoHAsync_v2", got, target, c_size_t(len(expected)), stream)
    cuda("cuStreamSynchronize", stream)
    return got.raw != expected


def main() -> None:
    select_gpu()
    comm, stream = connect("sweep"), new_stream()
    others = ["ncclReduceScatter", "ncclAllGather", "ncclAlltoAll", "ncclBroadcast"]
    calls = [("ncclAllReduce", datatype, 1003) for datatype in range(len(FORMATS))]
    calls += [(name, FLOAT, count) for name in ["ncclAllReduce", *others] for count in (1, 300_002)]
    print(f"wrong: {sum(is_wrong(*call, comm, stream) for call in calls)}")
    nccl("ncclCommDestroy", comm)


if __name__ == "__main__":
    main()
