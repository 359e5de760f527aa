"""Hold the drop-in to NCCL's rules for groups, sends and receives. Three ranks run this."""

import random
import time
from ctypes import byref, c_size_t, c_void_p
from functools import partial

from raw_nccl import RANK, RANKS, connect, cuda, group, made_by, nccl, new_stream, select_gpu
from vectors import INT32, SUM, Vector, total

POLICY_ZERO = 2
AFTER, BEFORE = (RANK + 1) % RANKS, (RANK - 1) % RANKS


def a_group_waits_for_all_its_streams_and_holds_them(comm: c_void_p, other: c_void_p) -> None:
    first, second, gate = Vector(), Vector(1 << RANK, 300_000), Vector()
    # The second stream stands until the last rank comes, and only then writes the first input.
    time.sleep(0.1 * RANK)
    gate.sum_to(gate, other, second.stream)
    first.fill(2 << RANK, second.stream)
    with group():
        first.sum_to(first, comm, first.stream)
        second.sum_to(second, comm, second.stream)
    second.expect(total(), first.stream)
    first.expect(2 * total(), second.stream)


def a_call_of_a_group_may_read_what_an_earlier_one_writes(comm: c_void_p) -> None:
    a, b = Vector(1 << RANK), Vector()
    with group():
        a.sum_to(b, comm, a.stream)
        b.sum_to(a, comm, a.stream)
    a.expect(total() * RANKS, a.stream)


def a_reduction_reaches_only_its_root(comm: c_void_p) -> None:
    for root, count in zip(range(RANKS), (1, 3001, 300_000), strict=True):
        mine, result = Vector(1 << RANK, count), Vector(77, count)
        # Only the root needs an output.
        output = None if (root + 1) % RANKS == RANK else result.address
        nccl("ncclReduce", mine.address, output, mine.count, INT32, SUM, root, comm, mine.stream)
        result.expect(total() if root == RANK else 77, mine.stream)


def sends_and_receives_meet_in_any_order(comm: c_void_p) -> None:
    """Each rank sends each, and itself, a vector of another length. Some outgrow the slots."""

    def count(sender: int, receiver: int) -> int:
        return (5, 3001, 700_001)[(sender + 2 * receiver) % 3]

    sent = [Vector(10 * RANK + peer, count(RANK, peer)) for peer in range(RANKS)]
    received = [Vector(0, count(peer, RANK)) for peer in range(RANKS)]
    stream = new_stream()
    calls = [partial(vector.send, peer) for peer, vector in enumerate(sent)]
    calls += [partial(vector.receive, peer) for peer, vector in enumerate(received)]
    random.Random(RANK).shuffle(calls)
    with group():
        for call in calls:
            call(comm, stream)
    for peer, vector in enumerate(received):
        vector.expect(10 * peer + RANK, stream)


def a_short_send_does_not_wait_for_its_receive(comm: c_void_p) -> None:
    sent, received = Vector(RANK, 100), Vector(-1, 100)
    sent.send(AFTER, comm, sent.stream)
    received.receive(BEFORE, comm, sent.stream)
    received.expect(BEFORE, sent.stream)


def a_graph_replays_sends_and_receives(comm: c_void_p) -> None:
    sent, received, stream, graph = Vector(), Vector(), new_stream(), c_void_p()
    cuda("cuStreamBeginCapture_v2", stream, 0)
    with group():
        received.receive(BEFORE, comm, stream)
        sent.send(AFTER, comm, stream)
    received.sum_to(sent, comm, stream)
    cuda("cuStreamEndCapture", stream, byref(graph))
    executable = made_by(cuda, "cuGraphInstantiateWithFlags", graph, c_size_t(0))
    for replay in range(1, 11):
        sent.fill(replay << RANK, stream)
        cuda("cuGraphLaunch", executable, stream)
        received.expect(replay << BEFORE, stream)
        sent.expect(replay * total(), stream)
    cuda("cuGraphExecDestroy", executable)
    cuda("cuGraphDestroy", graph)


def our_receive_does_not_hold_up_nccls_send(comm: c_void_p, of_nccl: c_void_p) -> None:
    """Rank 1 passes on through Genever what rank 0 sends through NCCL in the same group."""
    there, back = Vector(5 if RANK == 0 else 0), Vector()
    if RANK == 0:
        with group():
            there.send(1, of_nccl, there.stream)
            back.receive(1, comm, there.stream)
        back.expect(5, there.stream)
    elif RANK == 1:
        there.receive(0, of_nccl, there.stream)
        there.send(0, comm, there.stream)
        there.expect(5, there.stream)


def a_communicator_is_made_while_a_receive_is_pending(comm: c_void_p) -> None:
    message = Vector(RANK)
    if RANK == 0:
        message.receive(BEFORE, comm, message.stream)
    meanwhile = connect("meanwhile")
    if AFTER == 0:
        message.send(0, comm, message.stream)
    message.expect(BEFORE if RANK == 0 else RANK, message.stream)
    nccl("ncclCommDestroy", meanwhile)


def finalizing_waits_for_the_kernels(comm: c_void_p) -> None:
    vector = Vector(1 << RANK)
    time.sleep(0.1 * RANK)
    vector.sum_to(vector, comm, vector.stream)
    nccl("ncclCommFinalize", comm)
    vector.expect(total(), new_stream())


def main() -> None:
    select_gpu()
    comm, narrow = connect("world"), connect("narrow", maxCTAs=1, minCTAs=1)
    of_nccl = connect("no-sms", CTAPolicy=POLICY_ZERO)
    a_group_waits_for_all_its_streams_and_holds_them(comm, narrow)
    a_call_of_a_group_may_read_what_an_earlier_one_writes(comm)
    a_reduction_reaches_only_its_root(comm)
    for each in (comm, narrow):
        sends_and_receives_meet_in_any_order(each)
    a_short_send_does_not_wait_for_its_receive(comm)
    a_graph_replays_sends_and_receives(comm)
    our_receive_does_not_hold_up_nccls_send(comm, of_nccl)
    a_communicator_is_made_while_a_receive_is_pending(comm)
    finalizing_waits_for_the_kernels(comm)
    for each in (comm, narrow, of_nccl):
        nccl("ncclCommDestroy", each)
    print("wrong: 0")


if __name__ == "__main__":
    main()
