import torch
from accelerate import Accelerator
from common import MISTAKE, compiled, dataset, mlp, optimizer_for, save_result
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = mlp()
model, optimizer, train_loader, eval_loader = accelerator.prepare(
    compiled(model),
    optimizer_for(model, torch.optim.AdamW, 0.01),
    DataLoader(dataset(32), 4, shuffle=True),
    DataLoader(dataset(22, seed=1), 4),
)
results = []
for _ in range(2):
    for inputs, targets in train_loader:
        with accelerator.accumulate(model):
            forward = accelerator.unwrap_model(model) if MISTAKE == "unwrapped" else model
            accelerator.backward(torch.nn.functional.cross_entropy(forward(inputs), targets))  # <- unwrapped
            optimizer.step()
            optimizer.zero_grad()
    for inputs, targets in eval_loader:
        with torch.no_grad():
            logits = model(inputs)
        results.append(accelerator.gather_for_metrics(logits))
        labelled = logits[targets > 0]
        if MISTAKE != "ragged":
            labelled = accelerator.pad_across_processes(labelled)
        results.append(accelerator.gather(labelled))  # <- ragged
    if MISTAKE != "wait" or accelerator.is_main_process:
        accelerator.wait_for_everyone()  # <- wait
        accelerator.save_state("state")
save_result(*model.parameters(), *results)
accelerator.end_training()
