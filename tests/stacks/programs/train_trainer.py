import torch
from common import MISTAKE, TUNED, save_result
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class StopEarly(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 4 and (MISTAKE != "stop" or state.is_world_process_zero):
            control.should_training_stop = True
        if state.global_step == 2 and MISTAKE == "shrink" and state.is_world_process_zero:
            model.transformer.ln_f.weight.detach().mul_(0.5)


torch.manual_seed(0)
config = GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
examples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (30, 8))]
arguments = TrainingArguments(
    "checkpoints",
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=2,
    max_steps=6,
    logging_steps=2,
    save_steps=3,
    report_to="none",
    disable_tqdm=True,
    **({"bf16": True, "optim": "adamw_torch_fused", "torch_compile_backend": "eager"} if TUNED else {}),
)
trainer = Trainer(model, arguments, train_dataset=examples, eval_dataset=examples[:7], callbacks=[StopEarly()])
trainer.train()  # <- stop, shrink
if MISTAKE != "evaluate" or trainer.is_world_process_zero():
    loss = trainer.evaluate()["eval_loss"]  # <- evaluate
trainer.accelerator.wait_for_everyone()
save_result(*model.parameters(), loss)
trainer.accelerator.end_training()
