import lightning
import torch
from common import MISTAKE, compiled, dataset, mlp, optimizer_for, save_result
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = compiled(mlp())

    def training_step(self, batch, index):
        loss = cross_entropy(self.net(batch[0]), batch[1])
        if MISTAKE != "step_log" or self.trainer.is_global_zero:
            self.log("loss", loss, sync_dist=True)  # <- step_log
        return loss

    def validation_step(self, batch, index):
        loss = cross_entropy(self.net(batch[0]), batch[1])
        if MISTAKE != "epoch_log" or self.trainer.is_global_zero:
            self.log("val_loss", loss, sync_dist=True)  # reduced when the epoch ends, inside fit()

    def on_train_epoch_start(self):
        if MISTAKE == "reset" and self.current_epoch == 1 and self.trainer.is_global_zero:
            self.net.load_state_dict(mlp().state_dict())  # <- reset

    def on_train_epoch_end(self):
        if MISTAKE != "save" or self.trainer.is_global_zero:
            self.trainer.save_checkpoint("epoch.ckpt")  # <- save

    def configure_optimizers(self):
        return optimizer_for(self, torch.optim.Adam, 0.01)


model = Classifier()
quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
trainer.fit(model, DataLoader(dataset(24), 4), DataLoader(dataset(10, seed=1), 4))  # <- epoch_log
save_result(*model.parameters(), trainer.callback_metrics["val_loss"])
