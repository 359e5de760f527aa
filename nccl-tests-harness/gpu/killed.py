"""All-reduce in a loop until rank 1 kills itself. PyTorch must then end rank 0."""

import itertools
import os
import resource
import signal
import time

import torch
import torch.distributed as dist

FATAL_STEP = 5


def main() -> None:
    rank = int(os.environ["RANK"])
    # PyTorch ends a rank with abort().
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    store = f"file://{os.environ['HARNESS_FOLDER']}/store"
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=2)
    for step in itertools.count():
        tensor = torch.full((1 << 20,), 1.0 + rank, device="cuda")
        if rank == 1 and step == FATAL_STEP:
            time.sleep(0.2)
            print(f"killed at: {time.time()}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(tensor)
        print(f"sum: {tensor[-1].item()}", flush=True)


if __name__ == "__main__":
    main()
