"""Memory added after a million calls with varying shapes, and after 1,000 groups."""

import os
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.launch import answer, launch

STAGES = ("100,000 calls", "1,000,000 calls", "those and 1,000 groups")


def _resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def rank_main() -> None:
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import _create_fake_pg

    # A backend that moves no data: the check is the same, and a million calls take minutes, not an hour.
    dist.Backend.register_backend("idle", _create_fake_pg, extended_api=True, devices=["cpu"])
    dist.init_process_group("idle")
    data, store, sizes = torch.zeros(1), dist.group.WORLD.get_group_store(), []
    for call in range(1_000_000):
        dist.all_reduce(data.expand(2 + call // 8))
        if call % 1000 == 0:  # a real backend would keep the ranks in step
            store.set(f"{dist.get_rank()}/{call}", "")
            store.wait([f"{1 - dist.get_rank()}/{call}"])
        if call in (99_999, 999_999):
            sizes.append(_resident_megabytes())
    for _ in range(1000):
        group = dist.new_group(backend="gloo")
        dist.barrier(group)
        dist.destroy_process_group(group)
    answer([*sizes, _resident_megabytes()])
    input()


def measure() -> list[Figure]:
    sizes = {}
    for checker in ("unchecked", "strict", "watch"):
        with launch(__name__, [], 2, checker) as ranks:
            sizes[checker] = [max(stage) for stage in zip(*ranks.read())]
    return [
        Figure(f"memory added after {stage}, {mode}", [checked - bare], "MB", 30)
        for mode in ("strict", "watch")
        for stage, checked, bare in zip(STAGES, sizes[mode], sizes["unchecked"])
    ]


if __name__ == "__main__":
    rank_main()
