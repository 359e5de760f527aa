"""Use Genever in NCCL's place as vLLM and SGLang do: through a handle to the file that a setting
names, in which all functions are looked up at once. Each of two or more ranks runs this.

With `after-nccl`, NCCL is loaded first, as PyTorch would. Otherwise Genever must load it.
"""

import ctypes
import os
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

# What the `pynccl_wrapper.py` of vLLM and of SGLang look up, in old and new releases.
NAMES = (
    *("GetErrorString", "GetVersion", "GetUniqueId", "GroupStart", "GroupEnd"),
    *("CommInitRank", "CommInitRankConfig", "CommDestroy", "CommAbort", "CommGetAsyncError"),
    *("CommWindowRegister", "CommWindowDeregister", "CommQueryProperties"),
    *("CommSuspend", "CommResume"),
    *("AllReduce", "Reduce", "AllGather", "ReduceScatter", "Broadcast", "Send", "Recv"),
)
INT32, SUM, INVALID_ARGUMENT, COUNT = 2, 0, 4, 1000

if sys.argv[1:] == ["after-nccl"]:
    ctypes.CDLL("libnccl.so.2")
else:
    assert "/libnccl.so.2" not in Path("/proc/self/maps").read_text(), "NCCL is loaded already"
LIBRARY = ctypes.CDLL(os.environ["VLLM_NCCL_SO_PATH"])
FUNCTIONS = {name: getattr(LIBRARY, f"nccl{name}") for name in NAMES}
FUNCTIONS["GetErrorString"].restype = c_char_p


def call(name: str, *arguments: object) -> None:
    status = FUNCTIONS[name](*arguments)
    assert status == 0, f"nccl{name}: {FUNCTIONS['GetErrorString'](status)}"


def main() -> None:
    version, real_version = c_int(), c_int()
    call("GetVersion", byref(version))
    # This module loads NCCL, so it comes only after the first call.
    from raw_nccl import NCCL, RANK, RANKS, UniqueId, cuda, made_by, new_stream, select_gpu, share

    assert NCCL.pncclGetVersion(byref(real_version)) == 0 and version.value == real_version.value
    assert FUNCTIONS["GetErrorString"](INVALID_ARGUMENT).startswith(b"invalid argument")

    select_gpu()
    name, comm, stream = UniqueId(), c_void_p(), new_stream()
    if RANK == 0:
        call("GetUniqueId", byref(name))
    name = UniqueId.from_buffer_copy(share("id", bytes(name))[0])
    call("CommInitRank", byref(comm), RANKS, name, RANK)

    count, size = c_size_t(COUNT), c_size_t(4 * COUNT)
    mine, summed, received = (made_by(cuda, "cuMemAlloc_v2", size) for _ in range(3))
    after, before = (RANK + 1) % RANKS, (RANK - 1) % RANKS
    cuda("cuMemsetD32Async", mine, 1 << RANK, count, stream)
    call("AllReduce", mine, summed, count, INT32, SUM, comm, stream)
    call("GroupStart")
    call("Send", mine, count, INT32, after, comm, stream)
    call("Recv", received, count, INT32, before, comm, stream)
    call("GroupEnd")

    wrong = 0
    for address, expected in (summed, (1 << RANKS) - 1), (received, 1 << before):
        values = (c_int * COUNT)()
        cuda("cuMemcpyDtoHAsync_v2", values, address, size, stream)
        cuda("cuStreamSynchronize", stream)
        wrong += sum(value != expected for value in values)
    call("CommDestroy", comm)
    print(f"wrong: {wrong}")


if __name__ == "__main__":
    main()
