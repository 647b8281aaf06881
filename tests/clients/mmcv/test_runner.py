"""Stock runners and hooks on a sharded model, beside the same job on stock mmcv."""

import contextlib
import functools
import json
import math

import mmcv.runner
import pytest
import torch
from mmcv.runner import DistEvalHook, Hook, master_only
from mmcv_jobs import (
    SGD,
    Regressor,
    assert_same_checkpoints,
    build_runner,
    installed,
    loader,
    new_logger,
    read,
    saved_in,
    train,
)

from anyshard import ShardedModel, ShardingError
from anyshard.dropin.mmcv import FSDP2Wrapper, MMShardedModel
from parity import SHARDING_BACKENDS, assert_close, vectors
from ranks import on_gpu, on_ranks, rank, world

NEWEST = SHARDING_BACKENDS[-1]


def both(backend, tmp_path, job, **options):
    """The job's results on stock mmcv and sharded."""
    results = []
    for name, chosen in (("stock", None), ("ours", backend)):
        with installed(chosen, **options):
            results.append(job(chosen, tmp_path / name))
    return results


def logged(folder, key):
    lines = [json.loads(line) for path in folder.glob("*.log.json") for line in path.read_text().splitlines()]
    return [line[key] for line in lines if key in line]


@on_ranks(3)
def test_training_saving_and_keeping_the_best(backend, tmp_path):
    def job(backend, folder):
        runner = build_runner(backend, folder, epochs=3, saving={"max_keep_ckpts": 2})
        runner.register_hook(mmcv.runner.EMAHook(momentum=0.3, warm_up=2), priority="HIGH")
        # The ranks get 3, 2 and 2 batches.
        runner.register_hook(DistEvalHook(loader(25), save_best="loss"), priority="LOW")
        runner.run([loader(), loader()], [("train", 1), ("val", 1)])
        torch.distributed.barrier()
        return runner

    stock, ours = both(backend, tmp_path, job)
    assert isinstance(ours.model, ShardedModel) and not isinstance(stock.model, ShardedModel)
    names = saved_in(tmp_path / "ours")
    assert names == saved_in(tmp_path / "stock")
    assert names[0].startswith("best_loss") and names[1:] == ["epoch_2.pth", "epoch_3.pth", "latest.pth"]
    for name in names:
        assert_same_checkpoints(tmp_path / "ours" / name, tmp_path / "stock" / name)
    saved, expected = (read(tmp_path / name / "latest.pth") for name in ("ours", "stock"))
    assert saved["meta"].keys() == expected["meta"].keys() and saved["meta"]["CLASSES"] == Regressor.CLASSES
    assert saved["state_dict"]._metadata == expected["state_dict"]._metadata
    assert max(logged(tmp_path / "stock", "grad_norm")) > 0.3
    for key in ("grad_norm", "loss"):
        assert_close(logged(tmp_path / "ours", key), logged(tmp_path / "stock", key), 1e-4)


@pytest.mark.parametrize("broadcast_buffers", [True, False])
@on_ranks(2)
def test_accumulation_and_buffers(broadcast_buffers, tmp_path):
    def job(backend, folder):
        step = {"type": "GradientCumulativeOptimizerHook", "cumulative_iters": 3, "grad_clip": {"max_norm": 0.3}}
        return train(build_runner(backend, folder, step=step, broadcast_buffers=broadcast_buffers))

    stock, ours = both(NEWEST, tmp_path, job)
    assert_same_checkpoints(tmp_path / "ours/latest.pth", tmp_path / "stock/latest.pth")
    assert_close(ours.model.module.norm.running_mean, stock.model.module.norm.running_mean)


@pytest.mark.parametrize("backend", SHARDING_BACKENDS)
@on_ranks(2)
def test_fp16_hook_scales_the_loss_and_all_ranks_skip_an_overflow(backend, tmp_path):
    class Overflow(Hook):
        """On the first step, in one rank's piece."""

        def before_run(self, runner):
            hook = next(hook for hook in runner.hooks if hasattr(hook, "loss_scaler"))
            unscale = hook.loss_scaler.unscale_

            def spoil(optimizer):
                if runner.iter == 0 and rank() == 1:
                    next(p for p in runner.model.parameters() if p.grad is not None and p.numel()).grad.fill_(math.inf)
                unscale(optimizer)

            hook.loss_scaler.unscale_ = spoil

    class SkipsFirstStep(mmcv.runner.OptimizerHook):
        def before_run(self, runner):
            if on_gpu():
                mmcv.runner.wrap_fp16_model(runner.model)

        def after_train_iter(self, runner):
            runner.outputs["loss"].backward() if runner.iter == 0 else super().after_train_iter(runner)

    clip = {"max_norm": 0.3}
    with installed(None):
        train(build_runner(None, tmp_path / "stock", step=SkipsFirstStep(clip)))
    with installed(backend):
        runner = build_runner(
            backend, tmp_path, step=mmcv.runner.Fp16OptimizerHook(clip, loss_scale={"init_scale": 64.0})
        )
        runner.register_hook(Overflow())
        train(runner)
    assert read(tmp_path / "latest.pth")["meta"]["fp16"]["loss_scaler"]["scale"] == 32
    assert_same_checkpoints(tmp_path / "latest.pth", tmp_path / "stock/latest.pth")


