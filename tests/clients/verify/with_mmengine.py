"""A regression under mmengine's `Runner`, with a moving average."""

import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import TensorDataset


class Regression(BaseModel):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 15), nn.Tanh(), nn.Linear(15, 3))

    def forward(self, given, wanted, mode):
        return {"loss": nn.functional.mse_loss(self.layers(given), wanted)}


Runner(
    model=Regression(),
    work_dir="out",
    launcher="pytorch",
    train_dataloader={
        "dataset": TensorDataset(torch.randn(16, 8), torch.randn(16, 3)),
        "batch_size": 4,
        "sampler": {"type": "DefaultSampler"},
        "collate_fn": {"type": "default_collate"},
    },
    train_cfg={"by_epoch": True, "max_epochs": 100},
    optim_wrapper={"optimizer": {"type": "AdamW", "lr": 0.02}, "clip_grad": {"max_norm": 0.5}},
    custom_hooks=[{"type": "EMAHook", "momentum": 0.3}],
).train()
