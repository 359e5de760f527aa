"""The library's symbols, and the files and Python functions that the packages install."""

import re
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from ci.compatibility.build import PROGRAMS, Build, run

# The pages of the manual and pip's own records are no interface.
NO_INTERFACE = re.compile(r"share/doc/|\.dist-info/")


def defined(library: Path) -> Iterator[tuple[str, str, str]]:
    """The name, type and size of each symbol that a library exports."""
    for line in run("readelf", "--dyn-syms", "--wide", library).splitlines():
        match line.split():
            case [_, _, size, ("FUNC" | "OBJECT") as kind, _, _, section, name] if section != "UND":
                yield name, kind, size


def symbols(build: Build) -> Iterator[str]:
    for name, kind, size in defined(build.library):
        yield f"function {name}" if kind == "FUNC" else f"table {name} of {size} bytes"


def package(build: Build) -> Iterator[str]:
    folder = Path(tempfile.mkdtemp(dir=build.scratch))
    # Compressing the debug information would take most of the time.
    for binary in build.genever, build.library:
        run("strip", "-o", folder / binary.name, binary)
    wheel, tarball = run(build.tree / "ci/package", "--from", folder, "--out", folder).splitlines()

    with tarfile.open(tarball) as tar:
        files = [it.name.partition("/")[2] for it in tar if not it.isdir()]
    yield from (f"tarball has {name}" for name in files if not NO_INTERFACE.search(name))
    with zipfile.ZipFile(wheel) as archive:
        files = [re.sub(r"^genever-[^/]*\.data/", "", name) for name in archive.namelist()]
        archive.extractall(folder / "wheel")
    yield from (f"wheel has {name}" for name in files if not NO_INTERFACE.search(name))

    names = [name for name, _, _ in defined(build.library)]
    yield from run(
        sys.executable, "-B", PROGRAMS / "installed.py", folder / "wheel", *names
    ).splitlines()
