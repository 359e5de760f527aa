"""Two ranks that are joined by two veth links, which are cut and restored in turn.

Start each rank under `unshare --net`, with `NCCL_SOCKET_IFNAME=wire`. It needs `ip`.
"""

import json
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

RANK, FOLDER = int(os.environ["RANK"]), Path(os.environ["HARNESS_FOLDER"])
SUBNETS = ("192.0.2", "198.51.100")
# One phase comes before the first cut. Each link then has one while it is cut, and one after.
PHASES = 5


def ip(line: str) -> str:
    """Run `ip`, without the libraries that the rank is given."""
    return subprocess.check_output(["ip", *line.split()], env={"PATH": os.environ["PATH"]}).decode()


def until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def meet(name: str) -> int:
    """Wait for the other rank, and return its process id."""
    ours, theirs = FOLDER / f"links-{name}-{RANK}", FOLDER / f"links-{name}-{1 - RANK}"
    ours.with_suffix(".new").write_text(str(os.getpid()))
    ours.with_suffix(".new").rename(ours)
    until(f"the other rank at {name}", theirs.exists)
    return int(theirs.read_text())


def lay() -> None:
    """Make the links. Call this before NCCL or Genever lists the interfaces."""
    names = [name for _, name in socket.if_nameindex()]
    assert "UP" not in ip("link show"), f"{names} are in use: start the rank under `unshare --net`"
    peer = meet("start")
    for link in range(2) if RANK == 0 else ():
        # Rank n lists link n first, so the other rank prefers that for what it sends.
        ours, theirs = f"wire{link} index {10 + link}", f"wire{link} index {21 - link}"
        ip(f"link add {ours} type veth peer name {theirs} netns {peer}")
    meet("laid")
    ip("link set lo up")
    for link, subnet in enumerate(SUBNETS):
        ip(f"address add {subnet}.{1 + RANK}/24 dev wire{link}")
        ip(f"link set wire{link} up")
    until("the carriers", lambda: ip("link show").count("state UP") == 2)
    meet("up")


def sent_bytes(link: int) -> int:
    """Return what the link has sent, by Linux's own count."""
    counts = Path("/proc/self/net/dev").read_text().split(f"wire{link}:")[1]
    return int(counts.split()[8])


def path(link: int) -> Any:
    """Return what `genever top` would show of the path over the link."""
    prefix = f"@genever-watch-{os.geteuid()}-{os.getpid()}-"
    names = Path("/proc/self/net/unix").read_text().split()
    name = next(name for name in names if name.startswith(prefix))
    with socket.socket(socket.AF_UNIX) as watch:
        watch.connect("\0" + name[1:])
        watch.sendall(b"s")
        paths = json.load(watch.makefile())["process"]["paths"]
    return next(path for path in paths if path["interface"] == f"wire{link}")


def steps_with_cuts(count: int, step_bytes: int) -> Iterator[int]:
    """Yield the numbers of `count` steps, in each of which the caller sends `step_bytes` or more.

    Rank n cuts link n while a step runs, and restores it some steps later. Each cut must move
    the other rank's traffic, which must return once the link is back.
    """
    assert count % PHASES == 0 and count >= 2 * PHASES
    steps, each = iter(range(count)), count // PHASES

    def take(count: int) -> Iterator[int]:
        return (next(steps) for _ in range(count))

    def set_link(link: int, state: str) -> None:
        if link == RANK:
            ip(f"link set wire{link} {state}")

    def cut_and_restore(link: int, other: int) -> Iterator[int]:
        moves = path(other)["moves"]
        meet(f"cut{link}")
        cut = threading.Thread(target=set_link, args=(link, "down"))
        cut.start()
        yield from take(1)
        cut.join()
        until("the path to go down", lambda: path(link)["state"] == "down")
        before = sent_bytes(other)
        yield from take(each - 1)
        meet(f"restore{link}")
        carried = sent_bytes(other) - before
        moves = path(other)["moves"] - moves
        assert moves > 0 or link == RANK, f"no traffic has moved: {path(other)}"
        assert carried >= (each - 1) * step_bytes, f"link {other} has carried {carried} bytes"
        print(f"cut: link {link} down, {moves} moves to link {other}, which sent {carried} bytes")

        before = sent_bytes(link)
        meet(f"counted{link}")
        set_link(link, "up")
        until("the path's return", lambda: path(link)["state"] == "active")
        yield from take(each)
        carried = sent_bytes(link) - before
        assert carried >= step_bytes // 8 or link == RANK, f"{carried} bytes on {path(link)}"

    yield from take(each)
    yield from cut_and_restore(0, 1)
    yield from cut_and_restore(1, 0)
    # A rank that ends takes the links with it, and the other still reads their counts.
    meet("end")
