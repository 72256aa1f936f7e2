"""The ranks' shards hold different numbers of batches, so one rank leaves the loop early.

RANKCHECK=1 torchrun --nproc-per-node 2 examples/uneven_loops.py [--fix]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FIX = "--fix" in sys.argv


def train(rank):
    model = DistributedDataParallel(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = torch.randn(11, 4, 8)[rank :: dist.get_world_size()]
    if FIX:
        batches = batches[: 11 // dist.get_world_size()]
    for batch in batches:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    train(dist.get_rank())
    dist.destroy_process_group()