class StateDictEMA(mmcv.runner.EMAHook):
    """Averages buffers too, from the tensors of `state_dict()`, as detection code bases do."""

    def before_run(self, runner):
        model = runner.model.module
        self.model_parameters = {name: value for name, value in model.state_dict().items() if value.is_floating_point()}
        self.param_ema_buffer = {name: f"ema_{name.replace('.', '_')}" for name in self.model_parameters}
        for name, value in self.model_parameters.items():
            model.register_buffer(self.param_ema_buffer[name], value.clone())
        self.model_buffers = dict(model.named_buffers())
        if self.checkpoint:
            runner.resume(self.checkpoint)


@pytest.mark.parametrize("hook", [mmcv.runner.EMAHook, StateDictEMA])
@pytest.mark.parametrize("checkpoint_format", ["stock", "sharded"])
@on_ranks(3)
def test_averages_resume(hook, checkpoint_format, tmp_path):
    def job(backend, folder):
        for epochs, start in ((1, None), (2, str(folder / "latest.pth"))):
            runner = build_runner(backend, folder, epochs)
            runner.register_hook(hook(momentum=0.3, warm_up=2, resume_from=start), priority="HIGH")
            train(runner)
        return mmcv.runner.checkpoint._load_checkpoint(str(folder / "latest.pth"), "cpu")

    stock, ours = both(NEWEST, tmp_path, job, checkpoint_format=checkpoint_format)
    assert "ema_head_weight" in ours["state_dict"]
    assert_same_checkpoints(ours, stock)


@on_ranks(2)
def test_syncing_buffers_leaves_the_averages_alone(tmp_path):
    def job(backend, folder):
        # Stock mmcv fails on BatchNorm's counter, so its run averages nothing.
        runner = build_runner(backend, folder, 1, saving={"sync_buffer": bool(backend)})
        runner.register_hook(mmcv.runner.EMAHook(momentum=0.3), priority="HIGH")
        return train(runner).model.module.norm.running_mean

    stock, ours = both(NEWEST, tmp_path, job)
    torch.distributed.all_reduce(stock)
    assert_close(ours, stock / world())
    ours, stock = (read(tmp_path / name / "latest.pth")["state_dict"] for name in ("ours", "stock"))
    assert_close(ours["ema_blocks_1_up_weight"], stock["ema_blocks_1_up_weight"])


class Watcher(Hook):
    """Uses the model, its gradients and its optimizer on rank 0 alone."""

    @master_only
    def after_train_epoch(self, runner):
        model = runner.model.eval()
        with torch.no_grad():
            errors = model(x=vectors(), target=vectors()[:, 0], return_loss=False)
        gradients = {name: p.grad for name, p in model.module.named_parameters() if p.requires_grad}
        seen = {"errors": errors, "gradients": gradients, "state": model.module.state_dict()}
        torch.save({**seen, "optimizer": runner.optimizer.state_dict()["state"]}, f"{runner.work_dir}/seen.pt")


class Snapshots(Hook):
    def after_train_iter(self, runner):
        if runner.rank == 0 and runner.iter == 1:
            mmcv.runner.save_checkpoint(runner.model.module.blocks, f"{runner.work_dir}/blocks.pt")


class EvaluatesAlone(mmcv.runner.EvalHook):
    _do_evaluate = master_only(mmcv.runner.EvalHook._do_evaluate)


class OwnRunner(mmcv.runner.EpochBasedRunner):
    def save_checkpoint(self, out_dir, **ignored):
        state = mmcv.runner.checkpoint.get_state_dict(self.model)
        meta = {"epoch": self.epoch, "iter": self.iter}
        torch.save({"meta": meta, "state_dict": state, "optimizer": self.optimizer.state_dict()}, f"{out_dir}/own.pt")


@on_ranks(3)
def test_a_code_bases_own_hooks_and_runner_work_on_rank_0_alone(sharding_backend, tmp_path):
    def job(backend, folder):
        runner = build_runner(backend, folder, cls=OwnRunner, broadcast_buffers=False)
        runner.register_custom_hooks([Watcher(), Snapshots(), EvaluatesAlone(loader(), interval=2)])
        train(runner)

    both(sharding_backend, tmp_path, job)
    assert_same_checkpoints(tmp_path / "ours/own.pt", tmp_path / "stock/own.pt")
    assert_close(logged(tmp_path / "ours", "loss"), logged(tmp_path / "stock", "loss"), 1e-4)
    assert_close(read(tmp_path / "ours/seen.pt"), read(tmp_path / "stock/seen.pt"))
    assert_close(read(tmp_path / "ours/blocks.pt")["state_dict"], read(tmp_path / "stock/blocks.pt")["state_dict"])


