import torch
from common import MISTAKE, RANK, batches, mlp, process_group, save_result
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

with process_group():
    model = DistributedDataParallel(mlp())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    moments = []
    for step, (inputs, targets) in enumerate(batches(6)):
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 3 == 2:
            if MISTAKE != "consolidate" or RANK == 0:
                optimizer.consolidate_state_dict()  # <- consolidate
            if RANK == 0:
                moments += [state["exp_avg"].clone() for state in optimizer.state_dict()["state"].values()]
    save_result(*model.parameters(), *moments)
