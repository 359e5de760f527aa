"""Train a small model with DistributedDataParallel, and print each step's loss exactly."""

import os

import torch
import torch.distributed as dist
from torch import nn

STEPS = 20
WIDTH = 1024


def main() -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = f"file://{os.environ['HARNESS_FOLDER']}/store"
    device = torch.device("cuda", 0)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=ranks)

    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    # Each rank has data of its own, so a lost gradient changes the losses.
    torch.manual_seed(1 + rank)
    for _ in range(STEPS):
        batch = torch.randn(64, WIDTH).to(device)
        loss = nn.functional.mse_loss(model(batch), batch.roll(1, dims=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss: {loss.item().hex()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
