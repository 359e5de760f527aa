"""GPU-initiated networking for NCCL, on any network.

import genever

genever.enable()
torch.distributed.init_process_group("nccl")
"""

import ctypes
import os
import shlex
import subprocess
import sys
from pathlib import Path

__all__ = ["enable", "include_path", "library_path"]

_LIBRARY = "libgenever.so"
# Its SONAME is libnccl-net-genever.so, and unlike the file of that name it passes DeepEP's check.
_BY_NAME = "libgenever-by-name.so"
# NCCL cuts off a longer name.
_MAX_PATH_BYTES = 254


def library_path() -> Path:
    """The library: NCCL's plugin, and what programs that use the C API link with."""
    package = Path(__file__).resolve().parent
    # The prefix is at most lib/pythonX.Y/site-packages away, unless the install is editable.
    for prefix in (*package.parents[:4], Path(sys.prefix)):
        if (library := prefix / "lib" / _LIBRARY).is_file():
            return library
    raise FileNotFoundError(
        f"no lib/{_LIBRARY} was installed with {package}: "
        "reinstall genever, with pip's --prefix or --user rather than --target, which drops lib"
    )


def include_path() -> Path:
    """The folder of genever.h and genever.cuh."""
    return library_path().parent.parent / "include"


def enable(*, gin_only: bool = False) -> None:
    """Makes Genever NCCL's network, in this process and those that it starts.

    Call it before the first process group or communicator is made. With `gin_only`, Genever
    serves only GIN and the cluster keeps its net plugin, which needs NCCL 2.29.7 or later.
    It does the same, and says so, wherever `genever run` steps aside for another network.
    Genever's own collectives need the library to be preloaded: use `genever run` for those.

    Raises RuntimeError if it is too late, a setting is bad or NCCL cannot be given the library's
    path, and OSError if the library cannot be loaded. NCCL itself would go on without the plugin,
    and say nothing.
    """
    library = library_path()
    variable = "NCCL_GIN_PLUGIN" if gin_only else "NCCL_NET_PLUGIN"
    if os.environ.get(variable) == str(library):
        return
    changes = {variable: str(library)} if gin_only else _ask_command(library)
    if changes.items() <= os.environ.items():
        return
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        raise RuntimeError("genever.enable() must come before init_process_group()")
    if "," in str(library) or len(bytes(library)) > _MAX_PATH_BYTES:
        raise RuntimeError(
            f"{variable} cannot hold {library}: "
            f"install genever at a path with no comma and at most {_MAX_PATH_BYTES} bytes"
        )
    ctypes.CDLL(str(library))
    os.environ.update(changes)


def _ask_command(library: Path) -> dict[str, str]:
    """The variables that `genever run --no-preload` would set."""
    command = library.parent.parent / "bin" / "genever"
    arguments = [str(command), "env", "--no-preload", "--library", str(library)]
    result = subprocess.run(arguments, capture_output=True, check=False)
    messages = os.fsdecode(result.stderr)
    if result.returncode != 0:
        raise RuntimeError(messages.strip() or f"{command} ended with status {result.returncode}")
    print(messages, end="", file=sys.stderr)
    assignments = (word for word in shlex.split(os.fsdecode(result.stdout)) if word != "export")
    return dict(assignment.split("=", 1) for assignment in assignments)


def _load_by_name() -> None:
    """Lets NCCL's dlopen of the bare name succeed: the loader looks first at what is loaded."""
    ctypes.CDLL(str(library_path().with_name(_BY_NAME)))
