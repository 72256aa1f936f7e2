"""How soon a fault is reported, and what a waiting rank costs."""

import os
import signal
import sys
import time

from benchmarks.figures import Figure
from benchmarks.launch import answer, launch, turns

AFTER_REPEATS = "mismatch after 300 repeated async calls"
CASES = [
    ("killed", "strict", 1), ("exited", "strict", 1), ("deadlock", "strict", 3),
    ("killed", "watch", 1), ("deadlock", "watch", 2), ("mismatch", "watch", 2),
    (AFTER_REPEATS, "strict", 2), (AFTER_REPEATS, "watch", 2),
]  # fmt: skip


def rank_main(fault: str) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    next(turns())
    dist.barrier()
    if fault == "slow":
        began, used = time.perf_counter(), time.process_time()
        time.sleep(10 * (rank == 2))
        dist.barrier()
        answer(100 * (time.process_time() - used) / (time.perf_counter() - began))
        input()
    if fault == AFTER_REPEATS:
        for call in range(400):
            if call == 300:
                answer(time.time())
            dtype = torch.int32 if (rank, call) == (2, 300) else torch.float32
            dist.all_reduce(torch.ones(2, dtype=dtype), async_op=True).wait()
    answer(time.time())
    if fault == "deadlock":
        dist.recv(torch.zeros(1), (rank + 1) % 3)
    if rank == 2 and fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if rank != 2 or fault != "exited":
        dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank == 2 else torch.float32))
        dist.barrier()


def _seconds_to_report(fault: str, mode: str) -> float:
    with launch(__name__, [fault], 3, mode) as ranks:
        ranks.read()
        began = min(ranks.take_turn())
        ranks.processes[0].wait(60)
        return float((ranks.folder / "report.json").stat().st_mtime - began)


def measure() -> list[Figure]:
    figures = [
        Figure(f"time to the report: {fault}, {mode}", [_seconds_to_report(fault, mode) for _ in range(3)], "s", target)
        for fault, mode, target in CASES
    ]
    with launch(__name__, ["slow"], 3, "strict") as ranks:
        ranks.read()
        return [*figures, Figure("a waiting rank's share of a core", ranks.take_turn()[:2], "%", 5)]


if __name__ == "__main__":
    rank_main(sys.argv[1])
