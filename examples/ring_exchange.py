"""Each rank passes its features to the next in a ring, and all of them send first.

RANKCHECK=1 torchrun --nproc-per-node 2 examples/ring_exchange.py [--fix]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

FIX = "--fix" in sys.argv


def pass_on(features, rank):
    following, preceding = (rank + 1) % dist.get_world_size(), (rank - 1) % dist.get_world_size()
    received = torch.empty_like(features)
    if FIX:
        exchange = [dist.P2POp(dist.isend, features, following), dist.P2POp(dist.irecv, received, preceding)]
        for work in dist.batch_isend_irecv(exchange):
            work.wait()
    else:
        dist.send(features, dst=following)
        dist.recv(received, src=preceding)
    return received


def train(rank):
    encoder = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.01)
    for batch in torch.randn(3, 4, 8):
        features = encoder(batch)
        negatives = pass_on(features.detach(), rank)
        (features @ negatives.T).logsumexp(1).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    train(dist.get_rank())
    dist.destroy_process_group()
