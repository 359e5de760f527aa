"""A debug build of one source tree, and the means to run programs against it."""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).resolve().with_name("programs")
TIMEOUT_SECONDS = 300

# Results must not depend on the caller's settings, launcher or network devices.
INHERITED = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("GENEVER_", "NCCL_", "EMULATED_CUDA_", "SLURM_", "OMPI_", "PMI"))
    and name not in ("RANK", "WORLD_SIZE", "LD_PRELOAD")
}
ENVIRONMENT = INHERITED | {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_IB_DISABLE": "1"}


class Failure(Exception):
    """A check has failed, or a program that it needs has."""


def run(*command: str | Path, env: Mapping[str, str] | None = None, cwd: Path = ROOT) -> str:
    """Returns the standard output of a command that must succeed."""
    with started(*command, env=env, cwd=cwd) as process:
        return finish(process)


@contextmanager
def started(
    *command: str | Path, env: Mapping[str, str] | None = None, cwd: Path = ROOT
) -> Iterator[subprocess.Popen[str]]:
    """Starts a command, and kills it at the end of the block if it still runs."""
    with subprocess.Popen(
        [str(word) for word in command],
        env={**ENVIRONMENT, **(env or {})},
        cwd=cwd,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process: subprocess.Popen[str]) -> str:
    """Waits for a process that must succeed, and returns its standard output."""
    assert isinstance(process.args, list)
    command = shlex.join(process.args)[:200]
    try:
        output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise Failure(f"`{command}` did not end in {TIMEOUT_SECONDS} s") from None
    if process.returncode != 0:
        raise Failure(f"`{command}` ended with {process.returncode}:\n{output}{errors}")
    return output


class Build:
    """Builds the workspace in `tree`. `targets` are cargo's options that select what to build."""

    def __init__(self, tree: Path, scratch: Path, *targets: str) -> None:
        self.tree = tree
        self.scratch = scratch
        command = ["cargo", "build", "--quiet", "--locked", "--workspace", *targets]
        command.append("--message-format=json-render-diagnostics")
        cargo = subprocess.run(command, cwd=tree, stdout=subprocess.PIPE)
        if cargo.returncode != 0:
            raise SystemExit(f"FAILED: the workspace in {tree} does not build")
        messages = map(json.loads, cargo.stdout.splitlines())
        artifacts = [it for it in messages if it["reason"] == "compiler-artifact"]
        # A crate that macros use too is built twice. The optimised build is the library's.
        self.files = {
            it["target"]["name"]: Path(it["filenames"][0])
            for it in sorted(artifacts, key=lambda it: it["profile"]["opt_level"] != "0")
        }
        self.genever = self.files["genever"]
        self.folder = self.genever.parent
        self.library = self.folder / "libnccl_net_genever.so"

    def rust_options(self, crates: Iterable[str]) -> list[str]:
        """The options with which rustc or rustdoc finds those of `crates` that are libraries."""
        built = {name: self.files[name] for name in crates if name in self.files}
        externs = [f"--extern={name}={it}" for name, it in built.items() if it.suffix == ".rlib"]
        places = [f"--out-dir={self.scratch}", f"-Ldependency={self.folder / 'deps'}"]
        return ["--edition=2024", *places, *externs]

    def rustc(self, source: Path, *options: str) -> list[str | Path]:
        """The command that compiles a Rust file which uses the workspace's crates."""
        named = re.findall(r"(?<![\w:])(\w+)::", source.read_text("utf-8"))
        return ["rustc", source, *options, *self.rust_options(named)]

    def rust_program(self, name: str) -> Path:
        """Compiles one of the Rust files in `programs`, which use only released items."""
        program = self.scratch / name
        if not program.exists():
            run(*self.rustc(PROGRAMS / f"{name}.rs", "-Cstrip=debuginfo"))
        return program

    @cached_property
    def emulated_cuda(self) -> Path:
        """The folder of the stand-in CUDA driver."""
        return Path(run(self.tree / "ci/stand-in", "cuda").strip())
