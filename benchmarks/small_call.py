"""Time added to a 1 KiB all_reduce, as a share of what DETAIL adds."""

import statistics
import time

from benchmarks.figures import Figure
from benchmarks.launch import answer, in_turns, turns

TARGETS = {"strict": 0.10, "watch": 0.03}
CHECKERS = ["unchecked", "DETAIL", *TARGETS]


def rank_main() -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    tensors = [torch.zeros(256 + i) for i in range(8)]
    for _ in turns():
        times = []
        for call in range(120):
            began = time.perf_counter()
            dist.all_reduce(tensors[call % 8])
            times.append(time.perf_counter() - began)
        answer(statistics.median(times[20:]) * 1e6)


def measure() -> list[Figure]:
    figures = []
    for size, rounds in ((2, 15), (4, 5)):
        runs = [in_turns(__name__, [], size, CHECKERS, rounds) for _ in range(3)]
        times = {checker: [statistics.median(run[checker]) for run in runs] for checker in CHECKERS}
        figures += [Figure(f"all_reduce, {size} ranks, {checker}", times[checker], "µs") for checker in CHECKERS]
        for mode, target in TARGETS.items():
            shares = [
                (t - bare) / (detail - bare)
                for t, bare, detail in zip(times[mode], times["unchecked"], times["DETAIL"])
            ]
            figures.append(Figure(f"share of what DETAIL adds, {size} ranks, {mode}", shares, target=target))
    return figures


if __name__ == "__main__":
    rank_main()
