"""Rank 0 validates alone, through the DDP wrapper, while the others wait at a barrier.

RANKCHECK=1 torchrun --nproc-per-node 2 examples/validation_on_rank_0.py [--fix]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FIX = "--fix" in sys.argv


@torch.no_grad()
def validate(model):
    model.eval()
    loss = model(torch.randn(16, 8)).square().mean()
    model.train()
    return loss.item()


def train(rank):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(2):
        for batch in torch.randn(5, 4, 8):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        if rank == 0:
            loss = validate(model.module if FIX else model)
            print(f"epoch {epoch}: validation loss {loss:.3f}")
        dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    train(dist.get_rank())
    dist.destroy_process_group()
