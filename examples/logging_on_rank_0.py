"""A helper that averages over all ranks is called under `if rank == 0`.

RANKCHECK=1 torchrun --nproc-per-node 2 examples/logging_on_rank_0.py [--fix]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FIX = "--fix" in sys.argv


def average(value):
    total = value.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def train(rank):
    model = DistributedDataParallel(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, 21):
        loss = model(torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and (rank == 0 or FIX):
            mean_loss = average(loss)
            if rank == 0:
                print(f"step {step}: loss {mean_loss:.3f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    train(dist.get_rank())
    dist.destroy_process_group()
