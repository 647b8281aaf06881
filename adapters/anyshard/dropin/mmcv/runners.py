"""Makes mmcv's runners, and their subclasses, right for sharded models."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import time
import types
from pathlib import Path
from typing import Any

from anyshard.dropin.mmcv.allreduce import average_replicas
from anyshard.dropin.openmmlab import optimizers, reading, writing
from anyshard.dropin.openmmlab.saving import Save
from anyshard.dropin.openmmlab.unused import as_in_graph
from anyshard.formats import writer
from anyshard.patching import Function, Patches

PATCHES = Patches()


def support() -> None:
    if not PATCHES:
        PATCHES.after_import("mmcv.runner", _patch)


def _patch(package: Any) -> None:
    mmcv, checkpoints = sys.modules["mmcv"], package.checkpoint
    reading.patch_loaders(PATCHES, checkpoints, mmcv.Config)
    PATCHES.wrap(checkpoints, "load_checkpoint", _load_checkpoint)
    PATCHES.wrap(checkpoints, "save_checkpoint", _save_checkpoint)
    PATCHES.wrap(package.BaseRunner, "call_hook", _call_hook)
    PATCHES.wrap(package.BaseRunner, "load_checkpoint", _load_into_runner)
    PATCHES.wrap(package.IterBasedRunner, "resume", _resume_by_iteration)
    for runner in (package.EpochBasedRunner, package.IterBasedRunner):
        PATCHES.wrap(runner, "save_checkpoint", _save_from_runner)
    for name in ("allreduce_params", "allreduce_grads"):
        PATCHES.wrap(package.dist_utils, name, average_replicas)
    PATCHES.wrap(package.OptimizerHook, "detect_anomalous_parameters", _detect_unused)
    scaler = package.hooks.optimizer.GradScaler
    PATCHES.set(package.hooks.optimizer, "GradScaler", functools.partial(_scaler_with_settings, scaler))
    # To the hooks that prune checkpoints, a sharded one counts as a file.
    disk = mmcv.fileio.file_client.HardDiskBackend
    PATCHES.wrap(disk, "isfile", lambda stock, self, filepath: stock(self, filepath) or writing.is_folder(filepath))
    PATCHES.wrap(disk, "remove", _remove)


def _by_key(optimizer: Any, model: Any) -> dict[str, Any]:
    by_key = optimizer if isinstance(optimizer, dict) else {} if optimizer is None else {"": optimizer}
    for each in by_key.values():
        optimizers.attach(each, model)
    return by_key


def support_own_hook_calls(runner: Any = None) -> None:
    """A code base's runner may call its hooks without the stock method."""
    runner = runner or importlib.import_module("mmcv.runner").BaseRunner
    if "call_hook" in vars(runner) and not hasattr(runner.call_hook, "__wrapped__"):
        PATCHES.wrap(runner, "call_hook", _call_hook)
    for subclass in runner.__subclasses__():
        support_own_hook_calls(subclass)


def _call_hook(stock: Function, runner: Any, fn_name: str, *args: Any, **kwargs: Any) -> Any:
    from anyshard.dropin.mmcv.hooks import fit_new_hooks

    fit_new_hooks(runner, fn_name)
    return stock(runner, fn_name, *args, **kwargs)


def _load_checkpoint(stock: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    with reading.loading_into(model):
        return stock(model, *args, **kwargs)


def _load_into_runner(stock: Function, runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Every resume comes through here before it loads the optimizers."""
    _by_key(runner.optimizer, runner.model)
    return stock(runner, *args, **kwargs)


def _resume_by_iteration(
    stock: Function, runner: Any, checkpoint: str, resume_optimizer: bool = True, map_location: Any = "default"
) -> Any:
    """The default asks for a GPU even where there is none."""
    return stock(runner, checkpoint, resume_optimizer, "cpu" if map_location == "default" else map_location)


def _save_from_runner(stock: Function, runner: Any, *args: Any, **kwargs: Any) -> None:
    """Also where every rank calls this, only the first may write and link."""
    Save(runner.model, _by_key(runner.optimizer, runner.model)).run(functools.partial(stock, runner, *args, **kwargs))


def _save_checkpoint(
    stock: Function, model: Any, filename: str, optimizer: Any = None, meta: Any = None, file_client_args: Any = None
) -> None:
    from mmcv import __version__
    from mmcv.parallel import is_module_wrapper
    from mmcv.runner.checkpoint import get_state_dict, weights_to_cpu

    by_key = _by_key(optimizer, model)
    is_on_disk = writing.is_local(filename) and (file_client_args or {}).get("backend", "disk") == "disk"

    def save() -> None:
        if not is_on_disk or not isinstance(meta, (dict, type(None))):
            writing.refuse_remote_folder(filename)
            return stock(model, filename, optimizer, writing.plain(meta, "meta"), file_client_args)  # type: ignore[no-any-return]
        facts = {**(meta or {}), "mmcv_version": __version__, "time": time.asctime()}
        if (classes := getattr(model.module if is_module_wrapper(model) else model, "CLASSES", None)) is not None:
            facts["CLASSES"] = classes
        checkpoint = {"meta": facts, "state_dict": weights_to_cpu(get_state_dict(model))}
        if by_key:
            states = {key: each.state_dict() for key, each in by_key.items()}
            checkpoint["optimizer"] = states if isinstance(optimizer, dict) else states[""]
        writing.write(checkpoint, filename)

    Save(model, by_key).run(save)


def _remove(stock: Function, backend: Any, filepath: Any) -> None:
    if writing.is_folder(filepath) and not os.path.islink(filepath):
        writer.remove(Path(filepath))
    else:
        stock(backend, filepath)


def _detect_unused(stock: Function, hook: Any, loss: Any, runner: Any) -> None:
    stock(hook, loss, types.SimpleNamespace(logger=runner.logger, model=as_in_graph(runner.model)))


def _scaler_with_settings(cls: Any, **settings: Any) -> Any:
    scaler = cls(**settings)
    scaler._anyshard_settings = settings
    return scaler
