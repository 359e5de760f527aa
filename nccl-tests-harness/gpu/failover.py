"""Sum vectors through the drop-in while each of two links is cut and restored."""

import two_links
from raw_nccl import RANK, connect, nccl, select_gpu, settle
from vectors import Vector, total

STEPS = 15
COUNT = 1 << 19


def main() -> None:
    two_links.lay()
    select_gpu()
    comm, vector = connect("failover"), Vector(count=COUNT)
    # Each of two ranks sends as many bytes as the vector has. The last of them may leave late.
    for step in two_links.steps_with_cuts(STEPS, 3 * COUNT):
        vector.fill((1 + step) << RANK, vector.stream)
        vector.sum_to(vector, comm, vector.stream)
        vector.expect((1 + step) * total(), vector.stream)
    settle(comm)
    nccl("ncclCommDestroy", comm)
    print("wrong: 0")


if __name__ == "__main__":
    main()
