"""Hold the preloaded library to NCCL's contract. Each of three ranks runs this."""

import os
import sys
import time
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_void_p

from raw_nccl import (
    CUDA,
    NCCL,
    RANK,
    RANKS,
    config,
    connect,
    cuda,
    made_by,
    nccl,
    new_stream,
    select_gpu,
    settle,
    share,
    state,
    try_nccl,
    unique_id,
    until,
)
from vectors import INT32, SUM, Vector, total

FLOAT32, MAX, MIN = 7, 2, 3
INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR = 4, 5, 6
NO_COLOR, SYMMETRIC, SHRINK_ABORT, NOT_READY = -1, 1, 1, 600
LAST = RANKS - 1


def use_and_destroy(comm: c_void_p, members: Sequence[int] = range(RANKS)) -> None:
    vector = Vector(1 << RANK)
    vector.sum_to(vector, comm, vector.stream)
    settle(comm)
    vector.expect(total(members), vector.stream)
    nccl("ncclCommFinalize", comm)
    settle(comm)
    nccl("ncclCommDestroy", comm)


def the_first_call_is_captured_and_replayed(comm: c_void_p) -> None:
    a, b, c, stream, graph = Vector(), Vector(), Vector(), new_stream(), c_void_p()
    cuda("cuStreamBeginCapture_v2", stream, 0)
    a.sum_to(b, comm, stream)
    b.sum_to(b, comm, stream)
    cuda("cuStreamEndCapture", stream, byref(graph))
    executable = made_by(cuda, "cuGraphInstantiateWithFlags", graph, c_size_t(0))
    for replay in (1, 2, 3):
        a.fill(replay << RANK, stream)
        cuda("cuGraphLaunch", executable, stream)
        b.sum_to(c, comm, c.stream)  # A plain call on another stream follows the replay.
        c.expect(replay * total() * RANKS**2, c.stream)
    cuda("cuGraphExecDestroy", executable)
    cuda("cuGraphDestroy", graph)


def calls_keep_their_order_across_streams(comm: c_void_p) -> None:
    a, b, c = Vector(1 << RANK), Vector(), Vector()
    time.sleep(0.05 * RANK)
    a.sum_to(b, comm, b.stream)
    b.sum_to(c, comm, c.stream)
    c.expect(total() * RANKS, c.stream)


def a_group_runs_at_its_end_beside_sends_and_receives(comm: c_void_p) -> None:
    summed, sent, received, stream = Vector(), Vector(100 + RANK), Vector(), new_stream()
    after, before = (RANK + 1) % RANKS, (RANK - 1) % RANKS
    nccl("ncclGroupStart")
    sent.send(after, comm, stream)
    nccl("ncclGroupStart")
    summed.sum_to(summed, comm, stream)
    nccl("ncclGroupEnd")
    received.receive(before, comm, stream)
    summed.fill(1 << RANK, stream)
    nccl("ncclGroupEnd")
    summed.expect(total(), stream)
    received.expect(100 + before, stream)


def the_two_broadcast_calls_meet(comm: c_void_p) -> None:
    vector = Vector(7 + RANK)
    rest = (vector.address, vector.count, INT32, 1, comm, vector.stream)
    if RANK == 0:
        nccl("ncclBroadcast", None, *rest)
    else:
        nccl("ncclBcast", *rest)
    vector.expect(8, vector.stream)


def a_window_serves_until_it_is_deregistered(comm: c_void_p) -> None:
    vector, window = Vector(1 << RANK, 1 << 18, for_window=True), c_void_p()
    nccl("ncclGroupStart")
    nccl("ncclCommWindowRegister", comm, vector.address, vector.bytes, byref(window), SYMMETRIC)
    nccl("ncclGroupEnd")
    vector.sum_to(vector, comm, vector.stream)
    vector.expect(total(), vector.stream)
    nccl("ncclCommWindowDeregister", comm, window)
    vector.sum_to(vector, comm, vector.stream)
    vector.expect(total() * RANKS, vector.stream)


