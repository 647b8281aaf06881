"""Fits each hook of a runner to a sharded model, or refuses it before the first step."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable

import torch
from mmcv.runner import EvalHook, Fp16OptimizerHook, Hook

from anyshard.dropin.mmcv import averages
from anyshard.dropin.openmmlab.standby import Standby
from anyshard.errors import ShardingError
from anyshard.state import sharded_states_in
from anyshard.training.scaler import GradScaler


def fit(runner: Any, hook: Any, is_local: bool) -> None:
    if isinstance(hook, Fp16OptimizerHook):
        _fit_fp16(hook, runner)
    if isinstance(hook, EvalHook) and runner.rank != 0:  # the hook for one process would save on each
        hook._save_ckpt = lambda *args, **kwargs: None
    if isinstance(hook, EvalHook) and is_local:
        hook._do_evaluate = functools.partial(_evaluate, hook, hook._do_evaluate)
    if isinstance(hook, Hook) and is_local:
        before_run = hook.before_run

        def start(runner: Any) -> None:
            before_run(runner)
            for sharded in sharded_states_in(runner.model):
                averages.fit(hook, sharded)

        hook.before_run = start


def _evaluate(hook: Any, evaluate: Callable[[Any], None], runner: Any) -> None:
    """Ranks with different numbers of batches cannot gather unit by unit, so they gather everything first."""
    states = sharded_states_in(runner.model)
    counts = [] if Standby.acting else states[0].topology.roll_call.exchange("Evaluation", len(hook.dataloader))
    with contextlib.ExitStack() as stack:
        for sharded in states if len(set(counts)) > 1 else ():
            stack.enter_context(sharded.summon("Evaluation", writes_back=False)).open_all()
        evaluate(runner)


def _fit_fp16(hook: Any, runner: Any) -> None:
    sharded = sharded_states_in(runner.model)[0]
    if sharded.config.param_dtype not in (None, torch.float16, torch.float32):
        raise ShardingError(
            f"{type(hook).__name__} computes in fp16, and the model has param_dtype={sharded.config.param_dtype}. "
            "Remove the config's fp16 setting, since bf16 needs no loss scale, or pass param_dtype='fp16'."
        )
    scaler = hook.loss_scaler
    if isinstance(scaler, torch.cuda.amp.GradScaler):
        # Without a GPU torch's scaler turns itself off, and forgets its settings.
        settings = getattr(scaler, "_anyshard_settings", {"init_scale": hook._scale_update_param or 2.0**16})
        hook.loss_scaler = GradScaler(sharded.topology, **settings)
        if scaler.is_enabled():
            hook.loss_scaler.load_state_dict(scaler.state_dict())
    if sharded.topology.device.type == "cpu":
        before_run = hook.before_run

        def without_autocast(runner: Any) -> None:
            before_run(runner)
            runner.logger.warning("anyshard: mmcv's fp16 autocast needs a GPU. On the CPU only the loss is scaled.")
            for module in runner.model.modules():
                if getattr(module, "fp16_enabled", False):
                    module.fp16_enabled = False

        hook.before_run = without_autocast
