"""Compares the functions of genever.h with those that the library defines.

The parameters must have the same names in the same order, and types that correspond. twins.py
compares `genever_device` and `genever_result`.
"""

import re
from itertools import zip_longest

from ci.layouts.rust_source import ROOT, RustSource

# The C types that each Rust type may stand for. `{name}` is the parameter's name.
C_TYPES = {
    "Status": ["genever_result"],
    "c_int": ["int"],
    "c_uint": ["unsigned"],
    "usize": ["size_t"],
    "*const c_char": ["const char*"],
    "*const c_void": ["const void*"],
    "*mut c_void": ["void*"],
    "*mut Handle": ["genever_device*"],
    "*mut DeviceHandle": ["genever_port_device*"],
    "*const Options": ["const genever_port_options*"],
    "*mut Counts": ["genever_port_counts*"],
    "*mut c_uint": ["unsigned*"],
    "*mut RawStream": ["void**"],
    # Rust holds an address in GPU memory as a number.
    "*mut u64": ["void**", "const genever_device_window**", "struct doca_gpu_dev_verbs_qp**"],
    "Opaque": ["genever_{name}*"],
    "*mut Opaque": ["genever_{name}**"],
    "Option<AllGather>": ["genever_all_gather"],
}
CALLBACKS = {"genever_all_gather": "AllGather"}

# The name and type of the result, and then of each parameter.
Signature = list[tuple[str, str]]


def declared() -> dict[str, Signature]:
    text = (ROOT / "include/genever.h").read_text("utf-8")
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)
    pattern = r"^(?:typedef )?([\w *]+?) (?:\(\*)?(genever_\w+)\)?\((.*?)\);"
    functions = {}
    for result, name, parameters in re.findall(pattern, text, re.MULTILINE | re.DOTALL):
        pairs = [" ".join(it.split()).rpartition(" ") for it in parameters.split(",")]
        functions[name] = [("", result), *((it[2], it[0]) for it in pairs if it[2] != "void")]
    if missed := set(re.findall(r"(genever_\w+)\)?\s*\(", text)) - set(functions):
        raise SystemExit(f"ci/layouts cannot read these declarations of genever.h: {missed}")
    return functions


def rust_signature(parameters: str, result: str | None) -> Signature:
    pairs = [it.strip().rpartition(": ") for it in parameters.split(",") if it.strip()]
    return [("", result or "()"), *((it[0].lstrip("_"), it[2]) for it in pairs)]


def defined() -> dict[str, Signature]:
    source = RustSource("plugin/src")
    tail = r"\(([^)]*)\)(?: -> ([^{;]+?))?"
    pattern = rf'^#\[unsafe\(no_mangle\)\]\n[\w ]*extern "C" fn (genever_\w+){tail} \{{'
    functions = {it[1]: rust_signature(it[2], it[3]) for it in source.all(pattern)}
    for name, alias in CALLBACKS.items():
        pattern = rf'^type {alias} =\s+unsafe extern "C" fn{tail};'
        found = RustSource("plugin/src/capi.rs").one(f"type {alias}", pattern)
        functions[name] = rust_signature(found[1], found[2])
    return functions


def differences(function: str, c: Signature, rust: Signature) -> list[str]:
    found = []
    pairs = zip_longest(c, rust, fillvalue=("", "nothing"))
    for index, ((c_name, c_type), (name, rust_type)) in enumerate(pairs):
        # The parameters of a function pointer need no names in Rust.
        names_agree = name == c_name or (function in CALLBACKS and not name)
        allowed = [it.format(name=name) for it in C_TYPES.get(rust_type, [])]
        if not names_agree or c_type not in allowed:
            what = f"parameter {index}" if index else "the result"
            found.append(
                f"{function}: {what} is `{c_type} {c_name}` in C and `{name}: {rust_type}` in Rust"
            )
    return found


def main() -> None:
    c, rust = declared(), defined()
    problems = [f"{name} is only in genever.h" for name in c if name not in rust]
    problems += [f"{name} is only in Rust" for name in rust if name not in c]
    for name in sorted(c.keys() & rust.keys()):
        problems += differences(name, c[name], rust[name])
    if problems:
        raise SystemExit("\n  ".join(["FAILED: genever.h differs from the library:", *problems]))
    print(f"genever.h and the library agree in {len(c)} signatures")


if __name__ == "__main__":
    main()
