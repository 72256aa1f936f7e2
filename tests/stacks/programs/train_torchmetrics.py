import torch
from common import MISTAKE, RANK, batches, compiled, mlp, optimizer_for, process_group, save_result
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import AUROC, Accuracy, MetricCollection

with process_group():
    model = compiled(DistributedDataParallel(mlp()))
    optimizer = optimizer_for(model, torch.optim.SGD, 0.1)
    metrics = MetricCollection([Accuracy("multiclass", num_classes=4), AUROC("multiclass", num_classes=4)])
    scores = []
    for _ in range(2):
        for inputs, targets in batches(3, size=8 + RANK):  # so AUROC's state differs in length, which is legal
            logits = model(inputs)
            torch.nn.functional.cross_entropy(logits, targets).backward()
            optimizer.step()  # <- plateau
            optimizer.zero_grad()
            metrics.update(logits.detach().float(), targets)
        if MISTAKE != "compute" or RANK == 0:
            scores += metrics.compute().values()  # <- compute
        if MISTAKE == "plateau":  # each rank goes by its own last batch
            optimizer.param_groups[0]["lr"] *= logits.std().item()
        metrics.reset()
    save_result(*model.parameters(), *scores)
