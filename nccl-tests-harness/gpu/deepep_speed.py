"""Times DeepEP's FP8 dispatch and BF16 combine between two ranks, and checks their results.

The kernels are timed by DeepEP's own profiling loop, as in its test_ep.py.
"""

from collections.abc import Callable
from typing import Any

import deep_ep
import torch
import torch.distributed as dist
from deep_ep.utils.envs import init_dist
from deep_ep.utils.math import per_token_cast_back, per_token_cast_to_fp8
from deep_ep.utils.testing import bench_kineto

HIDDEN, EXPERTS, TOP_K, SMS = 7168, 64, 6, 16
RUNS, CALLS_OF_A_RUN, REPLAYS = 3, 6, 21
IDLE_SECONDS = 0.02


def report(name: str, microseconds: float) -> None:
    print(f"measured: {name}, us = {microseconds}", flush=True)


class Layer:
    """One rank's tokens, and the buffer through which they reach their experts."""

    def __init__(self, group: dist.ProcessGroup, tokens: int) -> None:
        self.tokens = tokens
        self.buffer = deep_ep.ElasticBuffer(
            group,
            num_max_tokens_per_rank=tokens,
            hidden=HIDDEN,
            prefer_overlap_with_compute=False,
            explicitly_destroy=True,
        )
        self.x = per_token_cast_to_fp8(torch.randn(tokens, HIDDEN))
        self.weights, experts = torch.rand(tokens, EXPERTS, dtype=torch.float32).topk(TOP_K)
        self.experts = experts.to(deep_ep.topk_idx_t)
        # A token comes back once from each rank that holds any of its experts.
        owners = experts // (EXPERTS // group.size())
        visits = [(owners == rank).any(dim=1, keepdim=True) for rank in range(group.size())]
        self.copies = torch.stack(visits).sum(dim=0).bfloat16()

    def dispatch(self, cpu_sync: bool = True) -> Any:
        return self.buffer.dispatch(
            self.x,
            topk_idx=self.experts,
            topk_weights=self.weights,
            num_experts=EXPERTS,
            expert_alignment=128,
            num_sms=SMS,
            do_cpu_sync=cpu_sync,
        )

    def combine(self, values: torch.Tensor, weights: torch.Tensor, handle: Any) -> torch.Tensor:
        return self.buffer.combine(values, handle, topk_weights=weights, num_sms=SMS)[0]

    def time_kernel(self, name: str, call: Callable[[], Any]) -> None:
        for _ in range(RUNS):
            seconds = bench_kineto(
                call,
                f"{name}_impl",
                num_tests=CALLS_OF_A_RUN,
                barrier_comm_profiling=True,
                barrier=self.buffer.barrier,
            )
            assert seconds > 0, f"the profiler saw no {name} kernel"
            report(f"{name} of {self.tokens} tokens", seconds * 1e6)

    def time_kernels(self) -> int:
        """Returns how many values came back wrong."""
        self.time_kernel("dispatch", self.dispatch)
        received, _, weights, handle, _ = self.dispatch()
        values = per_token_cast_back(*received)
        self.time_kernel("combine", lambda: self.combine(values, weights, handle))
        expected = per_token_cast_back(*self.x) * self.copies
        return int((self.combine(values, weights, handle) != expected).sum())

    def time_graph(self) -> int:
        """Times a dispatch and a combine in one graph. Returns how many values came back wrong."""
        ones = torch.ones(self.tokens * dist.get_world_size(), HIDDEN)

        def step() -> torch.Tensor:
            _, _, weights, handle, _ = self.dispatch(cpu_sync=False)
            return self.combine(ones, weights, handle)

        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            combined = step()
        combined.zero_()
        for name, idle in [("back to back", 0), ("after 20 ms", cycles_in(IDLE_SECONDS))]:
            # The GPU does the waiting, so that the ranks stay in step.
            spans = [(timing_event(), timing_event()) for _ in range(REPLAYS)]
            torch.cuda._sleep(cycles_in(IDLE_SECONDS))
            graph.replay()
            for start, end in spans:
                torch.cuda._sleep(idle)
                start.record()
                graph.replay()
                end.record()
            torch.cuda.synchronize()
            for start, end in spans:
                report(f"graph {name}", start.elapsed_time(end) * 1e3)
        return int((combined != self.copies).sum())


def timing_event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)


def cycles_in(seconds: float) -> int:
    return int(seconds * 1e3 * torch.cuda.get_device_properties(0).clock_rate)


def main() -> None:
    # The harness starts each rank as a node of one process.
    _, _, group = init_dist(0, 1)
    wrong = 0
    for tokens in (128, 4096):
        layer = Layer(group, tokens)
        # The graph comes first, since the profiler slows launches down once it has been attached.
        if tokens == 128:
            wrong += layer.time_graph()
        wrong += layer.time_kernels()
        layer.buffer.destroy()
    print(f"wrong: {wrong}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
