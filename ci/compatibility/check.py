"""Checks this tree against each release in ci/released."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from ci.compatibility.build import ROOT, Build, Failure
from ci.compatibility.parts import PARTS


def holds(name: str, build: Build, release: Path) -> bool:
    start = time.monotonic()
    try:
        summary = PARTS[name].check(build, release)
    except Failure as failure:
        print(f"FAILED: {name} of {release.name}: {failure}", flush=True)
        return False
    print(f"ok: {name} of {release.name}: {summary} ({time.monotonic() - start:.0f} s)", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser("ci/check-compatibility", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of: {' '.join(PARTS)}")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; there are: {' '.join(PARTS)}")
    releases = sorted(path for path in (ROOT / "ci/released").glob("*") if path.is_dir())
    if not releases:
        parser.error("ci/released holds no release")
    with tempfile.TemporaryDirectory() as scratch:
        # The examples make cargo resolve features as for the tests, so the build is shared.
        build = Build(ROOT, Path(scratch), "--lib", "--bins", "--examples")
        results = [holds(name, build, release) for release in releases for name in names]
    print(f"compatibility: {results.count(True)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
