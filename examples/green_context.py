"""Time a small all-reduce while matrix products fill the GPU.

    export GENEVER_COLLECTIVES=always
    genever run -- torchrun --nproc-per-node 2 examples/green_context.py plain
    genever run -- torchrun --nproc-per-node 2 examples/green_context.py priority
    GENEVER_SMS=8 genever run -- torchrun --nproc-per-node 2 examples/green_context.py green

With GENEVER_SMS, Genever's kernels have SMs of their own. The application's part is one line: it
computes on a stream from `genever_compute_stream_create`, which keeps off those SMs.
"""

import argparse
import ctypes
import os
import time

import torch
import torch.distributed as dist

SAMPLES = 500
WARM_UP = 10
SIDE = 8192


def compute_stream() -> torch.cuda.Stream:
    """Return a stream on the SMs that Genever has not reserved."""
    genever, stream = ctypes.CDLL(None), ctypes.c_void_p()  # `genever run` has preloaded it.
    if genever.genever_compute_stream_create(ctypes.byref(stream)) != 0:
        raise RuntimeError("Genever has no compute stream; its log says why")
    return torch.cuda.ExternalStream(stream.value or 0)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a small all-reduce beside matrix products.")
    parser.add_argument("way", choices=["plain", "priority", "green"])
    parser.add_argument("--init-method", default="env://", help="as for init_process_group")
    arguments = parser.parse_args()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl", init_method=arguments.init_method, rank=rank, world_size=ranks)

    matrix = torch.randn(SIDE, SIDE, device="cuda", dtype=torch.bfloat16)
    product, vector = torch.empty_like(matrix), torch.empty(256, device="cuda")
    compute = compute_stream() if arguments.way == "green" else torch.cuda.Stream()
    communicate = torch.cuda.Stream(priority=-1 if arguments.way == "priority" else 0)
    ones = torch.ones_like(vector, device="cpu")
    torch.cuda.synchronize()

    products: list[torch.cuda.Event] = []
    times, wrong = [], 0
    for _ in range(WARM_UP + SAMPLES):
        vector.copy_(ones)  # A copy from the host needs no SM.
        torch.cuda.current_stream().synchronize()
        products = [event for event in products if not event.query()]
        with torch.cuda.stream(compute):
            while len(products) < 4:
                torch.matmul(matrix, matrix, out=product)
                products.append(compute.record_event())
        with torch.cuda.stream(communicate):
            start = time.perf_counter()
            dist.all_reduce(vector)
            communicate.synchronize()
            times.append(1e6 * (time.perf_counter() - start))
        wrong += int((vector.cpu() != ranks).sum())

    times = sorted(times[WARM_UP:])
    if rank == 0:
        median, tail = times[SAMPLES // 2], times[SAMPLES * 99 // 100]
        print(f"figure: median {median:.0f} us, 99th percentile {tail:.0f} us")
    print(f"wrong: {wrong}")
    torch.cuda.synchronize()
    dist.destroy_process_group()
    raise SystemExit(1 if wrong else 0)


if __name__ == "__main__":
    main()
