import shutil

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import MISTAKE, RANK, batches, compiled, mlp, optimizer_for, process_group, save_result
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

if RANK == 0:
    shutil.rmtree("saved", ignore_errors=True)

with process_group():
    model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,)))
    optimizer = optimizer_for(model, torch.optim.SGD, 0.1)
    forward = compiled(model)
    savers, saving = dist.new_group(), None  # async_save's thread must not share a group with training
    for step, (inputs, targets) in enumerate(batches(6)):
        torch.nn.functional.cross_entropy(forward(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 2 == 0 and (MISTAKE != "async_save" or RANK == 0):
            if saving:
                saving.result()  # <- async_save
            saving = dcp.async_save(model.state_dict(), checkpoint_id=f"saved/{step}", process_group=savers)
    if saving:
        saving.result()
    if MISTAKE != "save" or RANK == 0:
        dcp.save(model.state_dict(), checkpoint_id="saved/last")  # <- save
    dist.barrier()
    restored = {name: torch.zeros_like(value) for name, value in model.state_dict().items()}
    dcp.load(restored, checkpoint_id="saved/2")
    save_result(*model.parameters(), *restored.values())
