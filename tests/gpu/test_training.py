"""Training gives the same weights unchecked, in strict mode and in watch mode."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def ddp(rank, device):
    torch.manual_seed(rank)
    model = DDP(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(2, 4).to(device)).square().sum().backward()
        optimizer.step()
    print(f"weights {rank} {model.module[2].weight.tolist()};")


def fsdp2(rank, device):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).to(device)
    mesh = dist.init_device_mesh(device.type, (2,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.default_generator.manual_seed(rank)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(2, 4).to(device)).square().sum().backward()
        optimizer.step()
    print(f"weights {rank} {model[2].weight.full_tensor().tolist()};")


def pipeline(rank, device):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    torch.manual_seed(rank)
    layer = nn.Linear(4, 4).to(device)
    schedule = Schedule1F1B(PipelineStage(layer, rank, 2, device), 4, loss_fn=nn.MSELoss())
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        batch = torch.randn(8, 4).to(device)
        schedule.step(target=batch) if rank else schedule.step(batch)
        optimizer.step()
    print(f"weights {rank} {layer.weight.tolist()};")


@pytest.mark.parametrize("program, eager", [(ddp, False), (fsdp2, True), (pipeline, False)])
def test_checking_changes_no_weight(on_devices, program, eager):
    job = on_devices(program, eager=eager, mode="0")
    assert job.codes == [0, 0], job.output
    expected = dict(re.findall(r"weights (\d) (.*?);", job.output))
    assert len(expected) == 2 and (program is pipeline or expected["0"] == expected["1"])
    for mode in ("strict", "watch"):
        job = on_devices(program, eager=eager, mode=mode)
        job.assert_clean()
        assert dict(re.findall(r"weights (\d) (.*?);", job.output)) == expected
