"""Score the straggler warning on 50 seeded jobs, with a planted delay or none. All work is done by sleeping."""

import inspect
import json
import os
import random
import sys
import time
from dataclasses import dataclass

from benchmarks.figures import Figure
from benchmarks.launch import answer, launch, turns

JOBS, RANKS, SECONDS = 50, 4, 4.0
STYLES = ("ddp", "all_reduce", "async", "pipeline", "two groups")
HARMLESS = ("nothing", "a checkpoint", "pauses that move")


@dataclass(frozen=True)
class Plan:
    seed: int
    style: str
    step: float  # seconds of work on each rank, which vary by 10% either way
    slow_rank: int | None = None
    slow_part: str = ""
    delay: float = 0.0  # as a share of the step's length
    disturbance: str = "nothing"


def plan(seed: int) -> Plan:
    chance, style = random.Random(seed), STYLES[seed % len(STYLES)]
    step = chance.uniform(0.04, 0.12)
    if seed // len(STYLES) % 5 < 2:
        return Plan(seed, style, step, disturbance=HARMLESS[seed % len(HARMLESS)])
    return Plan(seed, style, step, chance.randrange(RANKS), chance.choice(list(PARTS)), chance.uniform(0.3, 0.6))


def decode(seconds: float) -> None:
    time.sleep(seconds)


def compute(seconds: float) -> None:
    time.sleep(seconds)


def log(seconds: float) -> None:
    time.sleep(seconds)


PARTS = {"decode": (decode, 0.25), "compute": (compute, 0.75), "log": (log, 0.0)}


def train(job: Plan, rank: int) -> None:
    import torch
    import torch.distributed as dist

    own, shared = random.Random(job.seed * RANKS + rank), random.Random(job.seed)
    tensor, microbatches = torch.ones(256), 4
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 8)) if job.style == "ddp" else None
    splits = ([[0, 1], [2, 3]], [[0, 2], [1, 3]]) if job.style == "two groups" else ()
    groups = [dist.new_subgroups_by_enumeration(split)[0] for split in splits]
    bubble = (microbatches + RANKS - 1) / microbatches if job.style == "pipeline" else 1.0

    def work(share: float) -> None:
        for name, (part, usual) in PARTS.items():
            delay = job.delay * bubble * ((rank, name) == (job.slow_rank, job.slow_part))
            part(job.step * share * (usual * own.uniform(0.9, 1.1) + delay))

    steps = round(SECONDS / (job.step * bubble * (1 + job.delay)))
    for step in range(steps):
        if job.disturbance == "a checkpoint" and (rank, step) == (0, steps // 2):
            time.sleep(1.0)
        if job.disturbance == "pauses that move" and shared.randrange(RANKS) == rank:
            time.sleep(job.step / 2)
        if job.style == "pipeline":
            for _ in range(microbatches):
                if rank:
                    dist.recv(tensor, rank - 1)
                work(1 / microbatches)
                if rank < RANKS - 1:
                    dist.send(tensor, rank + 1)
            dist.barrier()
        elif job.style == "async":
            work(0.9)
            handle = dist.all_reduce(tensor, async_op=True)
            time.sleep(0.05 * job.step)
            handle.wait()
        else:
            work(1.0)
            if model:
                model(tensor).sum().backward()
            for group in groups or [None] * (model is None):
                dist.all_reduce(tensor, group=group)


def rank_main() -> None:
    import torch.distributed as dist

    store, rank, _ = next(dist.rendezvous("env://"))
    for seed, _ in enumerate(turns()):
        dist.init_process_group("gloo", store=dist.PrefixStore(str(seed), store), rank=rank, world_size=RANKS)
        train(plan(seed), rank)
        dist.destroy_process_group()
        answer(None)


def measure() -> list[Figure]:
    missed, false = [], []
    with launch(__name__, [], RANKS, os.environ.get("BENCHMARK_MODE", "strict")) as ranks:
        ranks.read()
        for job in map(plan, range(JOBS)):
            ranks.take_turn()
            warnings = []
            for path in ranks.folder.glob("warning-*.json"):
                warnings.append(json.loads(path.read_text()))
                path.unlink()
            said = [(w["suspects"], [frame["line"] for frame in w["activities"][0]["frames"]]) for w in warnings]
            line = job.slow_part and inspect.getsourcelines(PARTS[job.slow_part][0])[1] + 1
            wrong = said != ([([job.slow_rank], [line])] if line else [])
            (missed if line else false).append(wrong)
            if wrong:
                print(job, [warning["headline"] for warning in warnings], file=sys.stderr)
    return [
        Figure(f"wrong or no rank and line, of {len(missed)}", [100 * sum(missed) / len(missed)], "%", 5),
        Figure(f"balanced jobs with a warning, of {len(false)}", [sum(false)], "jobs", 0),
    ]


if __name__ == "__main__":
    rank_main()
