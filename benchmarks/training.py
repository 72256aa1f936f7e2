"""Step time of a small transformer under DDP and FSDP2, against unchecked."""

import statistics
import sys
import time

from benchmarks.figures import Figure
from benchmarks.launch import answer, in_turns, turns

TARGETS = {"strict": 1.03, "watch": 1.01}


def rank_main(style: str) -> None:
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True) for _ in range(4)]
    model: nn.Module = nn.Sequential(nn.Embedding(1000, 128), *blocks, nn.Linear(128, 1000))
    if style == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
    optimizer, tokens = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randint(1000, (8, 64))
    for _ in turns():
        times = []
        for _ in range(4):
            began = time.perf_counter()
            nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.perf_counter() - began)
        answer(statistics.mean(times[1:]) * 1e3)


def measure() -> list[Figure]:
    figures = []
    for style in ("DDP", "FSDP2"):
        runs = [in_turns(__name__, [style], 2, ["unchecked", *TARGETS], 21) for _ in range(3)]
        figures.append(Figure(f"{style} step, unchecked", [statistics.median(run["unchecked"]) for run in runs], "ms"))
        for mode, target in TARGETS.items():
            ratios = [statistics.median(t / bare for t, bare in zip(run[mode], run["unchecked"])) for run in runs]
            figures.append(Figure(f"{style} step against unchecked, {mode}", ratios, target=target))
    return figures


if __name__ == "__main__":
    rank_main(sys.argv[1])
