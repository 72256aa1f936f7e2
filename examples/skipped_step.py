"""A rank whose loss is not finite skips backward(), and the others do not.

RANKCHECK=1 torchrun --nproc-per-node 2 examples/skipped_step.py [--fix]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FIX = "--fix" in sys.argv


def on_any_rank(flag):
    votes = torch.tensor(int(flag))
    dist.all_reduce(votes)
    return bool(votes)


def train(rank):
    model = DistributedDataParallel(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(10):
        batch = torch.randn(4, 8)
        if (rank, step) == (1, 6):
            batch[0, 0] = torch.nan  # a corrupt sample
        loss = model(batch).square().mean()
        skip = not loss.isfinite()
        if FIX:
            skip = on_any_rank(skip)
        if not skip:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        dist.all_reduce(loss.detach().nan_to_num())  # for the log


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    train(dist.get_rank())
    dist.destroy_process_group()
