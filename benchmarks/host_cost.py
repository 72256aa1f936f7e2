"""CPU time added to an async call, as a multiple of what a hook that only forwards adds.

A GPU backend returns once a call is queued, so this is what checking costs there. The backend moves no data, the
calls come from 40 frames deep, and the time is the whole process's, background threads included.

That backend's handles have a `wait` of their own, which rankcheck does not see. The "waited" pattern calls `Work.wait`,
as the handles of Gloo and NCCL do.
"""

import itertools
import os
import statistics
import sys
import time

from benchmarks.figures import Figure
from benchmarks.launch import answer, in_turns, turns

CALLS, DEPTH = 500, 40
PATTERNS = {
    "repeated": "a repeated call",
    "waited": "a repeated call and its wait",
    "logging": "a logging call every 50 steps",
    "changing": "no call repeats",
}
TARGETS = {"strict": 3.5, "watch": 3.0}


def rank_main(pattern: str) -> None:
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import _create_fake_pg

    if "BENCHMARK_FORWARDING_HOOK" in os.environ:
        onward = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        redispatch = torch.ops.c10d.allreduce_.default._handle.redispatch_boxed
        hook = torch.library.Library("c10d", "IMPL")
        hook.impl("allreduce_", lambda keys, *args: redispatch(keys & onward, *args), "BackendSelect", with_keyset=True)
    dist.Backend.register_backend("idle", _create_fake_pg, extended_api=True, devices=["cpu"])
    dist.init_process_group("idle")
    memory, numbers = torch.zeros(1 << 20), itertools.count()

    def burst(depth: int) -> None:
        if depth:
            return burst(depth - 1)
        for number, tensor in calls:
            work = dist.all_reduce(tensor, async_op=True)
            dist.Work.wait(work) if pattern == "waited" else work.wait()
            if pattern == "logging" and number % (50 * 8) == 0:
                dist.all_reduce(memory[:1], async_op=True).wait()
        return None

    for _ in turns():
        calls = [(n, memory[: 256 + (n if pattern == "changing" else n % 8)]) for n in itertools.islice(numbers, CALLS)]
        began = time.process_time()
        burst(DEPTH)
        time.sleep(0.25)  # work that was put off still counts
        answer((time.process_time() - began) / CALLS * 1e6)


def measure() -> list[Figure]:
    figures = []
    for pattern, size in (("repeated", 2), ("repeated", 8), ("waited", 2), ("logging", 2), ("changing", 2)):
        runs = in_turns(__name__, [pattern], size, ["unchecked", "forwarding hook", *TARGETS], 14)
        bare, hook, *checked = (times[2:] for times in runs.values())
        what, floor = f"{PATTERNS[pattern]}, {size} ranks", statistics.median(hook) - statistics.median(bare)
        figures.append(Figure(f"CPU added by a forwarding hook, {what}", [floor], "µs"))
        for (mode, target), times in zip(TARGETS.items(), checked):
            added = [each - statistics.median(bare) for each in times]
            figures.append(Figure(f"CPU added, {what}, {mode}", added, "µs"))
            multiples = [each / floor for each in added]
            figures.append(
                Figure(f"times the hook, {what}, {mode}", multiples, target=target if pattern == "repeated" else None)
            )
    return figures


if __name__ == "__main__":
    rank_main(sys.argv[1])
