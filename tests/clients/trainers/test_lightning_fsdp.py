"""Lightning scripts that are set up for FSDP1 or FSDP2, by themselves and under `anyshard run`."""

import pytest
import torch
from lightning import fabric, pytorch
from torch.distributed import fsdp
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from clients.trainers.lightning_jobs import QUIET, Task, adam, batches, launch, llama, places
from ranks import world
from under_ddp import assert_same, plain

pytestmark = pytest.mark.unforked


def parallelize(net, mesh):
    for layer in net.model.layers:
        fsdp.fully_shard(layer, mesh=mesh["data_parallel"])
    return fsdp.fully_shard(net, mesh=mesh["data_parallel"])


class Parallelized(Task):
    def configure_model(self):
        if self.net is None:
            super().configure_model()
            parallelize(self.net, self.device_mesh)


def strategy_of(package, kind, is_sharded, **options):
    if kind == "fsdp1":
        form = "sharded" if is_sharded else "full"
        return package.strategies.FSDPStrategy(auto_wrap_policy={LlamaDecoderLayer}, state_dict_type=form)
    sizes = {"data_parallel_size": world(), "tensor_parallel_size": 1}
    return package.strategies.ModelParallelStrategy(**sizes, save_distributed_checkpoint=is_sharded, **options)


def with_trainer(folder, kind, is_sharded, start=None):
    options = {"accumulate_grad_batches": 2, "enable_checkpointing": False, "use_distributed_sampler": False, **QUIET}
    strategy, task = strategy_of(pytorch, kind, is_sharded), Task() if kind == "fsdp1" else Parallelized()
    trainer = pytorch.Trainer(strategy=strategy, max_epochs=2 if start else 1, **places(), **options)
    trainer.fit(task, batches(4), batches(2), ckpt_path=start and start / "last")
    trainer.save_checkpoint(folder / "last")
    return task, plain(trainer.callback_metrics["loss"])


def with_fabric(folder, kind, is_sharded, start=None):
    runner = fabric.Fabric(strategy=strategy_of(fabric, kind, is_sharded, parallelize_fn=parallelize), **places())
    runner.launch()
    model = runner.setup(llama())
    state = {"model": model, "optimizer": (optimizer := runner.setup_optimizers(adam(model.parameters())))}
    if start:
        runner.load(start / "last", state)
    for index, tokens in enumerate(map(runner.to_device, batches(4))):
        with runner.no_backward_sync(model, index % 2 == 0):
            runner.backward(model(tokens, labels=tokens).loss)
        if index % 2:
            runner.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
            optimizer.zero_grad()
    runner.save(folder / "last", state)
    with torch.no_grad():
        return model, plain(model(tokens).logits)


@pytest.mark.parametrize("script", [with_trainer, with_fabric])
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("kind", [pytest.param("fsdp1", marks=pytest.mark.gpu), "fsdp2"])
def test_it_runs_on_our_backend_and_each_resumes_the_other(script, kind, is_sharded, tmp_path):
    def run(name, start=None, backend=None):
        return launch(script, tmp_path / name, kind, is_sharded, start and tmp_path / start, under_run=backend)

    assert_same(run("ours", backend="fairscale"), run("stock"), 1e-5, "from the start")
    assert_same(run("a", "stock", "fsdp1" if kind == "fsdp2" else "fsdp2"), run("b", "ours"), 1e-5, "resumed")


@pytest.mark.parametrize("kind", [pytest.param("fsdp1", marks=pytest.mark.gpu), "fsdp2"])
def test_an_empty_model_is_filled(kind, tmp_path):
    def script(folder):
        strategy = strategy_of(fabric, kind, False, parallelize_fn=lambda net, mesh: fsdp.fully_shard(net))
        runner = fabric.Fabric(strategy=strategy, **places())
        runner.launch()
        with runner.init_module(empty_init=True):
            module = torch.nn.Linear(4, 6)
        assert module.weight.is_meta
        model = runner.setup(module)
        return model, plain(model(runner.to_device(torch.eye(4))))

    first, second = launch(script, tmp_path, under_run="fairscale")
    assert torch.equal(first, second) and 0 < first.abs().max() <= 1
