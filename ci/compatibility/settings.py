"""The environment variables and the tuning file."""

import re
from collections.abc import Iterator
from pathlib import Path

from ci.compatibility.build import Build, run

TUNING = "tuning.json"


def variables(build: Build) -> Iterator[str]:
    table = run(build.genever, "settings")
    yield from (f"{it} is listed" for it in re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE))
    yield from run(build.rust_program("variables")).splitlines()


def record_tuning(build: Build, release: Path) -> None:
    (release / TUNING).write_text(run(build.rust_program("tuning"), "write"))


def check_tuning(build: Build, release: Path) -> str:
    return run(build.rust_program("tuning"), "read", release / TUNING).strip()
