"""Makes mmengine's `Runner`, and its subclasses, right for sharded models."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

import torch

from anyshard.dropin.openmmlab import optimizers, reading, writing
from anyshard.dropin.openmmlab.saving import Save, current_save
from anyshard.dropin.openmmlab.unused import as_in_graph
from anyshard.formats.foreign.records import CLASS
from anyshard.patching import Function, Patches
from anyshard.state import broadcast_buffers, sharded_states_in

PATCHES = Patches()
_HISTORY = ("_log_history", "_count_history")


def support() -> None:
    if not PATCHES:
        PATCHES.after_import("mmengine.runner", _patch)


def _patch(package: Any) -> None:
    mmengine = sys.modules["mmengine"]
    reading.patch_loaders(PATCHES, package.checkpoint, mmengine.Config)
    PATCHES.wrap(package.checkpoint, "save_checkpoint", _write)
    PATCHES.wrap(package.Runner, "_init_model_weights", _init_weights)
    PATCHES.wrap(package.Runner, "build_optim_wrapper", _build_optim_wrapper)
    PATCHES.wrap(package.Runner, "save_checkpoint", _save)
    PATCHES.wrap(package.Runner, "load_checkpoint", _load)
    PATCHES.wrap(mmengine.logging.MessageHub, "load_state_dict", _load_messages)
    PATCHES.wrap(
        mmengine.model.utils, "detect_anomalous_params", lambda stock, loss, model: stock(loss, as_in_graph(model))
    )


def _by_key(optim_wrapper: Any, model: Any) -> dict[str, Any]:
    """Nothing while it is still a config."""
    wrappers = getattr(optim_wrapper, "optim_wrappers", None) or {"": optim_wrapper}
    by_key = {key: each.optimizer for key, each in wrappers.items() if hasattr(each, "update_params")}
    for optimizer in by_key.values():
        optimizers.attach(optimizer, model)
    return by_key


def _build_optim_wrapper(stock: Function, runner: Any, optim_wrapper: Any) -> Any:
    built = stock(runner, optim_wrapper)
    _by_key(built, runner.model)
    return built


def _init_weights(stock: Function, runner: Any) -> None:
    """`BaseModule.init_weights` keeps every parameter until its end, and reads all of them on rank 0 alone."""
    from mmengine.model import is_model_wrapper

    states, model = sharded_states_in(runner.model), runner.model
    model = model.module if is_model_wrapper(model) else model
    if not states:
        stock(runner)
    # With the init option the weights have their values, and the model may be too large to gather.
    elif hasattr(model, "init_weights") and all(sharded.config.init is None for sharded in states):
        with contextlib.ExitStack() as stack:
            for sharded in states:
                stack.enter_context(sharded.summon("init_weights()", writes_back=True)).open_all()
            model.init_weights()
        broadcast_buffers(model, states[0].topology)


def _save(stock: Function, runner: Any, *args: Any, **kwargs: Any) -> None:
    Save(runner.model, _by_key(runner.optim_wrapper, runner.model)).run(
        functools.partial(stock, runner, *args, **kwargs)
    )


def _write(
    stock: Function, checkpoint: Any, filename: str, file_client_args: Any = None, backend_args: Any = None
) -> Any:
    if current_save() is None:
        return stock(checkpoint, filename, file_client_args, backend_args)
    if "message_hub" in checkpoint:
        messages = checkpoint["message_hub"]
        histories = {name: _plain_history(history) for name, history in messages["log_scalars"].items()}
        checkpoint = {**checkpoint, "message_hub": {**messages, "log_scalars": histories}}
    backend = (file_client_args or backend_args or {}).get("backend", "local")
    if writing.is_local(filename) and backend in ("local", "disk"):
        return writing.write(checkpoint, filename)
    writing.refuse_remote_folder(filename)
    return stock(writing.plain(checkpoint, "checkpoint"), filename, file_client_args, backend_args)


def _plain_history(history: Any) -> dict[str, Any]:
    """In the form that our reader gives a pickled one, which `weights_only=True` would refuse."""
    state = {name: torch.tensor(getattr(history, name)) for name in _HISTORY}
    return {
        CLASS: "mmengine.logging.history_buffer.HistoryBuffer",
        "state": {**state, "max_length": history.max_length},
    }


def _load_messages(stock: Function, hub: Any, state_dict: Any) -> None:
    from mmengine.logging import HistoryBuffer

    if isinstance(state_dict, dict) and "log_scalars" in state_dict:
        histories = dict(state_dict["log_scalars"])
        for name, saved in histories.items():
            if isinstance(saved, dict) and "state" in saved:
                lists = (saved["state"][field].tolist() for field in _HISTORY)
                histories[name] = HistoryBuffer(*lists, saved["state"]["max_length"])
        state_dict = {**state_dict, "log_scalars": histories}
    stock(hub, state_dict)


def _load(stock: Function, runner: Any, *args: Any, **kwargs: Any) -> Any:
    with reading.loading_into(runner.model):
        return stock(runner, *args, **kwargs)
