import torch
from common import MISTAKE, RANK, batches, compiled, mlp, optimizer_for, process_group, save_result
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

with process_group():
    model, mesh = mlp(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = optimizer_for(model, torch.optim.AdamW, 0.01)
    forward = compiled(model)
    for step, (inputs, targets) in enumerate(batches(5)):
        if MISTAKE == "skip" and (step, RANK) == (2, 3):
            inputs[0] = torch.nan
        loss = torch.nn.functional.cross_entropy(forward(inputs), targets)  # <- skip
        if loss.isnan():
            continue
        loss.backward()  # <- skip
        if MISTAKE == "decay" and RANK < 2:
            optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.step()  # <- decay
        optimizer.zero_grad()
    save_result(*model.parameters())
