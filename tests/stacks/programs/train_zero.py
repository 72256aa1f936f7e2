import torch
from common import MISTAKE, RANK, TUNED, batches, compiled, mlp, process_group, save_result
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

with process_group():
    model = compiled(DistributedDataParallel(mlp()))
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.Adam, lr=0.01, **({"fused": True} if TUNED else {})
    )
    moments = []
    for step, (inputs, targets) in enumerate(batches(6)):
        if MISTAKE == "restore" and (step, RANK) == (2, 0):
            model.module.load_state_dict(mlp().state_dict())  # <- restore
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 3 == 2:
            if MISTAKE != "consolidate" or RANK == 0:
                optimizer.consolidate_state_dict()  # <- consolidate
            if RANK == 0:
                moments += [state["exp_avg"].clone() for state in optimizer.state_dict()["state"].values()]
    save_result(*model.parameters(), *moments)
