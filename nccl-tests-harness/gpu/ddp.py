"""Train a small model with DistributedDataParallel, and print each step's loss exactly.

With the argument `cut`, the two ranks train over links that are cut and restored: see two_links.py.
"""

import os
import sys

import torch
import torch.distributed as dist
import two_links
from torch import nn

STEPS = 20
WIDTH = 1024
# Each of two ranks sends 32 MiB in a step. The last of them may leave late.
STEP_BYTES = 24 << 20


def main() -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = f"file://{os.environ['HARNESS_FOLDER']}/store"
    has_cuts = sys.argv[1:] == ["cut"]
    if has_cuts:
        two_links.lay()
    device = torch.device("cuda", 0)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=ranks)

    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    # Each rank has data of its own, so a lost gradient changes the losses.
    torch.manual_seed(1 + rank)
    for _ in two_links.steps_with_cuts(STEPS, STEP_BYTES) if has_cuts else range(STEPS):
        batch = torch.randn(64, WIDTH).to(device)
        loss = nn.functional.mse_loss(model(batch), batch.roll(1, dims=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss: {loss.item().hex()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