@on_ranks(2)
def test_only_unused_parameters_are_reported(tmp_path):
    with installed(NEWEST):
        runner = build_runner(NEWEST, tmp_path, 1, step={"detect_anomalous_params": True}, find_unused_parameters=True)
        runner.model.module.blocks[1].forward = lambda x: x
        train(runner)
    reported = {line.split()[0] for line in runner.logger.handlers[0].lines if "computational graph" in line}
    assert reported == {f"blocks.1.{name}" for name, _ in runner.model.module.blocks[1].named_parameters()}


def allreduce_grads(parameters):
    for parameter in parameters:
        if parameter.grad is not None:
            torch.distributed.all_reduce(parameter.grad.div_(world()))


class Averages(Hook):
    def after_train_iter(self, runner):
        allreduce_grads(runner.model.parameters())


class SavesBehindBarrier(Hook):
    def after_train_epoch(self, runner):
        if runner.rank == 0:
            runner.save_checkpoint(runner.work_dir)
        torch.distributed.barrier()


@on_ranks(2)
def test_the_fp16_hook_on_a_bf16_model_is_refused_before_the_first_step(tmp_path):
    with installed(NEWEST, param_dtype="bf16"):
        runner = build_runner(NEWEST, tmp_path, step=mmcv.runner.Fp16OptimizerHook())
        with pytest.raises(ShardingError, match="Remove the config's fp16"):
            train(runner)
    assert runner.iter == 0


@on_ranks(2)
def test_local_parameters_are_refused_on_every_rank(tmp_path):
    refused = functools.partial(pytest.raises, ShardingError, match="parameters='local'.*without that option")
    with refused():
        MMShardedModel(Regressor(), parameters="local")
    with refused():
        FSDP2Wrapper(Regressor(), parameters="local")
    with refused(), installed(NEWEST, parameters="local"):
        pass
    with installed(NEWEST):
        model = ShardedModel(Regressor(), parameters="local")
        runner = mmcv.runner.EpochBasedRunner(model, work_dir=str(tmp_path), logger=new_logger(), max_epochs=1)
        with refused():
            train(runner)
        with refused():
            mmcv.runner.save_checkpoint(model, str(tmp_path / "model.pth"))


@mmcv.runner.OPTIMIZERS.register_module(force=True)
class LayerWise(torch.optim.SGD):
    """Scales each gradient by its weight's norm, as LARS does."""

    @torch.no_grad()
    def step(self):
        for weight in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
            weight.grad.mul_(weight.norm() / (weight.grad.norm() + 1))
        super().step()


def norms_of(model):
    return [float(each.detach().norm()) for each in model.parameters()]


class Momentum(Hook):
    """Moves a frozen layer toward a trained one, whose pieces lie elsewhere. Rank 0 alone looks at the result."""

    def after_train_iter(self, runner):
        online, target = (block.norm for block in reversed(runner.model.module.blocks))
        for new, old in zip(online.parameters(), target.parameters()):
            old.data = old.data * 0.5 + new.data * 0.5
        if runner.rank == 0:
            runner.meta.setdefault("norms", []).append(norms_of(runner.model))


class OwnHookCalls(mmcv.runner.EpochBasedRunner):
    def call_hook(self, stage):
        for hook in self._hooks:
            getattr(hook, stage)(self)


@on_ranks(3)
def test_code_that_needs_whole_parameters_needs_no_recognition(sharding_backend, tmp_path):
    def job(backend, folder):
        runner = build_runner(backend, folder, optimizer={**SGD, "type": "LayerWise"}, cls=OwnHookCalls)
        runner.register_custom_hooks([Momentum(), Averages(), SavesBehindBarrier()])
        return train(runner).meta.get("norms", [])

    assert_close(*both(sharding_backend, tmp_path, job))
    assert_same_checkpoints(tmp_path / "ours/latest.pth", tmp_path / "stock/latest.pth")


def errors_of(runner):
    with torch.no_grad():
        errors = runner.model.eval()(x=vectors(), target=vectors()[:, 0], return_loss=False)
    runner.model.train()
    return errors


class Peeks(Hook):
    def after_train_epoch(self, runner):
        if runner.rank == 0:
            runner.meta.setdefault("errors", []).append(errors_of(runner))


class Counts(Hook):
    @master_only
    def after_train_iter(self, runner):
        runner.meta["count"] = runner.iter


class Notes(Hook):
    def before_run(self, runner):
        with contextlib.suppress(OSError):
            self.note(None)

    @master_only
    def note(self, text):
        if text is None:
            raise OSError("the hook catches this")
        self.last = text


@on_ranks(3)
def test_rank_0_uses_the_model_alone_in_any_hook_of_any_runner(tmp_path):
    def job(backend, folder):
        runner = build_runner(backend, folder, cls=OwnHookCalls, broadcast_buffers=False)
        runner.register_hook(mmcv.runner.EMAHook(momentum=0.3), priority="HIGH")
        runner.register_custom_hooks([Peeks(), SavesBehindBarrier(), notes := Notes(), *[Counts()] * (rank() == 0)])
        train(runner)
        if rank() == 0:
            notes.note("finished")
        return [runner.meta.get(key, 0) for key in ("errors", "count")]

    assert_close(*both(NEWEST, tmp_path, job))
    assert_same_checkpoints(tmp_path / "ours/latest.pth", tmp_path / "stock/latest.pth")
