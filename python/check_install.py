"""What ci/test-package asks of an installed package. It loads the plugin as NCCL does."""

import ctypes
import os
import sys
import types
from pathlib import Path


def table(name: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(name), "ncclNetPlugin_v11"))


def mapped(part: str) -> set[str]:
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[-1] for line in lines if part in line}


def passes_deep_ep() -> None:
    """DeepEP takes every mapped file with libnccl in its path for a copy of NCCL."""
    assert not mapped("libnccl"), mapped("libnccl")


def by_name() -> None:
    """The short name must lead to the one copy of the library."""
    address = table(f"libnccl-net-{os.environ['NCCL_NET_PLUGIN']}.so")
    (library,) = mapped("/libgenever.so")
    assert address == table(library), "there are two copies of the library"
    passes_deep_ep()


def preloaded() -> None:
    """Every name must lead to the copy that `genever run` has preloaded."""
    address = ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(None), "ncclNetPlugin_v11"))
    plugin = os.environ["NCCL_NET_PLUGIN"]
    assert table(plugin) == address
    passes_deep_ep()
    for name in "libnccl_net_genever.so", "libnccl-net-genever.so":
        assert table(str(Path(plugin).with_name(name))) == address, f"{name} is a second copy"


def nvshmem() -> None:
    """Each name by which NVSHMEM opens its transport must lead to the one library."""
    for major in range(3, 8):
        transport = ctypes.c_void_p()
        init = ctypes.CDLL(f"nvshmem_transport_ibgda.so.{major}").nvshmemt_init
        # Only version 4 is accepted without a release to confirm it.
        assert (init(ctypes.byref(transport), None, major * 10000) == 0) == (major == 4), major
    assert len(mapped("/libgenever")) == 1
    passes_deep_ep()


def enable() -> None:
    assert not mapped("libgenever"), "the library is loaded though nobody asked for it"
    import genever

    assert genever.library_path() == Path(sys.prefix, "lib/libgenever.so")
    assert (genever.include_path() / "genever.cuh").is_file()
    assert Path(genever.__file__).with_name("py.typed").is_file()

    started = types.ModuleType("torch.distributed")
    vars(started).update(is_available=lambda: True, is_initialized=lambda: True)
    sys.modules[started.__name__] = started
    try:
        genever.enable()
    except RuntimeError as error:
        assert "init_process_group" in str(error), error
    assert "NCCL_NET_PLUGIN" not in os.environ, "enable() must refuse when it is too late"
    del sys.modules[started.__name__]

    os.environ["NCCL_NET_PLUGIN"] = "site"
    genever.enable()
    kept = os.environ.pop("NCCL_NET_PLUGIN"), os.environ.pop("NCCL_GIN_PLUGIN")
    assert kept == ("site", str(genever.library_path())), "enable() must step aside"

    genever.enable(gin_only=True)
    assert "NCCL_NET_PLUGIN" not in os.environ
    genever.enable()
    assert table(os.environ["NCCL_NET_PLUGIN"]) == table(os.environ["NCCL_GIN_PLUGIN"])
    passes_deep_ep()


if __name__ == "__main__":
    checks = {"by-name": by_name, "enable": enable, "nvshmem": nvshmem, "preloaded": preloaded}
    checks[sys.argv[1]]()
