"""Compile the kernels to the PTX that the library embeds.

A driver loads no PTX that is newer than itself, so this uses the oldest supported NVRTC.
"""

import argparse
import ctypes
import sys
from pathlib import Path

KERNELS = Path(__file__).resolve().parent.parent / "kernels"
INCLUDE = KERNELS.parent / "include"
OPTIONS = [
    "--gpu-architecture=compute_80",
    "--std=c++17",
    "--device-as-default-execution-space",
    f"--include-path={KERNELS / 'cuda'}",
    f"--include-path={INCLUDE}",
    f"--include-path={INCLUDE / 'genever'}",
]


def read_output(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    """Return the program's `ProgramLog` or `PTX`."""
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, text)
    return text.value.decode()


def compile_kernel(nvrtc: ctypes.CDLL, source: Path) -> str:
    """Return the PTX of one source file. Any warning ends the program."""
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None
    )
    options = (ctypes.c_char_p * len(OPTIONS))(*(option.encode() for option in OPTIONS))
    status = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options)
    log = read_output(nvrtc, program, "ProgramLog")
    if status != 0 or log:
        sys.exit(f"{source.name} does not compile cleanly:\n{log}")
    return read_output(nvrtc, program, "PTX")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nvrtc", type=Path, help="the folder that holds libnvrtc.so.12")
    parser.add_argument("--check", action="store_true", help="compare instead of writing")
    arguments = parser.parse_args()
    # NVRTC opens its builtins by name, which finds them only if they are already loaded.
    ctypes.CDLL(str(arguments.nvrtc / "libnvrtc-builtins.so.12.4"))
    nvrtc = ctypes.CDLL(str(arguments.nvrtc / "libnvrtc.so.12"))
    for source in sorted((KERNELS / "cuda").glob("*.cu")):
        ptx = compile_kernel(nvrtc, source)
        target = KERNELS / "ptx" / f"{source.stem}.ptx"
        if not arguments.check:
            target.write_text(ptx)
        elif not target.exists() or target.read_text() != ptx:
            sys.exit(f"{target.name} is out of date: run ci/kernels")


if __name__ == "__main__":
    main()