def every_way_makes_a_communicator(comm: c_void_p) -> None:
    ids = byref(unique_id("scalable"))
    use_and_destroy(made_by(nccl, "ncclCommInitRankScalable", RANKS, RANK, 1, ids, config(True)))
    alone = c_void_p()
    nccl("ncclCommInitAll", byref(alone), 1, None)
    use_and_destroy(alone, [RANK])
    # Rank 1 leaves, so that those after it are renumbered, and joins again as the last.
    shrunk, grown = c_void_p(), c_void_p()
    if RANK != 1:
        nccl("ncclCommShrink", comm, byref(c_int(1)), 1, byref(shrunk), None, 0)
    name = unique_id("grow", to_grow=shrunk)
    known = byref(name) if RANK in (0, 1) else None
    nccl("ncclCommGrow", shrunk, RANKS, known, LAST if RANK == 1 else -1, byref(grown), None)
    use_and_destroy(grown)
    if RANK != 1:
        use_and_destroy(shrunk, [rank for rank in range(RANKS) if rank != 1])


def non_blocking_calls_return_before_the_peers_come() -> None:
    name, comm, child = unique_id("non-blocking"), c_void_p(), c_void_p()
    for turn in range(RANKS):
        if turn == RANK:
            nccl("ncclCommInitRankConfig", byref(comm), RANKS, name, RANK, config(False))
        share(f"turn-{turn}", b"")
    settle(comm)
    nccl("ncclCommSplit", comm, 5 if RANK else NO_COLOR, -RANK, byref(child), None)
    if RANK:
        until(lambda: child.value, pause=0)  # As PyTorch does, which never asks the parent.
        settle(child)
        use_and_destroy(child, range(1, RANKS))
    settle(comm)
    assert RANK or child.value is None
    use_and_destroy(comm)


def leave_rank_0_waiting(name: str, comm: c_void_p, vector: Vector) -> None:
    if RANK == 0:
        vector.sum_to(vector, comm, vector.stream)
        time.sleep(0.1)
        assert CUDA.cuStreamQuery(vector.stream) == NOT_READY
    share(f"waiting-{name}", b"")


def nccl_refuses_bad_arguments_and_abort_ends_a_waiting_call() -> None:
    comm, vector = connect("abort"), Vector()
    call = (vector.address, vector.count, INT32, RANKS, comm, vector.stream)
    assert try_nccl("ncclBcast", *call) == INVALID_ARGUMENT
    leave_rank_0_waiting("abort", comm, vector)
    nccl("ncclCommAbort", comm)
    cuda("cuStreamSynchronize", vector.stream)


def only_a_valid_revoke_ends_calls() -> None:
    comm, vector = connect("revoke"), Vector(1 << RANK)
    assert RANK or try_nccl("ncclCommRevoke", comm, 7) == INVALID_ARGUMENT
    vector.sum_to(vector, comm, vector.stream)
    vector.expect(total(), vector.stream)
    leave_rank_0_waiting("revoke", comm, vector)
    nccl("ncclCommRevoke", comm, 0)
    cuda("cuStreamSynchronize", vector.stream)
    nccl("ncclCommDestroy", comm)


def a_shrink_that_aborts_ends_a_waiting_call() -> None:
    comm, vector, shrunk = connect("shrink"), Vector(), c_void_p()
    leave_rank_0_waiting("shrink", comm, vector)
    if RANK != LAST:
        nccl("ncclCommShrink", comm, byref(c_int(LAST)), 1, byref(shrunk), None, SHRINK_ABORT)
        cuda("cuStreamSynchronize", vector.stream)
        use_and_destroy(shrunk, range(LAST))
    nccl("ncclCommAbort", comm)


def a_dead_peer_is_an_asynchronous_error() -> None:
    comm = connect("death")
    share("alive", b"")
    if RANK == LAST:
        print("wrong: 0", flush=True)
        os._exit(0)
    until(lambda: state(comm) == REMOTE_ERROR)
    nccl("ncclCommAbort", comm)


def one_thread_drives_two_ranks() -> None:
    """Both ranks are on this GPU, which only the stand-in NCCL allows."""
    comms, vectors = (c_void_p * 2)(), [Vector(1), Vector(2)]
    nccl("ncclCommInitAll", comms, 2, None)
    nccl("ncclGroupStart")
    for comm, vector in zip(comms, vectors, strict=True):
        vector.sum_to(vector, c_void_p(comm), vector.stream)
    nccl("ncclGroupEnd")
    for comm, vector in zip(comms, vectors, strict=True):
        vector.expect(3, vector.stream)
        nccl("ncclCommDestroy", c_void_p(comm))


