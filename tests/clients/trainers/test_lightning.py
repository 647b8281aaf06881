"""Lightning's Trainer and Fabric, under `anyshard run` and with our strategies, beside their own DDP."""

import functools
import importlib
import pickle
import subprocess
import sys

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

import anyshard
from anyshard import patching
from anyshard.dropin.lightning import FabricStrategy, TrainerStrategy
from anyshard.dropin.lightning_shared import registering
from anyshard.dropin.transformers import from_pretrained
from anyshard.state import sharded_states_in
from clients.trainers.lightning_jobs import (
    QUIET,
    Task,
    adam,
    as_under_torchrun,
    batches,
    launch,
    llama,
    places,
    wait_after_wrapping,
    with_fabric,
    with_trainer,
)
from parity import seeded
from patch_tables import listed
from ranks import device, from_all, on_ranks, rank
from under_ddp import assert_same, plain

pytestmark = pytest.mark.unforked
STRATEGIES = {with_trainer: TrainerStrategy, with_fabric: FabricStrategy}


@pytest.fixture(scope="module", params=STRATEGIES)
def script(request):
    return request.param


@pytest.fixture(scope="module")
def stock(script, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, launch(script, folder, "ddp")


def assert_as_stock(seen, expected, tolerance=1e-5):
    """A run that has resumed has no best model to reload."""
    assert_same(seen, [{key: each[key] for key in seen[0]} for each in expected], tolerance, "ranks")


def test_an_unedited_script_gives_its_stock_result(script, stock, backend, tmp_path):
    assert_as_stock(launch(script, tmp_path, "ddp", under_run=backend), stock[1])


@pytest.mark.core
def test_the_strategy_gives_ddps_result_and_files(script, stock, tmp_path):
    assert_as_stock(launch(script, tmp_path, "anyshard", on="fsdp2"), stock[1])
    keys = ["state_dict", "optimizer_states"] if script is with_trainer else ["model", "optimizer"]
    files = [torch.load(folder / "epoch=1.ckpt", map_location="cpu") for folder in (tmp_path, stock[0])]
    assert_same(*(plain({key: file[key] for key in keys}) for file in files), 1e-5, "the last file")


def test_each_resumes_the_other(script, stock, tmp_path):
    launch(script, tmp_path / "ours", STRATEGIES[script](backend="fairscale"), on="fairscale")
    assert_as_stock(launch(script, tmp_path / "a", "ddp", tmp_path / "ours"), stock[1])
    assert_as_stock(launch(script, tmp_path / "b", "anyshard", stock[0], on="fsdp2"), stock[1])
    assert_as_stock(launch(script, tmp_path / "c", "ddp", stock[0], under_run="fsdp1"), stock[1])


@on_ranks(2)
def test_gradients_can_accumulate_sharded():
    as_under_torchrun()
    wait_after_wrapping()
    sums = []

    class Looks(lightning.Callback):
        def on_after_backward(self, trainer, task):
            sums.append(task.net[1].weight.grad.sum().item())

    weights = fit("plain", TrainerStrategy(sync_each_batch=True), callbacks=[Looks()])[1]
    assert from_all(sums) == [sums, sums] and len(sums) == 4
    assert_same(from_all(weights)[0], from_all(fit("plain", "ddp")[1])[0], 1e-5, "with rank 0's batch statistics")


def test_bf16(script, tmp_path):
    expected = launch(script, tmp_path / "stock", "ddp", precision="bf16-mixed")
    assert_as_stock(launch(script, tmp_path / "ours", "anyshard", on="fsdp2", precision="bf16-mixed"), expected)


def test_a_pretrained_model_with_sharded_checkpoints(script, stock, tmp_path):
    llama().save_pretrained(tmp_path / "hub")

    def run(name, backend, start=None):
        build = functools.partial(from_pretrained, tmp_path / "hub", parameters="global", backend=backend)
        model = {"task": lambda: Task(build)} if script is with_trainer else {"build": build}
        return launch(script, tmp_path / name, STRATEGIES[script](sharded_checkpoints=True), start, on=backend, **model)

    assert_as_stock(run("first", "fsdp1"), stock[1])
    assert_as_stock(run("second", "fsdp2", tmp_path / "first"), stock[1])
    sizes = [each.stat().st_size for each in (tmp_path / "first" / "epoch=0.ckpt").iterdir()]
    assert max(sizes) < 0.75 * (stock[0] / "epoch=0.ckpt").stat().st_size


def layers():
    return nn.Sequential(nn.Embedding(31, 8), nn.Linear(8, 8), nn.Flatten(), nn.BatchNorm1d(48), nn.Linear(48, 3))


class Small(lightning.LightningModule):
    def __init__(self, way):
        super().__init__()
        self.way, self.net = way, None

    def configure_model(self):
        if self.net is None:
            with self.trainer.init_module(empty_init=self.way == "empty"):
                self.net = seeded(layers)
            assert self.net[1].weight.is_meta == (self.way == "empty")
            self.head = seeded(lambda: nn.Linear(3, 3)) if self.way.endswith("head") else nn.Identity()
            if self.way.startswith("sharded"):
                self.net = anyshard.shard(self.net)
            torch.manual_seed(0)

    def training_step(self, tokens):
        return self.head(self.net(tokens)).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return adam(self.parameters())


def fit(way, strategy, epochs=1, start=None, kind=Small, **options):
    options = {"accumulate_grad_batches": 2, "enable_checkpointing": False, "use_distributed_sampler": False, **options}
    trainer = lightning.Trainer(strategy=strategy, max_epochs=epochs, **places(), **QUIET, **options)
    trainer.fit(task := kind(way), batches(4), ckpt_path=start)
    assert type(trainer.strategy) is DDPStrategy or (sharded_states_in(task) and task.device == device())
    return trainer, plain(dict(task.state_dict()))


@on_ranks(2)
def test_configure_model_builds_on_the_meta_device_or_shards_a_part(tmp_path):
    as_under_torchrun()
    wait_after_wrapping()
    assert_same(fit("sharded", "anyshard")[1], fit("plain", "ddp")[1], 1e-5, "a sharded child")
    assert_same(fit("sharded, head", "anyshard")[1], fit("head", "ddp")[1], 1e-5, "beside a plain head")
    trainer, _ = fit("empty", TrainerStrategy(sharded_checkpoints=True))
    trainer.save_checkpoint(tmp_path / "folder")
    trainer.strategy._saves_folders = False
    trainer.save_checkpoint(tmp_path / "file")
    expected = fit("plain", "ddp", 2, tmp_path / "file")[1]
    for start in "file", "folder":
        assert_same(fit("empty", "anyshard", 2, tmp_path / start)[1], expected, 1e-5, start)


class Manual(Small):
    """As a GAN is trained."""

    def __init__(self, way):
        super().__init__(way)
        self.automatic_optimization = False

    def training_step(self, tokens):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                self.manual_backward(super().training_step(tokens))
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return adam(self.net.parameters()), adam(self.head.parameters())


@on_ranks(2)
def test_manual_optimization_with_two_optimizers(tmp_path):
    as_under_torchrun()
    wait_after_wrapping()
    run = functools.partial(fit, "head", kind=Manual, accumulate_grad_batches=1)
    run(TrainerStrategy(find_unused_parameters=True, sharded_checkpoints=True))[0].save_checkpoint(tmp_path / "ours")
    run(DDPStrategy(find_unused_parameters=True))[0].save_checkpoint(tmp_path / "stock")
    expected = run(DDPStrategy(find_unused_parameters=True), 2, tmp_path / "stock")[1]
    assert_same(run(TrainerStrategy(find_unused_parameters=True), 2, tmp_path / "ours")[1], expected, 1e-5, "weights")


@on_ranks(2)
def test_a_callback_that_saves_its_average_in_place_of_the_weights(tmp_path):
    as_under_torchrun()
    wait_after_wrapping()

    def averaging():
        return WeightAveraging(avg_fn=lambda average, new, count: (average + new) / 2)

    def run(strategy, name):
        saver = ModelCheckpoint(tmp_path / name, "last")
        fit("plain", strategy(), callbacks=[averaging(), saver], enable_checkpointing=True)
        return fit("plain", strategy(), 2, tmp_path / name / "last.ckpt", callbacks=[averaging()])[1]

    expected = run(DDPStrategy, "stock")
    assert_same(run(TrainerStrategy, "file"), expected, 1e-5, "from a file")
    assert_same(run(lambda: TrainerStrategy(sharded_checkpoints=True), "folder"), expected, 1e-5, "from a folder")


class Thaws(BaseFinetuning):
    def freeze_before_training(self, task):
        self.freeze(task.net[:2])

    def finetune_function(self, task, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(task.net[:2], optimizer, initial_denom_lr=1)


class FreezesAfterWrapping(Thaws):
    """DDP never averages the gradient of a weight that was frozen when it was built."""

    def setup(self, trainer, task, stage):
        pass

    def on_fit_start(self, trainer, task):
        self.freeze_before_training(task)


class FineTuned(Small):
    def __init__(self, way):
        super().__init__(way)
        self.net, self.head = seeded(layers), nn.Identity()

    def configure_optimizers(self):
        return adam(self.net[2:].parameters())


@on_ranks(2)
def test_weights_that_a_callback_unfreezes_get_the_average_gradient(backend):
    as_under_torchrun()
    wait_after_wrapping()
    run = functools.partial(fit, "plain", epochs=2, kind=FineTuned)
    expected = run(DDPStrategy(find_unused_parameters=True), callbacks=[FreezesAfterWrapping()])[1]
    assert_same(run(TrainerStrategy(backend=backend), callbacks=[Thaws()])[1], expected, 1e-5, "weights")
    assert not torch.equal(*from_all(run("ddp", callbacks=[Thaws()])[1]["net.1.weight"].cpu()))  # stock ranks drift


@pytest.mark.gpu
@on_ranks(2)
def test_fp16_with_loss_scaling(tmp_path):
    options = {"precision": "16-mixed"}
    as_under_torchrun()
    wait_after_wrapping()
    trainer, weights = fit("plain", TrainerStrategy(sharded_checkpoints=True), **options)
    trainer.save_checkpoint(tmp_path / "ours")
    trainer, expected = fit("plain", "ddp", **options)
    trainer.save_checkpoint(tmp_path / "stock")
    assert_same(weights, expected, 1e-4, "from the start")
    expected = fit("plain", "ddp", 2, tmp_path / "stock", **options)[1]
    assert_same(fit("empty", "anyshard", 2, tmp_path / "ours", **options)[1], expected, 1e-4, "resumed")


@on_ranks(2)
def test_batch_norms_are_converted_once_before_sharding():
    """Only in evaluation, since neither the CPU nor the simulated GPU can train a SyncBatchNorm."""
    as_under_torchrun()
    trainer = lightning.Trainer(strategy="anyshard", sync_batchnorm=True, **places(), **QUIET)
    trainer.validate(task := Small("empty"), batches(1))
    norm = task.net[3]
    trainer.validate(task, batches(1))
    assert type(norm) is nn.SyncBatchNorm and task.net[3] is norm and sharded_states_in(norm)
    with pytest.raises(anyshard.ShardingError, match="convert_sync_batchnorm"):
        trainer.validate(Small("sharded"), batches(1))


@on_ranks(2)
def test_fabric_fills_an_empty_model(tmp_path):
    as_under_torchrun()
    fabric = lightning.Fabric(strategy="anyshard", **places())
    fabric.launch()
    with fabric.init_module(empty_init=True):
        module = layers()
    assert module[1].weight.is_meta
    model, optimizer = fabric.setup(module, adam(module.parameters()))
    assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())
    assert 0 < module[1].weight.abs().max() <= 8**-0.5
    torch.save(expected := dict(seeded(layers).state_dict()), path := tmp_path / str(rank()))
    fabric.load_raw(path, model)
    path.write_bytes(b"")  # nothing may still point into the file
    assert_same(plain(dict(model.state_dict())), expected, 0, "loaded")


def test_a_misspelled_option_is_refused():
    with pytest.raises(anyshard.ShardingError, match="backend"):
        TrainerStrategy(backnd="fsdp2")


def test_the_standalone_packages():
    for package, name in ("pytorch_lightning", "TrainerStrategy"), ("lightning_fabric", "FabricStrategy"):
        strategy, theirs = getattr(importlib.import_module(f"anyshard.dropin.{package}"), name), sys.modules[package]
        runner = theirs.Trainer(strategy="anyshard", **QUIET) if name[0] == "T" else theirs.Fabric(strategy="anyshard")
        assert type(runner.strategy) is pickle.loads(pickle.dumps(strategy))
    assert listed("Lightning") == {"*.strategies.strategy.Strategy.teardown"}
    assert "pytorch_lightning.strategies.strategy.Strategy.teardown" in patching.MADE


SCRIPT = """
import lightning_fabric, torch
fabric = lightning_fabric.Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
model = fabric.setup(torch.nn.Linear(4, 4))
fabric.backward(model(torch.ones(4)).sum())
backend = model.weight._anyshard_param.owner.plan.backend
print(f"rank {fabric.global_rank}: {model.weight.grad.sum().item()} on {backend}")
"""


def test_ranks_that_lightning_launches_itself_are_sharded_too(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "anyshard", "run", "--backend", "fsdp1", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "rank 0: 16.0 on fsdp1" in done.stdout and "rank 1: 16.0 on fsdp1" in done.stdout


@on_ranks(1)
def test_weights_that_are_loaded_into_an_empty_model_are_kept(tmp_path):
    source = llama()
    source.save_pretrained(tmp_path)
    with FabricStrategy().module_init_context(empty_init=True):
        empty, pretrained = type(source)(source.config), type(source).from_pretrained(tmp_path)
    assert all(each.is_meta for each in empty.parameters())
    empty.load_state_dict(source.state_dict())
    for model in empty, pretrained:
        assert_same(plain(model.state_dict()), plain(source.state_dict()), 0, "weights")


@pytest.mark.core
def test_a_renamed_method_that_the_strategy_overrides_is_refused(monkeypatch):
    for owner in DDPStrategy.__mro__:
        if "_setup_model" in vars(owner):
            monkeypatch.delattr(owner, "_setup_model")
    with pytest.raises(anyshard.ShardingError, match=r"DDPStrategy\._setup_model, which lightning \d.* lacks"):
        registering.trainer_strategy("lightning.pytorch", __name__)
