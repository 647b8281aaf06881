"""Two optimizers, backward inside `train_step`, a gradient penalty and an EMA child, under `IterBasedRunner`."""

import copy

import mmcv.runner
import pytest
import torch
import torch.distributed as dist
from mmcv.parallel import MMDistributedDataParallel
from mmcv_jobs import assert_same_checkpoints, installed, new_logger
from torch import nn

from anyshard.dropin.mmcv import FSDP2Wrapper
from parity import BACKENDS, SHARDING_BACKENDS, WIDTH, Block, seeded, vectors
from ranks import device, on_ranks, rank, world


class GAN(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(3, WIDTH), Block(), Block())
        self.discriminator = nn.Sequential(Block(), nn.Linear(WIDTH, 1))
        self.generator_ema = copy.deepcopy(self.generator).requires_grad_(False)
        self.averages_by_hand = False

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        for parameter in optimizer.param_groups[0]["params"] if self.averages_by_hand else ():
            dist.all_reduce(parameter.grad.div_(world()))
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.2)
        optimizer.step()

    def train_step(self, real, optimizer):
        noise, softplus = real[:, :3].flip(0), nn.functional.softplus
        self.discriminator.requires_grad_(True)
        score = self.discriminator(real.requires_grad_())
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        fake = self.discriminator(self.generator(noise).detach())
        self.update(optimizer["discriminator"], (softplus(-score) + softplus(fake)).mean() + slope.square().mean())
        self.discriminator.requires_grad_(False)
        made = self.generator(noise)
        loss = softplus(-self.discriminator(made)).mean() + (made - self.generator_ema(noise)).square().mean()
        self.update(optimizer["generator"], loss)
        self.follow()
        return {"log_vars": {"loss": loss.item()}, "num_samples": len(real)}

    @torch.no_grad()
    def follow(self):
        for average, weight in zip(self.generator_ema.parameters(), self.generator.parameters()):
            average.lerp_(weight, 0.3)


class GANWithStateDicts(GAN):
    """Follows as mmgeneration does, whose wrapper also wraps each trained child by itself."""

    @torch.no_grad()
    def follow(self):
        source, state = getattr(self.generator, "module", self.generator), self.generator_ema.state_dict()
        for name, weight in source.state_dict(keep_vars=True).items():
            state[name] = state[name].lerp(weight.to(state[name]), 0.3 if weight.requires_grad else 1.0)
        self.generator_ema.load_state_dict(state)


def by_hand(model):
    model.averages_by_hand = True
    return model


def run(wrap, folder, iterations, cls=GAN):
    model = seeded(cls).to(device())
    optimizers = {
        name: torch.optim.SGD(getattr(model, name).parameters(), lr=0.3, momentum=0.5)
        for name in ("generator", "discriminator")
    }
    runner = mmcv.runner.IterBasedRunner(
        wrap(model), optimizer=optimizers, work_dir=str(folder), logger=new_logger(), meta={}, max_iters=iterations
    )
    runner.register_training_hooks({"policy": "step", "step": [3]}, checkpoint_config={"interval": 2})
    if iterations > 2:
        runner.resume(str(folder / "latest.pth"), map_location="cpu" if wrap is by_hand else "default")
    runner.run([torch.utils.data.DataLoader([vectors(step, rank()) for step in range(5)], None)], [("train", 1)])
    dist.barrier()


def compare(tmp_path, legs, cls=GAN):
    for iterations, (backend, wrap, options) in zip((2, 4), legs):
        with installed(None):
            run(by_hand, tmp_path / "stock", iterations, cls)
        with installed(backend, **options):
            run(wrap, tmp_path / "ours", iterations, cls)
    assert_same_checkpoints(tmp_path / "ours/iter_4.pth", tmp_path / "stock/iter_4.pth")


@on_ranks(3)
def test_it_trains_and_resumes_on_the_next_backend(backend, tmp_path):
    following = BACKENDS[BACKENDS.index(backend) - 1]
    first = (backend, MMDistributedDataParallel, {"checkpoint_format": "sharded" if backend == "fsdp1" else "stock"})
    compare(tmp_path, [first, (following, MMDistributedDataParallel, {})])


@on_ranks(2)
def test_under_the_wrapper_of_lakonlab(sharding_backend, tmp_path):
    def wrap(model):
        units = ["parity.Block"]
        return FSDP2Wrapper(model, True, param_dtype="float32", fsdp_modules=units, backend=sharding_backend)

    compare(tmp_path, [(None, wrap, {})] * 2)


@pytest.mark.parametrize("checkpoint_format", ["stock", "sharded"])
@on_ranks(2)
def test_with_each_child_wrapped_by_itself(checkpoint_format, tmp_path):
    def wrap(model):
        for name in ("generator", "discriminator"):
            setattr(model, name, MMDistributedDataParallel(getattr(model, name), find_unused_parameters=True))
        return model

    backend = SHARDING_BACKENDS[-1]
    compare(
        tmp_path, [(backend, wrap, {"checkpoint_format": checkpoint_format}), (backend, wrap, {})], GANWithStateDicts
    )
