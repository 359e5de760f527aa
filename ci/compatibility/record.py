"""Builds a release, and records what it offers in a new folder of ci/released."""

import argparse
import shutil
import tempfile
from pathlib import Path

from ci.compatibility.build import ROOT, Build
from ci.compatibility.parts import PARTS


def main() -> None:
    parser = argparse.ArgumentParser("ci/record-release", description=__doc__)
    parser.add_argument("sources", type=Path, help="the folder of the release's sources")
    parser.add_argument("version", help="the name of the new folder")
    arguments = parser.parse_args()
    destination = ROOT / "ci/released" / arguments.version
    if destination.exists():
        parser.error(f"{destination} exists, and the record of a release does not change")
    with tempfile.TemporaryDirectory() as scratch:
        build = Build(arguments.sources.resolve(), Path(scratch))
        release = build.scratch / "release"
        release.mkdir()
        for name, part in PARTS.items():
            print(f"Recording {name}", flush=True)
            part.record(build, release)
        shutil.copytree(release, destination)


if __name__ == "__main__":
    main()
