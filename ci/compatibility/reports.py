"""The fields of the JSON that the commands print, and the names and labels of the metrics."""

import json
import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from ci.compatibility.build import Build, Failure, run, started

COLLECTIVES = ["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast"]
BENCHMARKS = [*COLLECTIVES, "latency", "rate", "bandwidth"]
ON_HOST = {"GENEVER_MEMORY": "host"}
# Queries select by the values of these labels, which Genever chooses.
ENUMERATED = re.compile(r'(?:outcome|direction)="\w+"|context="[a-z]+"')


def fields(path: str, value: object) -> Iterator[str]:
    """The path of each field, and its type where the value shows one."""
    match value:
        case dict():
            for key, field in value.items():
                yield from fields(f"{path}.{key}", field)
        case list():
            for element in value:
                yield from fields(f"{path}[]", element)
        case None:
            yield path
        case _:
            yield path
            yield f"{path} is {type(value).__name__}"


@contextmanager
def watched(build: Build) -> Iterator[int]:
    """Gives the id of a process that has counters of every kind."""
    with started(build.rust_program("watched")) as process:
        assert process.stdout
        if process.stdout.readline() != "ready\n":
            raise Failure("the process to be watched did not start")
        yield process.pid


def json_fields(build: Build) -> Iterator[str]:
    def report(name: str, *arguments: str) -> Iterator[str]:
        output = run(build.genever, *name.split(), "--json", *arguments, env=ON_HOST)
        return fields(f"{name}: ", json.loads(output))

    for benchmark in BENCHMARKS:
        yield from report(f"bench {benchmark}", "--min-bytes=64", "--max-bytes=64")
    yield from report("doctor")
    with watched(build) as pid:
        yield from report("top", "--queues", f"--pid={pid}")
        # A stopped process is listed as silent.
        os.kill(pid, signal.SIGSTOP)
        os.waitpid(pid, os.WUNTRACED)
        yield from report("top", f"--pid={pid}")


def metrics(build: Build) -> Iterator[str]:
    with watched(build) as pid:
        text = run(build.genever, "metrics", "--queues", f"--pid={pid}")
    for name, kind in re.findall(r"^# TYPE (\w+) (\w+)$", text, re.MULTILINE):
        yield f"{name} is a {kind}"
    for name, labels in re.findall(r"^(\w+)\{(.*)\} \S+$", text, re.MULTILINE):
        # A further label would split a series, so the set as a whole must stay.
        yield f"{name} has labels {' '.join(sorted(re.findall(r'(?:^|,)([a-z_]+)=', labels)))}"
        yield from (f"{name} has {label}" for label in ENUMERATED.findall(labels))
