"""Predictions are gathered batch by batch, and one rank's last batch is short.

RANKCHECK=1 torchrun --nproc-per-node 2 examples/short_last_batch.py [--fix]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

FIX = "--fix" in sys.argv


def gather(predictions):
    parts = [torch.empty_like(predictions) for _ in range(dist.get_world_size())]
    if FIX:
        dist.all_gather_object(parts, predictions)
    else:
        dist.all_gather(parts, predictions)
    return torch.cat(parts)


@torch.no_grad()
def evaluate(rank):
    model = nn.Linear(8, 5)
    samples = torch.randn(47, 8)[rank :: dist.get_world_size()]
    gathered = []
    for batch in samples.split(8):
        gathered.append(gather(model(batch)))
    if rank == 0:
        print(f"{len(torch.cat(gathered))} predictions")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    evaluate(dist.get_rank())
    dist.destroy_process_group()
