"""Time short all-reduces: in a graph beside PyTorch's one-shot kernel, and in a group.

The graph runs bf16 sums in ordinary memory, and PyTorch's kernel the same from symmetric memory.
"""

import os
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
CALLS, REPLAYS, RUNS = 100, 10, 5


def microseconds(work: Callable[[], object], repeats: int) -> float:
    dist.barrier()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / repeats


def captured(call: Callable[[], object]) -> torch.cuda.CUDAGraph:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()
    return graph


def in_graphs(kib: int) -> int:
    """Print the times of one size, and return the number of wrong elements."""
    group = dist.group.WORLD.group_name
    ordinary = torch.zeros(512 * kib, dtype=torch.bfloat16, device="cuda")
    shared = symmetric.empty(len(ordinary), dtype=torch.bfloat16, device="cuda").fill_(RANK + 1)
    symmetric.rendezvous(shared, group)
    result = torch.empty_like(ordinary)
    one_shot = partial(torch.ops.symm_mem.one_shot_all_reduce_out, shared, "sum", group, result)
    calls = {"all_reduce": partial(dist.all_reduce, ordinary), "one-shot": one_shot}
    graphs = {name: captured(call) for name, call in calls.items()}
    for _ in range(RUNS):
        for name, graph in graphs.items():
            each = microseconds(graph.replay, REPLAYS) / CALLS
            print(f"measured: {kib:3} KiB in a graph, {name}, us = {each}")
    dist.all_reduce(ordinary.fill_(RANK + 1))
    return int((torch.cat([ordinary, result]) != RANKS * (RANKS + 1) // 2).sum())


def in_a_group() -> None:
    tensors = [torch.zeros(1024, device="cuda") for _ in range(64)]

    def group() -> None:
        with dist._coalescing_manager():
            for tensor in tensors:
                dist.all_reduce(tensor)

    for _ in range(RUNS):
        print(f"measured: 64 of 4 KiB in a group, us = {microseconds(group, 20)}")


def main() -> None:
    store = f"file://{os.environ['HARNESS_FOLDER']}/store"
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", init_method=store, rank=RANK, world_size=RANKS)
    wrong = sum(in_graphs(kib) for kib in (1, 16, 64, 256))
    in_a_group()
    print(f"wrong: {wrong}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
