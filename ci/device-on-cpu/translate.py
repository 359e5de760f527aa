"""Copies another project's device headers, with their inline PTX rewritten as C++ for builtins.h.

    translate.py FROM TO

No logic changes, so the work requests that the copies write are the originals'. An instruction that
has no rule becomes a trap.
"""

import re
import shutil
import sys
from pathlib import Path

STRING = r'"(?:[^"\\]|\\.)*"'
# Statements inside macros do not match, and stay as they are.
STATEMENT = re.compile(rf'\basm\s*(?:volatile\s*)?\(((?:\s*{STRING})+)((?:{STRING}|[^";\\])*)\);')
# g++ binds no reference to a field of a packed structure, though this one is aligned.
PACKED_FIELD = re.compile(r"(?<=\s)qp->sq_ready_index(?=, from_wqe_idx)")
OPERAND = re.compile(r'"[=+]?[a-z]"\s*\((.*?)\)\s*(?=,\s*"|:|$)', re.DOTALL)

# A pattern in the PTX, and its C++, which may use the operands and the pattern's groups.
RULES = [
    (r"^fence\.", "__threadfence_system()"),
    (r"^ld\.acquire\.", "__threadfence_system()"),  # These load a dummy, for the fence alone.
    (r"%%laneid", "{0} = threadIdx.x % 32"),
    (r"%%smid", "{0} = blockIdx.x"),
    (r"%%globaltimer", "{0} = genever::now_ns()"),
    (r"^ld\S*\.[bu](?P<bits>\d+) %0, \[%1\]", "{0} = genever::load_acquire((uint{bits}_t*)({1}))"),
    (r"^st\.\S*\.v2\.b64 ", "((uint64_t*)({0}))[0] = {1}, ((uint64_t*)({0}))[1] = {2}"),
    (r"^st\.\S*\.[bu](?P<bits>\d+) \[%0\], %1", "store_release((uint{bits}_t*)({0}), {1})"),
    (r"^st\.\S*\.b32 \[%0\], 0", "store_release((uint32_t*)({0}), 0)"),
    (r"^atom\.\S*\.cas\.b32 %0, \[%1\], 0, 1", "{0} = atomicCAS((int*)({1}), 0, 1)"),
    (r"^atom\.\S*\.add\.u64 ", "{0} = atomicAdd({1}, {2})"),
    # These are byte swaps. The first makes a doorbell record of an index's low half.
    (r"0xffff;.*prmt", "{0} = __builtin_bswap32(({1}) & 0xffff)"),
    (r"prmt.*mov\.b64", "{0} = __builtin_bswap64({1})"),
    (r"0x0123;.*prmt", "{0} = __builtin_bswap32({1})"),
    (r"mov\.b16.*mov\.b16", "{0} = __builtin_bswap16({1})"),
]


def translate(statement: re.Match[str]) -> str:
    ptx = " ".join("".join(it[1:-1] for it in re.findall(STRING, statement[1])).split())
    operands = OPERAND.findall(statement[2])
    for pattern, template in RULES:
        if found := re.search(pattern, ptx):
            return " ".join(template.format(*operands, **found.groupdict()).split()) + ";"
    return "__builtin_trap();"


def main() -> None:
    source, copy = map(Path, sys.argv[1:])
    shutil.copytree(source, copy)
    for header in (*copy.rglob("*.cuh"), *copy.rglob("*.h")):
        text = STATEMENT.sub(translate, header.read_text("utf-8"))
        header.write_text(PACKED_FIELD.sub(r"*(uint64_t*)(void*)&\g<0>", text), "utf-8")


if __name__ == "__main__":
    main()
