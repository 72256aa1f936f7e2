"""Under FSDP, a rank whose batch has no image skips the vision tower.

RANKCHECK=1 torchrun --nproc-per-node 2 examples/skipped_module.py [--fix]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

FIX = "--fix" in sys.argv


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision = nn.Linear(8, 8)
        self.text = nn.Linear(8, 8)

    def forward(self, tokens, image):
        has_image = image is not None
        if has_image:
            tokens = tokens + self.vision(image)
        elif FIX:
            tokens = tokens + 0 * self.vision(torch.zeros_like(tokens))
        return self.text(tokens)


def train(rank):
    model, mesh = Captioner(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model.vision, model.text, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        image = None if (rank, step) == (1, 3) else torch.randn(4, 8)
        model(torch.randn(4, 8), image).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    train(dist.get_rank())
    dist.destroy_process_group()
