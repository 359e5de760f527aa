"""The C and device headers: their layouts, and programs that are built from released sources."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from ci.compatibility.build import PROGRAMS, ROOT, Build, Failure, finish, run, started

# Each program with its number of ranks and its arguments after the folder in which the ranks meet.
KERNELS = {
    "examples/ping_pong.cu": (2, ["20"]),
    "examples/moe_dispatch.cu": (2, []),
    "nccl-tests-harness/gpu/without-nccl/device_api.cu": (2, []),
}
# The status word's codes are compiled into a kernel, and the library explains them.
ENDINGS = {
    "peer": "named rank 1, which does not exist",
    "signal": "named signal 4, which does not exist",
    "abort": "waits were aborted",
}
LINKS = ("local", "tcp")


def emulated_compiler(include: Path) -> list[str]:
    """The command that compiles CUDA sources for the stand-in driver."""
    options = "-std=c++17 -O1 -pthread -fno-strict-aliasing -include cuda_runtime.h -x c++"
    folders = include, include / "genever", ROOT / "ci/emulated-cuda/runtime"
    return ["g++", *options.split(), *(f"-I{folder}" for folder in folders)]


def layouts(build: Build) -> Iterator[str]:
    include = build.tree / "include"
    prototypes, program = build.scratch / "prototypes", build.scratch / "layouts"
    run("gcc", "-std=c99", "-fsyntax-only", "-aux-info", prototypes, "-xc", include / "genever.h")
    yield from re.findall(r"extern (.*\bgenever_\w+ \(.*);", prototypes.read_text())
    run(*emulated_compiler(include), PROGRAMS / "layouts.cc", "-o", program)
    yield from run(program).splitlines()


def record_programs(build: Build, release: Path) -> None:
    shutil.copytree(build.tree / "include", release / "include")
    for source in "examples/job.h", *KERNELS:
        (release / source).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(build.tree / source, release / source)


def job(build: Build, link: str, ranks: int, program: Path, *arguments: str) -> list[str]:
    """Runs a program as each rank, and returns their outputs. All must find nothing wrong."""
    folder = tempfile.mkdtemp(dir=build.scratch)
    env = {
        "LD_LIBRARY_PATH": f"{build.emulated_cuda}:{build.folder}",
        "GENEVER_LINK": link,
        "GENEVER_TIMEOUT": "30",
        "WORLD_SIZE": str(ranks),
    }
    with ExitStack() as stack:
        processes = [
            stack.enter_context(started(program, folder, *arguments, env=env | {"RANK": str(rank)}))
            for rank in range(ranks)
        ]
        outputs = [finish(process) for process in processes]
    for output in outputs:
        if "wrong: 0" not in output.splitlines():
            raise Failure(f"{program.name} on {link} printed:\n{output}")
    return outputs


def check_programs(build: Build, release: Path) -> str:
    libraries = [f"-L{build.folder}", "-lnccl_net_genever", f"-L{build.emulated_cuda}", "-lcuda"]

    c_program = build.scratch / "c_api"
    gcc = ["gcc", "-std=c99", "-pedantic", "-Wall", "-Werror", str(PROGRAMS / "c_api.c")]
    run(*gcc, f"-I{build.tree / 'include'}", "-fsyntax-only")
    run(*gcc, f"-I{release / 'include'}", *libraries, "-o", c_program)
    job(build, "local", 1, c_program)

    for source, (ranks, arguments) in KERNELS.items():
        program = build.scratch / Path(source).stem
        run(*emulated_compiler(release / "include"), release / source, *libraries, "-o", program)
        for link in LINKS:
            job(build, link, ranks, program, *arguments)
    for ending, message in ENDINGS.items():
        (output,) = job(build, "local", 1, build.scratch / "device_api", ending)
        if message not in output:
            raise Failure(f"the library did not report {message!r}:\n{output}")

    # The stand-in driver replaces ptx.cuh, so only nvcc sees all of the headers.
    nvcc = Path(run(ROOT / "ci/fetch", "nvcc").strip(), "bin/nvcc")
    options = ["-std=c++17", "-arch=sm_80", "--ptx", f"-I{build.tree / 'include'}"]
    run(nvcc, *options, "--output-directory", build.scratch, *(release / it for it in KERNELS))
    return f"a C program and {len(KERNELS)} CUDA programs run, and compile with today's headers"
