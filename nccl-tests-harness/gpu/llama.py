"""Train a small Llama with FSDP2 and tensor parallelism, and print each step's loss.

The argument is the number of neighbouring ranks that share each layer's tensors.
"""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)
from torch.nn import functional

STEPS = 30
VOCABULARY = 64
WIDTH = 512
HEAD = 64
LAYERS = 4
BATCH = 4
LENGTH = 128


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.query, self.key, self.value, self.out = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)
        )
        self.gate, self.up = (nn.Linear(WIDTH, 3 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        normed = self.before_attention(hidden)
        query, key, value = (
            project(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.out(heads.transpose(1, 2).flatten(-2))
        normed = self.before_mlp(hidden)
        return hidden + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def sharded_model(mesh: DeviceMesh) -> nn.Module:
    torch.manual_seed(0)
    layers = [Layer() for _ in range(LAYERS)]
    head = [nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, *head).cuda()
    for layer in layers:
        if mesh["tensor"].size() > 1:
            plan = {name: ColwiseParallel() for name in ("query", "key", "value", "gate", "up")}
            plan |= {name: RowwiseParallel() for name in ("out", "down")}
            parallelize_module(layer, mesh["tensor"], plan, src_data_rank=None)
        fully_shard(layer, mesh=mesh["data"])
    fully_shard(model, mesh=mesh["data"])
    return model


def main() -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = f"file://{os.environ['HARNESS_FOLDER']}/store"
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=ranks)
    dist.all_reduce(torch.zeros(1).cuda())
    shape = (ranks // int(sys.argv[1]), int(sys.argv[1]))
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("data", "tensor"))
    model = sharded_model(mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)
    # Each replica has data of its own, so a lost gradient changes the losses.
    torch.manual_seed(1 + mesh["data"].get_local_rank())
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH)).cuda()
        targets = (7 * tokens + 3) % VOCABULARY
        loss = functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        mean = loss.detach()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        print(f"llama loss: {mean.item()!r}")
        times.append(time.perf_counter() - start)
    print(f"measured: step, ms = {1e3 * statistics.median(times)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
