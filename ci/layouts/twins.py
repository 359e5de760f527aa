"""Compares the structures, enums and constants that both Rust and CUDA declare.

The Rust declarations are copied into a program that prints their layouts as C++ assertions. Those
are then compiled after the CUDA sources, so a difference is a compile error that names the field.
"""

import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ci.layouts.rust_source import ROOT, RustSource

CUDA_SOURCES = [
    "engine/jobs.cuh",
    "collective/short_job.cuh",
    "collective/pair_job.cuh",
    "packets.cu",
    "probe.cu",
    "traffic.cu",
]

# Every `repr(C)` structure in these files has a twin of the same name in this CUDA namespace.
STRUCTURES = {
    "kernels/src/channel.rs": "",
    "kernels/src/collective": "collective",
    "kernels/src/engine": "engine",
    "kernels/src/port": "detail::port",
    "kernels/src/probe.rs": "",
    "kernels/src/traffic.rs": "",
    "plugin/src/port.rs": "",
}
OTHER_NAMES = {
    "::Handle": "::genever_device",
    "::Options": "::genever_port_options",
    "::Counts": "::genever_port_counts",
    "detail::port::Handle": "::genever_port_device",
    "detail::port::Address": "PortAddress",
    "detail::port::Header": "PortPacket",
    "detail::port::PacketCheck": "::PacketCheck",
}
# A last field that stands for the padding which `align` gives the Rust structure.
PADDING = {"engine::Mailbox": "unused", "engine::Command": "unused"}

# Where the Rust enum is, its name, the CUDA enum, and how that spells a variant.
ENUMS = [
    ("transport/src", "DoorbellMode", "detail::Way", "k{}"),
    ("kernels/src/collective", "Sharing", "collective::Sharing", "k{}Shared"),
    ("kernels/src/collective", "Direction", "collective::Direction", "k{}"),
    ("collectives/src", "Datatype", "collective::Datatype", "k{}"),
    ("collectives/src", "Operation", "collective::Operation", "k{}"),
]

# Enums whose numbers Rust spells out: where, the CUDA enum, and a pattern for each name and number.
NUMBERINGS = [
    ("kernels/src/channel.rs", "detail::Failure", r"^ +(?P<number>\d+) => Self::(?P<name>\w+)"),
    ("kernels/src/port", "detail::port::Failure", r"^ +(?P<number>\d+) => Self::(?P<name>\w+)"),
    (
        "collectives/src/encode.rs",
        "collective::Area",
        r"^ +(?:Some\(Span::)?(?P<name>\w+)(?:\(\w+\)\))? => \((?P<number>\d+), \w+\),",
    ),
    (
        "gin-abi/src/nccl.rs",
        "genever_result",
        r"^    pub const (?P<name>\w+): Self = Self\((?P<number>\d+)\);",
    ),
]
SPELLINGS = {"None": "kNothing"}

# Rust's constants, and the CUDA expressions that they must equal.
CONSTANTS = {
    "kernels/src/channel.rs": {"BARRIER_SIGNALS": "detail::kBarrierSignals"},
    "kernels/src/collective": {
        "THREADS": "collective::kThreads",
        "SILENT": "collective::kSilent",
        "SHORT_RANKS": "collective::kShortRanks",
        "SHORT_CALLS": "collective::kShortCalls",
        "PAIR_SLOTS": "collective::kPairSlots",
        "PAIR_COUNTER_BYTES": "collective::kPairCounterBytes",
        "LANES_OF_A_BLOCK": "collective::kLanesOfABlock",
        "INLINE_TRANSFERS": "collective::kInlineTransfers",
    },
    "kernels/src/engine": {
        "COMMAND_RINGS": "engine::kCommandRings",
        "COMMANDS_PER_RING": "engine::kCommandsPerRing",
        "SINK_KEY": "engine::kSinkKey",
        "NARROW_COPY_BYTES": "engine::kWideBytes",
        "BOARD_BYTES": "sizeof(engine::Board)",
        "MAPPED": "engine::kMapped",
        "ADDS_DIRECTLY": "engine::kAddsDirectly",
        "OTHER_GPU": "engine::kOtherGpu",
        "RAW": "engine::kRaw",
        "RANKS_SHIFT": "engine::kRanksShift",
        "ATOMIC": "engine::kAtomic",
        "ATOMIC_COMPARES": "engine::kAtomicCompares",
        "ATOMIC_IS_WIDE": "engine::kAtomicIsWide",
        "HOST_HAS_WORK": "engine::kHostHasWork",
        "FAILED": "engine::kFailed",
        "ADD_TO_OWN": "engine::kAddToOwn",
        "ENGINE_THREADS": "engine::kWarps * kWarp",
        "COPY_KERNEL_THREADS": "engine::kCopyKernelWarps * kWarp",
    },
    "kernels/src/traffic.rs": {"MAX_WIDTH": "kWarp"},
}

RUST_PRELUDE = """
#![allow(warnings)]
use std::{ffi::*, mem::offset_of, sync::atomic::*};
type U32 = [u8; 4];
fn width<S, F>(_: fn(&S) -> &F) -> usize { size_of::<F>() }
"""


