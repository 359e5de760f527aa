"""The commands, their flags and the flags' values.

A release is recorded from its help, and checked by giving each flag to today's parser. So a flag
that is renamed passes if its old name stays as an alias. A line of the record is the words of a
command line, where `a|b` stands for each of several words.
"""

import itertools
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ci.compatibility.build import ENVIRONMENT, TIMEOUT_SECONDS, Build, Failure, run

FILE = "flags.txt"
REQUIRES = " requires: "
# The help does not show aliases.
ALIASES = [["bench", "alltoall"]]
# The record keeps those of these values that the release accepts. They include the ranges' ends.
SAMPLES = ["0", "1", "4", "255", "1024", "3600", "4096", "4K", "1MiB", "16G", "0.1", "2s", "1,2"]
ANY_TEXT = "text"


def accepts(build: Build, words: list[str]) -> bool:
    """The parser checks each argument in turn, and `--help` then keeps the command from running."""
    command = [str(build.genever), *words, "--help"]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, timeout=TIMEOUT_SECONDS)
    return result.returncode == 0


def required(build: Build, command: list[str]) -> str:
    """The required flags and the number of other required arguments, from the usage line."""
    (usage,) = re.findall(r"^Usage: (.*)", run(build.genever, *command, "-h"), re.MULTILINE)
    flags = re.findall(r" (--[\w-]+) <", usage)
    return " ".join([*flags, f"{usage.count(' <') - len(flags)} positional"])


def values(build: Build, words: list[str], description: str) -> str:
    if listed := re.search(r"\[possible values: (.*?)\]", description):
        choices = listed[1].split(", ")
        samples = [*choices, choices[0].upper(), ",".join(choices[:2])]
    else:
        samples = [ANY_TEXT] if accepts(build, [*words, ANY_TEXT]) else SAMPLES
    accepted = [sample for sample in samples if accepts(build, [*words, sample])]
    if not accepted:
        raise Failure(f"`genever {' '.join(words)}` takes none of the samples: add one")
    return "|".join(accepted)


def describe(build: Build, command: list[str]) -> Iterator[str]:
    text = run(build.genever, *command, "-h")
    prefix = " ".join(["genever", *command])
    yield prefix + REQUIRES + required(build, command)
    for choices in re.findall(r"^  <\w+> +(.*\[possible values.*)", text, re.MULTILINE):
        yield f"{prefix} {values(build, command, choices)}"
    options = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)( <\S+>)?(.*)", text, re.MULTILINE)
    for short, long, takes_value, description in options:
        if long != "--help":
            line = f"{prefix} {short}|{long}" if short else f"{prefix} {long}"
            yield f"{line} {values(build, [*command, long], description)}" if takes_value else line
    section = text.partition("\nCommands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (\S+)", section, re.MULTILINE):
        if name != "help":
            yield from describe(build, [*command, name])


def record(build: Build, release: Path) -> None:
    aliases = [" ".join(["genever", *alias]) for alias in ALIASES if accepts(build, alias)]
    (release / FILE).write_text("".join(f"{line}\n" for line in [*describe(build, []), *aliases]))


def check(build: Build, release: Path) -> str:
    for wrong in ["no-such-command"], ["top", "--no-such-flag"], ["env", "--link", "no-such-link"]:
        if accepts(build, wrong):
            raise Failure(f"`genever {' '.join(wrong)} --help` succeeds, so this check is blind")
    problems, count = [], 0
    for line in (release / FILE).read_text().splitlines():
        command, _, released = line.partition(REQUIRES)
        for words in itertools.product(*(word.split("|") for word in command.split()[1:])):
            count += 1
            if not accepts(build, list(words)):
                problems.append(f"`genever {' '.join(words)}` is refused")
            elif released and (now := required(build, list(words))) != released:
                problems.append(f"`{command}` requires {now}, and it required {released}")
    if problems or count == 0:
        raise Failure("\n  ".join([f"of {count} command lines:", *problems]))
    return f"{count} command lines are accepted"
