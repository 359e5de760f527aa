"""What ci/test-package asks of an installed package. It loads the plugin as NCCL does."""

import ctypes
import os
import sys
import types
from pathlib import Path


def table(name: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(name), "ncclNetPlugin_v11"))


def loaded() -> set[str]:
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[-1] for line in lines if "libnccl" in line}


def by_name() -> None:
    """The short name must lead to the one copy of the library."""
    address = table(f"libnccl-net-{os.environ['NCCL_NET_PLUGIN']}.so")
    (library,) = (path for path in loaded() if path.endswith("/libnccl_net_genever.so"))
    assert address == table(library), "there are two copies of the library"


def enable() -> None:
    assert not loaded(), "the library is loaded though nobody asked for it"
    import genever

    assert genever.library_path() == Path(sys.prefix, "lib/libnccl_net_genever.so")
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

    genever.enable(gin_only=True)
    assert "NCCL_NET_PLUGIN" not in os.environ
    genever.enable()
    assert table(os.environ["NCCL_NET_PLUGIN"]) == table(os.environ["NCCL_GIN_PLUGIN"])


if __name__ == "__main__":
    {"by-name": by_name, "enable": enable}[sys.argv[1]]()
