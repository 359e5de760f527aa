"""Train a small transformer with DDP and then with FSDP, and print each step's loss."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

STEPS = 50
VOCABULARY = 64
WIDTH = 256
LENGTH = 32


def transformer() -> nn.Sequential:
    torch.manual_seed(0)
    blocks = [
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        for _ in range(2)
    ]
    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY)
    ).cuda()


def train(name: str, model: nn.Module) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    # Each rank has data of its own, so a lost gradient changes the losses.
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(STEPS):
        tokens = torch.randint(VOCABULARY, (8, LENGTH)).cuda()
        targets = (7 * tokens + 3) % VOCABULARY
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"{name} loss: {loss.item()!r}")


def main() -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = f"file://{os.environ['HARNESS_FOLDER']}/store"
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=ranks)
    train("ddp", nn.parallel.DistributedDataParallel(transformer()))
    sharded = transformer()
    for module in [*sharded[1:-1], sharded]:
        fully_shard(module)
    train("fsdp", sharded)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
