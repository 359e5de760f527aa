"""Sum one vector under PyTorch, in which only rank 0 calls NCCL before making the communicator."""

import os

import torch
import torch.distributed as dist

COUNT = 1 << 18


def main() -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = f"file://{os.environ['HARNESS_FOLDER']}/store"
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=ranks)
    vector = torch.full((COUNT,), 1 << rank, dtype=torch.int32).cuda()
    dist.all_reduce(vector)
    wrong = int((vector.cpu() != (1 << ranks) - 1).sum())
    dist.destroy_process_group()
    print(f"wrong: {wrong}")


if __name__ == "__main__":
    main()
