"""Trains a small model with DistributedDataParallel. Nothing here knows of Genever.

genever run -- torchrun --standalone --nproc-per-node 2 examples/ddp.py
"""

import argparse
import os
import socket

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small model on every rank.")
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps

    local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if gpus == 0:
        raise SystemExit("This example needs a GPU.")
    if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:
        # NCCL refuses two ranks of one host on one GPU, so each poses as a host of its own, and
        # they talk through the network. They take turns on the GPU unless MPS is running.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{local_rank}"
        os.environ["NCCL_NVLS_ENABLE"] = "0"
    device = torch.device("cuda", local_rank % gpus)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    rank = dist.get_rank()

    layers = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    torch.manual_seed(rank)
    for step in range(1, steps + 1):
        batch = torch.randn(256, WIDTH, device=device)
        loss = nn.functional.mse_loss(model(batch), batch.roll(1, dims=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step == 1 or step % 50 == 0):
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

    # The ranks saw different data, so their weights agree only if every gradient arrived.
    mine = nn.utils.parameters_to_vector(model.parameters()).detach()
    first = mine.clone()
    dist.broadcast(first, src=0)
    agree = torch.equal(mine, first)
    dist.destroy_process_group()
    if not agree:
        raise SystemExit(f"rank {rank}: the weights differ from those of rank 0")
    print(f"rank {rank}: the weights agree")


if __name__ == "__main__":
    main()
