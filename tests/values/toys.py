"""What the programs of these tests train. Their ranks import it."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.norm, self.head = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.norm(self.body(x))).square().mean()


def batches(seed, steps=8):
    return torch.randn(steps, 4, 8, generator=torch.Generator().manual_seed(seed + 1))


def sgd(model, **settings):
    return torch.optim.SGD(model.parameters(), lr=0.05, **settings)


def descend(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def train(model, optimizer, data):
    for batch in data:
        model(batch).backward()
        descend(optimizer)


def reduce_gradients(model, group=None):
    for parameter in model.parameters():
        torch.distributed.all_reduce(parameter.grad, group=group)
