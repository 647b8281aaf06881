"""A regression under mmcv's `EpochBasedRunner`."""

import torch
from mmcv.parallel import MMDistributedDataParallel
from mmcv.runner import EpochBasedRunner, init_dist
from mmcv.utils import get_logger
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 15), nn.Tanh(), nn.Linear(15, 3))

    def train_step(self, batch, optimizer):
        return {"loss": nn.functional.mse_loss(self.layers(batch[0]), batch[1]), "num_samples": len(batch[0])}


init_dist("pytorch")
model = MMDistributedDataParallel(Regression().cuda(), device_ids=[torch.cuda.current_device()])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
runner = EpochBasedRunner(model, optimizer=optimizer, work_dir="out", logger=get_logger("job"), max_epochs=100)
runner.register_training_hooks({"policy": "fixed"}, {"grad_clip": {"max_norm": 0.5}}, {"interval": 1})
rows = TensorDataset(torch.randn(16, 8), torch.randn(16, 3))
runner.run([DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows))], [("train", 1)])
