"""Classify scikit-learn's 8x8 digits with mmcv's stock runner and a sharded model.

torchrun --nproc_per_node 2 examples/mmcv_digits.py --backend fsdp2

Run it again with more --iterations, on any backend and number of ranks, and it resumes.
"""

import argparse
from pathlib import Path

import mmcv
import torch
from mmcv.parallel import MMDistributedDataParallel
from mmcv.runner import BaseModule, DistEvalHook, IterBasedRunner, build_optimizer, get_dist_info
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import anyshard
import anyshard.dropin.mmcv

BATCH, WIDTH = 96, 96


class Digits(Dataset):
    """Every fifth image is held out."""

    def __init__(self, held_out):
        images, labels = load_digits(return_X_y=True)
        chosen = (torch.arange(len(labels)) % 5 == 0) == held_out
        self.images, self.labels = torch.tensor(images).float()[chosen] / 16, torch.tensor(labels)[chosen]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"image": self.images[index], "label": self.labels[index]}

    def evaluate(self, results, logger=None):
        return {"accuracy": (torch.tensor(results) == self.labels).float().mean().item()}


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x):
        return x + super().forward(x)


class Classifier(BaseModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, WIDTH), Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 10))

    def forward(self, image, label, return_loss=True):
        scores = self.layers(image)
        return nn.functional.cross_entropy(scores, label) if return_loss else scores.argmax(1).tolist()

    def train_step(self, data, optimizer):
        loss = self(**data)
        return {"loss": loss, "log_vars": {"loss": loss.item()}, "num_samples": len(data["label"])}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--iterations", type=int, default=150)
    parser.add_argument("--work-dir", type=Path, default=Path("runs/digits"))
    args = parser.parse_args()

    # These two lines are all that knows of sharding. The rest is mmcv as usual.
    anyshard.dropin.mmcv.install(backend=args.backend, units=[Block])
    anyshard.init()

    rank, ranks = get_dist_info()
    torch.manual_seed(0)
    model = MMDistributedDataParallel(Classifier())
    settings = {"type": "AdamW", "lr": 5e-3, "weight_decay": 0.05, "paramwise_cfg": {"norm_decay_mult": 0.0}}
    runner = IterBasedRunner(
        model,
        optimizer=build_optimizer(model, settings),
        work_dir=str(args.work_dir),
        logger=mmcv.get_logger("digits"),
        meta={},
        max_iters=args.iterations,
    )
    runner.register_training_hooks(
        lr_config={"policy": "CosineAnnealing", "min_lr": 1e-4},
        optimizer_config={"grad_clip": {"max_norm": 1.0}},
        checkpoint_config={"interval": 75, "max_keep_ckpts": 1},
        log_config={"interval": 25, "hooks": [{"type": "TextLoggerHook"}]},
    )
    training, held_out = Digits(held_out=False), Digits(held_out=True)
    tests = DataLoader(held_out, BATCH, sampler=DistributedSampler(held_out, shuffle=False))
    runner.register_hook(DistEvalHook(tests, interval=75, by_epoch=False, save_best="accuracy"), priority="LOW")
    if (args.work_dir / "latest.pth").exists():
        runner.resume(str(args.work_dir / "latest.pth"))

    # One long epoch, since the runner pauses between epochs.
    order = torch.randint(len(training), (args.iterations, BATCH), generator=torch.Generator().manual_seed(0))
    runner.run([DataLoader(training, batch_sampler=order[runner.iter :, rank::ranks].tolist())], [("train", 1)])
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