def calls_reach_nccl_with_their_arguments() -> None:
    """The stand-in NCCL compares each call with the one that it is told to expect."""
    comm, source, target = connect("passed-on"), Vector(), Vector()
    # No two integers are equal, so that a swap shows.
    buffers_and_type = (source.address, target.address, c_size_t(1000), FLOAT32)
    rest = (comm, source.stream)
    for name, op_or_root in (
        ("ncclAllReduce", (MAX,)),
        ("ncclReduceScatter", (MIN,)),
        ("ncclBroadcast", (1,)),
        ("ncclAllGather", ()),
        ("ncclAlltoAll", ()),
    ):
        arguments = (*buffers_and_type, *op_or_root, *rest)
        expected = (name.encode(), *buffers_and_type, *(op_or_root or (0,)), *rest)
        NCCL.stand_in_nccl_expect(*expected)
        assert try_nccl(name, *arguments) == 0, f"{name} was passed on with other arguments"
        assert not NCCL.stand_in_nccl_is_expecting(), f"{name} was not passed on"
        # The stand-in must notice a change in any one argument. These calls bypass the drop-in.
        for index in range(len(arguments)):
            NCCL.stand_in_nccl_expect(*expected)
            changed = (*arguments[:index], c_size_t(0), *arguments[index + 1 :])
            assert getattr(NCCL, f"p{name}")(*changed) == INVALID_USAGE, (name, index)

    NCCL.stand_in_nccl_expect(b"ncclReduce", *buffers_and_type, 100 * MAX + 1, *rest)
    assert try_nccl("ncclReduce", *buffers_and_type, MAX, 1, *rest) == 0
    assert not NCCL.stand_in_nccl_is_expecting()

    in_place = (target.address, c_size_t(1000), FLOAT32, 1, *rest)
    NCCL.stand_in_nccl_expect(b"ncclBroadcast", target.address, *in_place)
    assert try_nccl("ncclBcast", *in_place) == 0
    assert not NCCL.stand_in_nccl_is_expecting()
    nccl("ncclCommDestroy", comm)


def a_failed_exchange_of_addresses_fails_the_communicator() -> None:
    os.environ["STAND_IN_NCCL_REFUSES"] = "1"
    comm, vector = c_void_p(), Vector()
    name = unique_id("refused")
    assert try_nccl("ncclCommInitRank", byref(comm), RANKS, name, RANK) == REMOTE_ERROR
    call = (vector.address, vector.address, vector.count, INT32, SUM, comm, vector.stream)
    assert state(comm) == try_nccl("ncclAllReduce", *call) == REMOTE_ERROR
    nccl("ncclCommAbort", comm)


def main() -> None:
    select_gpu()
    if sys.argv[1:] == ["failures"]:
        nccl_refuses_bad_arguments_and_abort_ends_a_waiting_call()
        only_a_valid_revoke_ends_calls()
        a_shrink_that_aborts_ends_a_waiting_call()
        a_dead_peer_is_an_asynchronous_error()
    elif sys.argv[1:] == ["one-thread"]:
        one_thread_drives_two_ranks()
    elif sys.argv[1:] == ["passed-on"]:
        calls_reach_nccl_with_their_arguments()
    elif sys.argv[1:] == ["one-rank-lacks-sms"]:
        os.environ["GENEVER_SMS"] = "200" if RANK == 1 else "0"
        calls_reach_nccl_with_their_arguments()
    elif sys.argv[1:] == ["refused"]:
        a_failed_exchange_of_addresses_fails_the_communicator()
    else:
        comm = connect("world")
        the_first_call_is_captured_and_replayed(comm)
        calls_keep_their_order_across_streams(comm)
        a_group_runs_at_its_end_beside_sends_and_receives(comm)
        the_two_broadcast_calls_meet(comm)
        a_window_serves_until_it_is_deregistered(comm)
        every_way_makes_a_communicator(comm)
        non_blocking_calls_return_before_the_peers_come()
        use_and_destroy(comm)
    print("wrong: 0")


if __name__ == "__main__":
    main()
