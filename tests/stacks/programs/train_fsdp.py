import torch
from common import DTYPE, MISTAKE, RANK, batches, compiled, mlp, optimizer_for, process_group, save_result
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class TwoTowers(nn.Module):
    """The towers have one size, so only their names tell their calls apart."""

    def __init__(self):
        super().__init__()
        self.head = mlp()
        self.image = nn.Linear(8, 8)
        self.text = nn.Linear(8, 8)

    def forward(self, inputs, has_image):
        if has_image:
            inputs = self.image(inputs)  # <- branch
        return self.head(self.text(inputs))  # <- branch


with process_group():
    model, mesh = TwoTowers().to(DTYPE), init_device_mesh("cpu", (2,))
    for module in (model.image, model.text, model):
        fully_shard(module, mesh=mesh)
    optimizer = optimizer_for(model, torch.optim.AdamW, 0.01)
    forward = compiled(model)
    for step, (inputs, targets) in enumerate(batches(6)):
        logits = forward(inputs, has_image=not (MISTAKE == "branch" and (step, RANK) == (2, 1)))
        nn.functional.cross_entropy(logits, targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 3 == 2 and (MISTAKE != "state_dict" or RANK == 0):
            state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))  # <- state_dict
    save_result(*state.values())
