"""Reads `cargo metadata`, one document a line, and fails if a crate's licence is not allowed."""

import json
import sys
from typing import Any

from license_expression import AND, OR, ExpressionError, Licensing

# These ask for no more than a notice, which python/wheel_hook.py puts into the packages.
ALLOWED = {
    "Apache-2.0",
    "Apache-2.0 WITH LLVM-exception",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "ISC",
    "MIT",
    "NCSA",
    "Unicode-3.0",
}
# What the licence file says, of crates whose manifest names a file and no licence.
LICENCE_FILES = {"rdma-sys 0.3.0": "MIT"}


def is_satisfied(expression: Any) -> bool:
    if isinstance(expression, AND):
        return all(map(is_satisfied, expression.args))
    if isinstance(expression, OR):
        return any(map(is_satisfied, expression.args))
    return str(expression) in ALLOWED


def is_allowed(licence: str | None) -> bool:
    try:
        # Cargo still accepts a slash for OR.
        return is_satisfied(Licensing().parse((licence or "").replace("/", " OR ")))
    except ExpressionError:
        return False


def main() -> None:
    licences = {}
    for document in sys.stdin:
        for package in json.loads(document)["packages"]:
            crate = f"{package['name']} {package['version']}"
            licences[crate] = package["license"] or LICENCE_FILES.get(crate)
    if not licences:
        raise SystemExit("FAILED: cargo listed no crate")
    refused = [f"{crate}: {it or 'none'}" for crate, it in licences.items() if not is_allowed(it)]
    if refused:
        raise SystemExit("\n  ".join(["FAILED: these licences are not allowed:", *refused]))
    print(f"All {len(licences)} crates have an allowed licence")


if __name__ == "__main__":
    main()
