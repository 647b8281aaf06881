"""Fits each hook of a runner to a sharded model, or refuses it before the first step."""

from __future__ import annotations

import torch
from mmcv.runner import BaseRunner, EvalHook, Fp16OptimizerHook, Hook

from anyshard.dropin.openmmlab.options import refuse_local_parameters
from anyshard.errors import ShardingError
from anyshard.state import sharded_states_in
from anyshard.training.scaler import GradScaler

_HOOK_COUNT, _IS_FITTED = "_anyshard_hook_count", "_anyshard_is_fitted"


def fit_new_hooks(runner: BaseRunner, stage: str) -> None:
    """Call it before each stage. It acts at the start of a run, and when hooks have been added since."""
    if stage != "before_run" and len(runner.hooks) == vars(runner).get(_HOOK_COUNT):
        return
    vars(runner)[_HOOK_COUNT] = len(runner.hooks)
    states = sharded_states_in(runner.model)
    for sharded in states:
        refuse_local_parameters(sharded.config.parameters)
    for hook in runner.hooks:
        if states and _IS_FITTED not in vars(hook):
            vars(hook)[_IS_FITTED] = True
            _fit(hook, runner)


def _fit(hook: Hook, runner: BaseRunner) -> None:
    if isinstance(hook, Fp16OptimizerHook):
        _fit_fp16(hook, runner)
    if isinstance(hook, EvalHook) and runner.rank != 0:  # the hook for one process would save on each
        hook._save_ckpt = lambda *args, **kwargs: None


def _fit_fp16(hook: Fp16OptimizerHook, runner: BaseRunner) -> None:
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

        def without_autocast(runner: BaseRunner) -> None:
            before_run(runner)
            runner.logger.warning("anyshard: mmcv's fp16 autocast needs a GPU. On the CPU only the loss is scaled.")
            for module in runner.model.modules():
                if getattr(module, "fp16_enabled", False):
                    module.fp16_enabled = False

        hook.before_run = without_autocast
