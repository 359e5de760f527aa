"""The parts of the compatibility promise, each with its way to record and to check a release."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from ci.compatibility import exports, flags, headers, reports, rust_api, settings
from ci.compatibility.build import Build, Failure


@dataclass(frozen=True)
class Part:
    """Both functions take a build and a release's folder. `check` returns what it has checked."""

    record: Callable[[Build, Path], None]
    check: Callable[[Build, Path], str]


def listing(file: str, observe: Callable[[Build], Iterable[str]]) -> Part:
    """A part that is a list of facts. A later build may add to them, and must not lose any."""

    def record(build: Build, release: Path) -> None:
        (release / file).write_text("".join(f"{it}\n" for it in sorted(set(observe(build)))))

    def check(build: Build, release: Path) -> str:
        released = (release / file).read_text().splitlines()
        if not released:
            raise Failure(f"{file} is empty")
        if lost := sorted(set(released) - set(observe(build))):
            raise Failure("\n  ".join([f"these lines of {file} no longer hold:", *lost]))
        return f"{len(released)} lines of {file} hold"

    return Part(record, check)


PARTS = {
    "symbols": listing("symbols.txt", exports.symbols),
    "package": listing("package.txt", exports.package),
    "layouts": listing("layouts.txt", headers.layouts),
    "programs": Part(headers.record_programs, headers.check_programs),
    "rust": Part(rust_api.record, rust_api.check),
    "flags": Part(flags.record, flags.check),
    "variables": listing("variables.txt", settings.variables),
    "tuning": Part(settings.record_tuning, settings.check_tuning),
    "json": listing("json.txt", reports.json_fields),
    "metrics": listing("metrics.txt", reports.metrics),
}