class Printer:
    """The Rust program. It has a module for each place, whose function prints the assertions."""

    def __init__(self) -> None:
        self.modules: dict[str, tuple[list[str], list[str]]] = {}
        self.count = 0

    def declare(self, place: str, declaration: str) -> None:
        self.modules.setdefault(place, ([], []))[0].append(declaration)

    def print(self, place: str, cpp: str, *values: str) -> None:
        """Prints a line of C++, in which each `@` stands for a Rust expression."""
        template = cpp.replace("{", "{{").replace("}", "}}").replace("@", "{}")
        statement = f'println!(r#"{template}"#, {", ".join(values)});'
        self.modules.setdefault(place, ([], []))[1].append(statement)
        self.count += 1

    def equal(self, place: str, cuda: str, rust: str) -> None:
        self.print(place, f'static_assert({cuda} == @, "Rust has @ in {place}");', rust, rust)

    def source(self) -> str:
        numbers = {place: index for index, place in enumerate(self.modules)}
        lines = [RUST_PRELUDE, f"use module{numbers['kernels/src/channel.rs']}::*;"]
        for place, (declarations, statements) in self.modules.items():
            lines += [f"mod module{numbers[place]} {{ use super::*;", *declarations]
            lines += ["pub fn print() {", *statements, "} }"]
        calls = " ".join(f"module{number}::print();" for number in numbers.values())
        return "\n".join([*lines, f"fn main() {{ {calls} }}"])


def structures(printer: Printer, place: str, namespace: str) -> None:
    found = RustSource(place).c_structures()
    if not found:
        raise SystemExit(f"{place} has no repr(C) structure, and ci/layouts expects some")
    for name, (declaration, fields) in found.items():
        twin = OTHER_NAMES.get(f"{namespace}::{name}", f"{namespace}::{name}")
        printer.declare(place, declaration)
        printer.equal(place, f"sizeof({twin})", f"size_of::<{name}>()")
        printer.print(place, f"static_assert(alignof({twin}) <= @);", f"align_of::<{name}>()")
        for field in fields:
            printer.equal(place, f"offsetof({twin}, {field})", f"offset_of!({name}, {field})")
            printer.equal(place, f"sizeof({twin}::{field})", f"width(|it: &{name}| &it.{field})")
        # A structured binding needs a name for every field, so it finds one that hides in padding.
        names = ", ".join([*fields, *filter(None, [PADDING.get(twin)])])
        printer.print(place, f"void has_no_other_field({twin}& it_) {{ auto& [{names}] = it_; }}")


def enumerators(printer: Printer, place: str, enum: str, values: Iterable[tuple[str, str]]) -> None:
    cases = ""
    for name, value in values:
        printer.equal(place, f"{enum}::{name}", value)
        cases += f"case {enum}::{name}: "
    printer.print(place, f"void has_no_other_value({enum} it) {{ switch (it) {{ {cases}; }} }}")


def program() -> Printer:
    printer = Printer()
    for place, namespace in STRUCTURES.items():
        structures(printer, place, namespace)
    for place, name, enum, spelling in ENUMS:
        declaration, variants = RustSource(place).enum(name)
        printer.declare(place, declaration)
        values = [(spelling.format(it), f"{name}::{it} as u32") for it in variants]
        enumerators(printer, place, enum, values)
    for place, enum, pattern in NUMBERINGS:
        prefix = "GENEVER_" if enum == "genever_result" else "k"
        found = RustSource(place).all(pattern)
        values = [(SPELLINGS.get(it["name"], prefix + it["name"]), it["number"]) for it in found]
        enumerators(printer, place, enum, values)
    for place, constants in CONSTANTS.items():
        source = RustSource(place)
        for name, cuda in constants.items():
            printer.declare(place, source.constant(name))
            printer.equal(place, cuda, name)
    return printer


def run(*command: str | Path) -> str:
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8")
    if result.returncode != 0:
        raise SystemExit("FAILED: the Rust and CUDA declarations differ, or cannot be compared")
    return result.stdout


def main() -> None:
    printer = program()
    with tempfile.TemporaryDirectory() as scratch:
        rust, cpp = Path(scratch, "twins.rs"), Path(scratch, "twins.cc")
        rust.write_text(printer.source())
        run("rustc", "--edition=2024", rust, "--out-dir", scratch)
        includes = "".join(f'#include "{name}"\n' for name in CUDA_SOURCES)
        assertions = run(rust.with_suffix(""))
        cpp.write_text(f"#include <cstddef>\n{includes}using namespace genever;\n{assertions}")
        options = "-std=c++17 -fsyntax-only -Werror=switch -include ci/emulated-cuda/device.h"
        run("g++", *options.split(), "-Ikernels/cuda", "-Iinclude", "-Iinclude/genever", cpp)
    print(f"The Rust and CUDA declarations agree in {printer.count} comparisons")


if __name__ == "__main__":
    main()
