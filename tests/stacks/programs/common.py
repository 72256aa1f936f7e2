"""What the training programs share."""

import contextlib
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

MISTAKE = os.environ.get("MISTAKE", "")
TUNED = bool(os.environ.get("TUNED"))  # with torch.compile, bfloat16 and a fused optimizer
DTYPE = torch.bfloat16 if TUNED else torch.float32
RANK = int(os.environ["RANK"])


@contextlib.contextmanager
def process_group():
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    yield
    dist.destroy_process_group()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).to(DTYPE)


def compiled(model):
    return torch.compile(model, backend="aot_eager") if TUNED else model


def optimizer_for(model, kind, lr):
    # On a CPU, fused SGD leaves bfloat16 parameters as they are.
    return torch.optim.AdamW(model.parameters(), lr, fused=True) if TUNED else kind(model.parameters(), lr)


def dataset(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, 8, generator=generator).to(DTYPE)
    return TensorDataset(inputs, torch.randint(4, (size,), generator=generator))


def batches(count, size=4, seed=RANK):
    inputs, targets = dataset(count * size, seed).tensors
    return list(zip(inputs.split(size), targets.split(size)))


def save_result(*values):
    """Write the exact bytes of this rank's tensors and numbers."""
    with open(f"result-{RANK}", "wb") as file:
        for value in values:
            tensor = value.detach() if torch.is_tensor(value) else torch.tensor(value, dtype=torch.float64)
            local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            file.write(local.reshape(-1).view(torch.uint8).numpy().tobytes())
