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

BUILT = "libnccl_net_genever.so"
# DeepEP refuses a process that has mapped any file but NCCL with "libnccl" in its path.
LIBRARY = "libgenever.so"
ALIAS = "libnccl-net-genever.so"
# Each file that leads to the library, and the name by which the loader knows it once it is loaded.
FORWARDERS = {BUILT: BUILT, ALIAS: ALIAS, "libgenever-by-name.so": ALIAS}
# `genever run --nvshmem` preloads these, which NVSHMEM then takes for its transport.
FORWARDERS |= {
    f"genever-nvshmem-{major}.so": f"nvshmem_transport_ibgda.so.{major}" for major in range(3, 8)
}
CRATES = "-p genever-cli -p genever-plugin"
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
Libs: -L${{libdir}} -lgenever
Cflags: -I${{includedir}}
"""


def cargo(arguments: str) -> list[str]:
    """The lines that a cargo command prints."""
    if shutil.which("cargo") is None:
        raise SystemExit("Building Genever needs cargo: install Rust, or install a built wheel.")
    command = ["cargo", *arguments.split(), "--locked"]
    return subprocess.check_output(command, encoding="utf-8").splitlines()


def cargo_build() -> Path:
    """Builds the command and the library, and returns their folder."""
    messages = cargo(f"build --release {CRATES} --message-format=json-render-diagnostics")
    programs = (json.loads(message).get("executable") for message in messages)
    return Path(next(filter(None, programs))).parent


def third_party_licences() -> str:
    """The notices of the crates that are linked in. Crates that share a text share its copy."""
    tree = cargo(f"tree {CRATES} --edges normal,no-proc-macro --prefix none")
    linked = {" ".join(line.split()[:2]) for line in tree}
    host = f"{os.uname().machine}-unknown-linux-gnu"
    (metadata,) = cargo(f"metadata --format-version 1 --filter-platform {host}")
    users: dict[str, list[str]] = {}
    for crate in json.loads(metadata)["packages"]:
        name = f"{crate['name']} v{crate['version']}"
        if crate["source"] and name in linked:
            files = sorted(Path(crate["manifest_path"]).parent.glob("LICEN[CS]E*"))
            texts = [file.read_text("utf-8") for file in files if file.is_file()]
            for text in texts or [f"Licensed under {crate['license']}.\n"]:
                users.setdefault(text, []).append(name)
    return "\n".join(f"==== {', '.join(names)}\n\n{text}" for text, names in users.items())


def exported_functions(library: Path) -> list[str]:
    with library.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        defined = (symbol for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF")
        return [symbol.name for symbol in defined if symbol["st_info"]["type"] == "STT_FUNC"]


def link_forwarder(library: Path, name: str, soname: str) -> None:
    """Makes another name for the library, beside it. forwarder.c says how that works."""
    functions = " ".join(f"F({function})" for function in exported_functions(library))
    command = [
        *shlex.split(os.environ.get("CC", "cc")),
        *("-shared", "-fPIC", "-nostdlib", "-o", str(library.with_name(name))),
        *(f'-DLIBRARY="{library.name}"', f"-DFUNCTIONS(F)={functions}"),
        str(Path(__file__).with_name("forwarder.c")),
        f"-Wl,-soname,{soname},-rpath,$ORIGIN,--no-as-needed",
        *(f"-L{library.parent}", f"-l:{library.name}"),
    ]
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
        build = Path(given).resolve() if given else cargo_build()
        self.scratch = tempfile.TemporaryDirectory()
        names = LIBRARY, "genever.pc", "LICENSE-THIRD-PARTY"
        library, pkg_config, licences = (Path(self.scratch.name, name) for name in names)
        licences.write_text(third_party_licences(), "utf-8")
        shutil.copy(build / BUILT, library)
        for name, soname in FORWARDERS.items():
            link_forwarder(library, name, soname)
        pkg_config.write_text(
            PKG_CONFIG.format(
                description=self.metadata.core.description, version=self.metadata.version
            )
        )
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag([build / 'genever', library])}"
        build_data["force_include"] = {"python/genever.pth": "genever.pth"}
        build_data["shared_scripts"] = {str(build / "genever"): "genever"}
        build_data["shared_data"] = {
            **{str(library.with_name(name)): f"lib/{name}" for name in (LIBRARY, *FORWARDERS)},
            str(pkg_config): "lib/pkgconfig/genever.pc",
            str(licences): f"share/doc/genever/{licences.name}",
            "include": "include",
        }

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
