import torch
import torch.distributed as dist
from common import MISTAKE, RANK, batches, compiled, mlp, optimizer_for, process_group, save_result
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

with process_group():
    layers = mlp()[:2] if RANK == 0 else mlp()[2:]
    stage = PipelineStage(compiled(layers), RANK, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=torch.nn.functional.cross_entropy)
    optimizer = optimizer_for(layers, torch.optim.SGD, 0.1)
    totals = []
    for step, (inputs, targets) in enumerate(batches(4, size=8, seed=0)):
        losses = []
        if RANK == 0:
            schedule.step(inputs)  # <- loss, skip
        elif MISTAKE != "skip" or step != 2:  # as if this batch had no valid labels
            schedule.step(target=targets, losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        totals.append(sum(losses, torch.zeros(())).detach())
        if MISTAKE != "loss" or stage.is_last:
            dist.all_reduce(totals[-1])  # <- loss, skip
    save_result(*layers.parameters(), *totals)
