"""Check PyTorch's uneven all-to-all and its batches of sends and receives, also in a graph."""

import os

import torch
import torch.distributed as dist
from torch import Tensor

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def message(sender: int, receiver: int) -> Tensor:
    length = (0, 7, 1_000_003, 40_000)[(sender + 3 * receiver + sender * receiver) % 4]
    return torch.arange(length, device="cuda") + 10_000_000 * (RANKS * sender + receiver)


def main() -> None:
    store = f"file://{os.environ['HARNESS_FOLDER']}/store"
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", init_method=store, rank=RANK, world_size=RANKS)
    sent = [message(RANK, peer) for peer in range(RANKS)]
    expected = [message(peer, RANK) for peer in range(RANKS)]
    others = [peer for peer in range(RANKS) if peer != RANK]
    inputs, right = torch.cat(sent), torch.cat(expected)
    output, received = torch.empty_like(right), [torch.empty_like(it) for it in expected]

    def exchange() -> None:
        sizes = [[len(it) for it in tensors] for tensors in (expected, sent)]
        dist.all_to_all_single(output, inputs, *sizes)
        batch = [dist.P2POp(dist.irecv, received[peer], peer) for peer in others]
        batch += [dist.P2POp(dist.isend, sent[peer], peer) for peer in others]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    def count_wrong() -> int:
        pairs = [(output, right), *((received[peer], expected[peer]) for peer in others)]
        wrong = sum(int((got != wanted).sum()) for got, wanted in pairs)
        for got, _ in pairs:
            got.fill_(-1)
        return wrong

    exchange()
    wrong = count_wrong()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        exchange()
    for _ in range(3):
        graph.replay()
        wrong += count_wrong()
    del graph
    print(f"wrong: {wrong}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
