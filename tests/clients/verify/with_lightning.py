"""A regression under Lightning, which starts its other ranks itself if no launcher has."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 15), nn.BatchNorm1d(15), nn.Dropout(0.1), nn.Tanh(), nn.Linear(15, 3))

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02)


batches = DataLoader(TensorDataset(torch.randn(32, 8), torch.randn(32, 3)), batch_size=4, shuffle=True)
trainer = lightning.Trainer(strategy="ddp", devices=2, max_epochs=100, accumulate_grad_batches=2, gradient_clip_val=0.5)
trainer.fit(Regression(), batches)
