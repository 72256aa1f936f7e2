import torch
from common import MISTAKE, RANK, batches, mlp, process_group, save_result
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

with process_group():
    model, mesh = mlp(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step, (inputs, targets) in enumerate(batches(5)):
        if MISTAKE == "skip" and (step, RANK) == (2, 3):
            inputs[0] = torch.nan
        loss = torch.nn.functional.cross_entropy(model(inputs), targets)  # <- skip
        if loss.isnan():
            continue
        loss.backward()  # <- skip
        optimizer.step()
        optimizer.zero_grad()
    save_result(*model.parameters())
