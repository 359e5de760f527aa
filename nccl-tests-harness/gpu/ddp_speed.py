"""Time DDP steps of a model with 101 M parameters, in turn on Genever and on NCCL's sockets."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 2048
BLOCKS = 3
BATCH = 1024
STEPS = 3


class Trainer:
    """The same model and data, on the network with the given name."""

    def __init__(self, network: str, rank: int) -> None:
        options = dist.ProcessGroupNCCL.Options()
        options.config.net_name = network
        group = dist.new_group(pg_options=options)
        torch.manual_seed(0)
        layers = nn.Sequential()
        for _ in range(BLOCKS):
            layers.append(nn.Linear(WIDTH, 4 * WIDTH, device="cuda")).append(nn.GELU())
            layers.append(nn.Linear(4 * WIDTH, WIDTH, device="cuda"))
        self.model = nn.parallel.DistributedDataParallel(layers, process_group=group)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5)
        torch.manual_seed(1 + rank)
        self.batch = torch.randn(BATCH, WIDTH, device="cuda")

    def run(self) -> tuple[float, float]:
        """Return the milliseconds of a step, and the last loss."""
        start = time.perf_counter()
        for _ in range(STEPS):
            loss = nn.functional.mse_loss(self.model(self.batch), self.batch.roll(1, dims=1))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / STEPS, loss.item()


def main() -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = f"file://{os.environ['HARNESS_FOLDER']}/store"
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=ranks)
    trainers = {network: Trainer(network, rank) for network in ("Genever", "Socket")}
    wrong = 0
    # The first run warms up.
    for run in range(1 + int(sys.argv[1])):
        results = {network: trainer.run() for network, trainer in trainers.items()}
        wrong += results["Genever"][1] != results["Socket"][1]
        if run > 0:
            for network, (milliseconds, _) in results.items():
                print(f"measured: step on {network}, ms = {milliseconds}")
    print(f"wrong: {wrong}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
