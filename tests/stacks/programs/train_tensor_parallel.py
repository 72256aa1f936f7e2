import torch
from common import MISTAKE, RANK, batches, compiled, mlp, optimizer_for, process_group, save_result
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

with process_group():
    model = parallelize_module(mlp(), init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = optimizer_for(model, torch.optim.AdamW, 0.01)
    forward, norms = compiled(model), []
    for inputs, targets in batches(4, size=8, seed=RANK if MISTAKE == "batch" else 0):
        if MISTAKE == "labels":
            targets = (targets + RANK) % 4
        keep = inputs[:, 0] > 0
        logits = forward(inputs[keep])  # <- batch
        torch.nn.functional.cross_entropy(logits, targets[keep]).backward()
        optimizer.step()  # <- labels
        optimizer.zero_grad()
        if MISTAKE != "print" or RANK == 0:
            norms.append(model[0].weight.full_tensor().norm())  # <- print
    save_result(*model.parameters(), *norms)
