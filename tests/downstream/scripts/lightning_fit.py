"""A script as Lightning 1.9's manual teaches it for fairscale: lightning_fit.py root|layers EPOCHS [CHECKPOINT]"""

import sys

import pytorch_lightning as pl
import torch
from fairscale.nn import wrap
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(pl.LightningModule):
    """The strategy wraps it whole."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 15), nn.Tanh(), nn.Linear(15, 3))

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.trainer.model.parameters(), lr=0.02, eps=1e-2)  # so that scale matters


class WrapsItsLayers(Regression):
    def configure_sharded_model(self):
        for index in 0, 2, 4:
            self.layers[index] = wrap(self.layers[index])


def batches(count):
    return DataLoader(TensorDataset(torch.randn(count, 8), torch.randn(count, 3)), batch_size=4)


pl.seed_everything(0)
kind, epochs, *resumed = sys.argv[1:]
saver = pl.callbacks.ModelCheckpoint("saved", "{epoch}")
trainer = pl.Trainer(
    strategy="fsdp", accelerator="gpu", devices=2, max_epochs=int(epochs), callbacks=[saver], logger=False
)
model = {"root": Regression, "layers": WrapsItsLayers}[kind]()
trainer.fit(model, batches(24), batches(8), ckpt_path=resumed[0] if resumed else None)
print(f"\nvalidation loss {trainer.callback_metrics['loss']:.8f}")
