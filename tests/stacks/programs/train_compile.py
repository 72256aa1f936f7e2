import torch
import torch.distributed as dist
from common import MISTAKE, RANK, batches, mlp, optimizer_for, process_group, save_result
from torch.nn.parallel import DistributedDataParallel


@torch.compile(backend="inductor", fullgraph=True)
def gather_scores(logits):
    scores = logits.new_empty(2 * len(logits), logits.shape[1])
    dist.all_gather_into_tensor(scores, logits * 2)
    return scores


with process_group():
    model = torch.compile(DistributedDataParallel(mlp()), backend="inductor")
    optimizer = optimizer_for(model, torch.optim.SGD, 0.1)
    scores = []
    for step, (inputs, targets) in enumerate(batches(4)):
        logits = model(inputs)
        torch.nn.functional.cross_entropy(logits, targets).backward()
        if MISTAKE == "clip" and RANK == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()  # <- clip
        optimizer.zero_grad()
        rows = 3 if MISTAKE == "last_batch" and (step, RANK) == (3, 1) else 4
        scores.append(gather_scores(logits.detach()[:rows].clone()))  # <- last_batch
    save_result(*model.parameters(), *scores)
