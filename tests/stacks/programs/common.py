"""What the training programs share."""

import contextlib
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

MISTAKE = os.environ.get("MISTAKE", "")
RANK = int(os.environ["RANK"])


@contextlib.contextmanager
def process_group():
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    yield
    dist.destroy_process_group()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


def dataset(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(size, 8, generator=generator), torch.randint(4, (size,), generator=generator))


def batches(count, size=4, seed=RANK):
    inputs, targets = dataset(count * size, seed).tensors
    return list(zip(inputs.split(size), targets.split(size)))


def save_result(*values):
    """Write the exact bytes of this rank's tensors and numbers."""
    with open(f"result-{RANK}", "wb") as file:
        for value in values:
            tensor = value.detach() if torch.is_tensor(value) else torch.tensor(value, dtype=torch.float64)
            local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            file.write(local.numpy().tobytes())
