"""Time added to `import torch`, `init_process_group` and `new_group`."""

import gc
import os
import statistics
import subprocess
import sys
import time

from benchmarks.figures import Figure
from benchmarks.launch import answer, in_turns, launch, turns

_ENTRY_POINT = """
import os, time
began = time.perf_counter()
from rankcheck._autoload import on_import_torch
on_import_torch()
print((time.perf_counter() - began) * 1e3)
"""


def rank_main(what: str) -> None:
    import torch.distributed as dist

    if what == "new_group":
        dist.init_process_group("gloo")
    for _ in turns():
        if what == "init":
            gc.collect()  # one is due soon after importing torch, and would add 100 ms to whichever step it hit
            if os.environ["RANK"] != "0":
                time.sleep(0.2)  # a client that comes before the store backs off for a second
            began = time.perf_counter()
            dist.init_process_group("gloo")
            answer((time.perf_counter() - began) * 1e3)
        else:
            times = []
            for _ in range(10):
                began = time.perf_counter()
                group = dist.new_group()
                times.append(time.perf_counter() - began)
                dist.destroy_process_group(group)
            answer(statistics.median(times) * 1e3)


def _init_milliseconds(checker: str) -> float:
    with launch(__name__, ["init"], 2, checker) as ranks:
        ranks.read()
        return float(ranks.take_turn()[1])


def measure() -> list[Figure]:
    environment = {name: value for name, value in os.environ.items() if "RANKCHECK" not in name}
    imports = [float(subprocess.check_output([sys.executable, "-c", _ENTRY_POINT], env=environment)) for _ in range(7)]
    inits = [_init_milliseconds("strict") - _init_milliseconds("unchecked") for _ in range(5)]
    groups = in_turns(__name__, ["new_group"], 2, ["unchecked", "strict"], 10)
    return [
        Figure("added to `import torch`, switched off", imports, "ms", 5),
        Figure("added to `init_process_group`", inits, "ms", 100),
        Figure("added to `new_group`", [t - bare for t, bare in zip(groups["strict"], groups["unchecked"])], "ms", 5),
    ]


if __name__ == "__main__":
    rank_main(sys.argv[1])
