#!/usr/bin/env python3
"""Summarises the firmware commands that the virtual ConnectX recorded, and compares two runs.

A summary has a line for each command and for each of its fields that was ever set: the command, the
field, and every value that it had. Numbers and addresses that differ from run to run become "*".
"""

import argparse
import fnmatch
import re
import sys
from collections import defaultdict
from pathlib import Path

Summary = dict[tuple[str, str], str]

REFERENCE = Path(__file__).parent / "reference"
# The pseudo-field that says whether a command was sent at all.
SENT = "(sent)"
# The kernel builds the commands behind these calls, from the one argument that is compared.
CALLS = {"mlx5dv_devx_alloc_uar": "flags", "mlx5dv_devx_umem_reg": "access"}
# It names only a queue pair, and a timer decides whether a short run sends it.
TIMED = "QUERY_QP"
VARYING = re.compile(
    r"(^|\.)(qpn|cqn|pd|remote_qpn|cqn_snd|cqn_rcv|uar_page|counter_set_id|\w+_umem_id"
    r"|\w+_umem_offset|dbr_addr|rlid|rgid_rip|rmac_31_0|udp_sport|next_send_psn|next_rcv_psn)$"
)


def summarise(folder: Path) -> Summary:
    """The commands that succeeded, in all processes that recorded in a folder."""
    commands: dict[str, list[dict[str, str]]] = defaultdict(list)
    for path in folder.glob("*.calls"):
        for line in path.read_text().splitlines():
            name, *words = line.split()
            name = name.removesuffix("_ex")
            if "->" in words or name == TIMED or not (name.isupper() or name in CALLS):
                continue
            fields = dict(word.split("=") for word in words)
            if name in CALLS:
                fields = {CALLS[name]: fields[CALLS[name]]}
            commands[name].append(fields)
    if "RTR2RTS_QP" not in commands:
        sys.exit(f"no DEVX queue pair was connected in {folder}")
    summary = {}
    for name, sent in commands.items():
        summary[name, SENT] = "1"
        for field in set().union(*sent):
            values = {fields.get(field, "0") for fields in sent}
            if VARYING.search(field):
                values = {"*"}
            summary[name, field] = "|".join(sorted(values, key=lambda value: (len(value), value)))
    return summary


def rows(path: Path, columns: int) -> list[list[str]]:
    lines = path.read_text().splitlines()
    return [line.split(maxsplit=columns - 1) for line in lines if line and line[0] != "#"]


def compare(run: str, ours: Summary) -> list[str]:
    """What is wrong with the list of differences from one of NCCL's runs."""
    theirs = {(name, field): value for name, field, value in rows(REFERENCE / f"{run}.txt", 3)}
    both = {name for name, _ in theirs} & {name for name, _ in ours}
    found = {
        (name, field, theirs.get((name, field), "0"), ours.get((name, field), "0"))
        for name, field in theirs.keys() | ours.keys()
        if (name in both or field == SENT) and theirs.get((name, field)) != ours.get((name, field))
    }
    listed = {
        (name, field, nccl, genever)
        for runs, name, field, nccl, genever, _reason in rows(REFERENCE / "differences.txt", 6)
        if fnmatch.fnmatch(run, runs)
    }
    print(f"{run}: {len(theirs.keys() | ours.keys())} compared, {len(found)} differ")
    unlisted = [f"not listed: {run} {' '.join(row)}" for row in sorted(found - listed)]
    return unlisted + [f"stale: {run} {' '.join(row)}" for row in sorted(listed - found)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what VIRTUAL_CONNECTX_RECORD named")
    runs = sorted(path.stem for path in REFERENCE.glob("[0-9]*.txt"))
    parser.add_argument("--compare", choices=runs, help="compare with this run of NCCL")
    arguments = parser.parse_args()
    summary = summarise(arguments.folder)
    if not arguments.compare:
        for (name, field), value in sorted(summary.items()):
            print(name, field, value)
    elif problems := compare(arguments.compare, summary):
        sys.exit("\n".join(problems) + f"\nSee {REFERENCE / 'differences.txt'}")


if __name__ == "__main__":
    main()
