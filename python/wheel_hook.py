"""Puts the command, the library and the headers into the wheel, and tags it by what they need.

They are installed as under any prefix, in bin, lib and include. Cargo builds them, unless
PACKAGE_BUILD names a folder that has them. CC names the C compiler for another architecture.
"""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "libnccl_net_genever.so"
ALIAS = "libnccl-net-genever.so"
MACHINES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}
# What a manylinux wheel may expect of every system.
SYSTEM_LIBRARIES = {"libc", "libdl", "libgcc_s", "libm", "libpthread", "librt"}
OLDEST_MANYLINUX = 17

PKG_CONFIG = """\
prefix=${{pcfiledir}}/../..
libdir=${{prefix}}/lib
includedir=${{prefix}}/include

Name: Genever
Description: {description}
Version: {version}
Libs: -L${{libdir}} -lnccl_net_genever
Cflags: -I${{includedir}}
"""


def cargo_build(root: str) -> Path:
    """Builds the command and the library, and returns their folder."""
    cargo = shutil.which(os.environ.get("CARGO", "cargo"))
    if cargo is None:
        raise SystemExit("Building Genever needs cargo: install Rust, or install a built wheel.")
    arguments = "build --release --locked -p genever-cli -p genever-plugin"
    command = [cargo, *arguments.split(), "--message-format=json-render-diagnostics"]
    output = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE).stdout
    programs = (json.loads(line).get("executable") for line in output.splitlines())
    return Path(next(filter(None, programs))).parent


def link_alias(build: Path, alias: Path) -> None:
    """Makes the library's second name: an empty library that depends on the one beside it.

    A wheel has no links, and a copy would be loaded beside a preloaded original, with a state of
    its own. dlsym searches a library's dependencies, so NCCL finds the tables through this one.
    """
    compiler = shlex.split(os.environ.get("CC", "cc"))
    options = f"-shared -nostdlib -Wl,-soname,{ALIAS},-rpath,$ORIGIN,--no-as-needed -l:{LIBRARY}"
    command = [*compiler, "-x", "c", os.devnull, f"-L{build}", *options.split(), "-o", str(alias)]
    subprocess.run(command, check=True)


def platform_tag(binaries: list[Path]) -> str:
    """The oldest manylinux that has every library and symbol version that the binaries name."""
    libraries: set[str] = set()
    versions: set[str] = set()
    for binary in binaries:
        with binary.open("rb") as file:
            elf = ELFFile(file)
            machine = MACHINES[elf["e_machine"]]
            for section in elf.iter_sections("SHT_DYNAMIC"):
                libraries |= {tag.needed for tag in section.iter_tags("DT_NEEDED")}
            for section in elf.iter_sections("SHT_GNU_verneed"):
                versions |= {need.name for _, needs in section.iter_versions() for need in needs}
    names = {name.split(".")[0] for name in libraries if not name.startswith("ld-linux")}
    glibc = [version for version in versions if version.startswith("GLIBC_")]
    if not (glibc and names <= SYSTEM_LIBRARIES and all("_2." in version for version in glibc)):
        return f"linux_{machine}"
    minor = max(OLDEST_MANYLINUX, *(int(version.split(".")[1]) for version in glibc))
    return f"manylinux_2_{minor}_{machine}"


class Hook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        given = os.environ.get("PACKAGE_BUILD")
        build = Path(given).resolve() if given else cargo_build(self.root)
        self.scratch = tempfile.TemporaryDirectory()
        alias, pkg_config = Path(self.scratch.name, ALIAS), Path(self.scratch.name, "genever.pc")
        link_alias(build, alias)
        pkg_config.write_text(
            PKG_CONFIG.format(
                description=self.metadata.core.description, version=self.metadata.version
            )
        )
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag([build / 'genever', build / LIBRARY])}"
        build_data["force_include"] = {"python/genever.pth": "genever.pth"}
        build_data["shared_scripts"] = {str(build / "genever"): "genever"}
        build_data["shared_data"] = {
            str(build / LIBRARY): f"lib/{LIBRARY}",
            str(alias): f"lib/{ALIAS}",
            str(pkg_config): "lib/pkgconfig/genever.pc",
            "include": "include",
        }

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
