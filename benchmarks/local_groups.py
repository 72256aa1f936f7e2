"""Store requests that `new_group` costs a rank on the embedded backend. They are counted, not timed."""

import multiprocessing
import os

import rankcheck.distributed as dist
from benchmarks.figures import Figure

SIZES = (4, 16, 64, 128)
MODES = {  # use_local_synchronization, TORCH_DIST_INIT_BARRIER
    "local synchronization": (True, False),
    "default": (False, False),
    "default with TORCH_DIST_INIT_BARRIER=1": (False, True),
}


def _rank(port: int, rank: int, size: int, local: bool, world_barrier: bool) -> None:
    os.environ.update(RANKCHECK="0", TORCH_DIST_INIT_BARRIER=str(int(world_barrier)))
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group(store=store, rank=rank, world_size=size)
    before = store.requests
    dist.new_group(range(size // 2), use_local_synchronization=local)
    store.set(f"requests/{rank}", str(store.requests - before))
    dist.barrier()
    dist.destroy_process_group()


def count(size: int, local: bool, world_barrier: bool = False) -> tuple[int, int]:
    """Return the most requests made by a member of a group of half the ranks, and by a rank outside it."""
    with dist.TCPStore("127.0.0.1", 0, is_master=True) as store:
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=_rank, args=(store.port, rank, size, local, world_barrier), daemon=True)
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        counts = [int(value) for value in store.multi_get([f"requests/{rank}" for rank in range(size)])]
        for process in ranks:
            process.join()
    return max(counts[: size // 2]), max(counts[size // 2 :])


def measure() -> list[Figure]:
    figures = []
    for mode, (local, world_barrier) in MODES.items():
        counts = {size: count(size, local, world_barrier) for size in SIZES}
        for size, (member, outsider) in counts.items():
            what, flat = f"new_group, {mode}, {size} ranks", counts[SIZES[0]][0]
            figures.append(Figure(f"{what}: a member", [member], "store requests", flat if local else None))
            figures.append(Figure(f"{what}: any other rank", [outsider], "store requests", 0 if local else None))
    return figures


if __name__ == "__main__":
    print("\n".join(figure.row() for figure in measure()))
