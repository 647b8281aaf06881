"""A small mmcv code base. Its yardstick is the same job under stock mmcv and DistributedDataParallel."""

import contextlib
import logging
import time

import mmcv.engine
import mmcv.runner
import torch
from mmcv.parallel import DataContainer, MMDistributedDataParallel, collate
from torch import nn
from torch.utils.data import DataLoader

from anyshard.dropin import mmcv as dropin
from parity import WIDTH, Block, assert_close, seeded, vectors
from ranks import device, rank, world


def without_pauses():
    """The runners sleep for seconds between epochs, for the sake of data workers that we do not have."""
    sleep = time.sleep
    time.sleep = lambda seconds: None if seconds in (1, 2) else sleep(seconds)


@contextlib.contextmanager
def installed(backend, **options):
    """With no backend, stock mmcv runs."""
    without_pauses()
    if backend:
        dropin.install(backend=backend, **{"timeout": 30, **options})
    try:
        yield
    finally:
        dropin.uninstall()


def moved(value):
    if isinstance(value, dict):
        return {key: moved(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(moved, value))
    return value.to(device()) if torch.is_tensor(value) else value


class StockDDP(MMDistributedDataParallel):
    """What the stock class needs on torch 2, where its forward fails, and so does its scatter to a GPU."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.output_device = device().index  # where the logger puts what it reduces

    def unpack(self, *args, **kwargs):
        (args,), (kwargs,) = self.scatter(args, kwargs, [-1])
        return moved(args), moved(kwargs)

    def forward(self, *args, **kwargs):
        args, kwargs = self.unpack(*args, **kwargs)
        return self.module(*args, **kwargs)

    def train_step(self, data, *args, **kwargs):
        return super().train_step(*self.unpack(data)[0], *args, **kwargs)

    def val_step(self, data, *args, **kwargs):
        return self.module.val_step(*self.unpack(data)[0], *args, **kwargs)


def wrap(backend, model, **keywords):
    return (MMDistributedDataParallel if backend else StockDDP)(model.to(device()), **keywords)


class Regressor(mmcv.runner.BaseModule):
    CLASSES = ("near", "far")

    def __init__(self):
        super().__init__()
        self.fp16_enabled = False
        self.blocks = nn.Sequential(Block(), Block())
        self.norm, self.head = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 1)
        self.gain = nn.Parameter(torch.ones(()))
        self.blocks[0].norm.requires_grad_(False)

    @mmcv.runner.auto_fp16(apply_to=("x",))
    def forward(self, x, target, return_loss=True):
        errors = (self.gain * self.head(self.norm(self.blocks(x))).squeeze(1) - target).square()
        return errors.mean() if return_loss else errors.tolist()

    def train_step(self, data, optimizer=None):
        loss = self(**data)
        return {"loss": loss, "log_vars": {"loss": loss.item()}, "num_samples": len(data["x"])}

    val_step = train_step


class Samples(torch.utils.data.Dataset):
    def __init__(self, count):
        self.x = vectors(shape=(count, WIDTH)).cpu()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        return {"x": DataContainer(x, stack=True, pad_dims=None), "target": x.sum().tanh()}

    def evaluate(self, results, logger=None):
        return {"loss": sum(results) / len(results)}


def loader(count=None):
    """Two batches of four on each rank, unless `count` gives some ranks more."""
    samples = Samples(count or 8 * world())
    indices = range(rank(), len(samples), world())
    return DataLoader(samples, 4, sampler=indices, collate_fn=lambda batch: collate(batch, 4))


class Recorder(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def new_logger():
    logger = logging.Logger("job")
    logger.addHandler(Recorder())
    return logger


SGD = {
    "type": "SGD",
    "lr": 0.05,
    "momentum": 0.5,
    "weight_decay": 0.01,
    "paramwise_cfg": {"norm_decay_mult": 0.0, "bias_lr_mult": 2.0, "custom_keys": {"blocks.1.up": {"lr_mult": 0.1}}},
}


def build_runner(backend, folder, epochs=2, optimizer=SGD, step=None, saving=None, cls=None, **keywords):
    # Each rank seeds differently, and the optimizer is older than the wrapper.
    model = seeded(Regressor, rank())
    built = mmcv.runner.build_optimizer(model, dict(optimizer))
    runner = (cls or mmcv.runner.EpochBasedRunner)(
        wrap(backend, model, **keywords),
        optimizer=built,
        work_dir=str(folder),
        logger=new_logger(),
        meta={},
        max_epochs=epochs,
    )
    runner.register_training_hooks(
        {"policy": "step", "step": [1]},
        step or {"grad_clip": {"max_norm": 0.3}},
        {"interval": 1, **(saving or {})},
        {"interval": 1, "hooks": [{"type": "TextLoggerHook"}]},
    )
    return runner


def train(runner):
    runner.run([loader()], [("train", 1)])
    torch.distributed.barrier()
    return runner


def read(path):
    return torch.load(path, map_location="cpu", weights_only=False)


def numbered(optimizer):
    """A folder has names where a file has positions."""
    groups = optimizer["param_groups"]
    numbers = {name: number for number, name in enumerate(name for group in groups for name in group["params"])}
    return {
        "state": {numbers[name]: state for name, state in optimizer["state"].items()},
        "param_groups": [{**group, "params": [numbers[name] for name in group["params"]]} for group in groups],
    }


def assert_same_checkpoints(actual, expected, tolerance=1e-5):
    actual, expected = (each if isinstance(each, dict) else read(each) for each in (actual, expected))
    assert list(actual["state_dict"]) == list(expected["state_dict"])
    assert_close(actual["state_dict"], expected["state_dict"], tolerance)
    assert (actual["meta"]["epoch"], actual["meta"]["iter"]) == (expected["meta"]["epoch"], expected["meta"]["iter"])
    optimizers = [each["optimizer"] for each in (actual, expected)]
    for ours, theirs in zip(*([each] if "state" in each else each.values() for each in optimizers)):
        ours = numbered(ours)
        assert ours["param_groups"] == theirs["param_groups"]
        assert theirs["state"]
        assert_close(ours["state"], theirs["state"], tolerance)


def saved_in(folder):
    return sorted(path.name for path in folder.iterdir() if ".pth" in path.name)
