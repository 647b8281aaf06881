"""Runs torch's elementwise optimizers on the shards of global parameters, and its per-tensor ones on owners.

Any other runs on the global tensors.
"""

from __future__ import annotations

import collections
import functools
import inspect
import types
from typing import Any

import torch

from anyshard.errors import ShardingError
from anyshard.patching import Patches
from anyshard.state import ShardedParam, as_global, find_param
from anyshard.tensors.expressions import digest, spell
from anyshard.tensors.tensor import GlobalTensor, storage_behind
from anyshard.training.on_owners import step_on_owners
from anyshard.training.optimizers import members_of
from anyshard.training.stand_ins import standing_in
from anyshard.versions.optim import empty_ones_first
from anyshard.versions.subclasses import means_missing_memory
from anyshard.versions.transforms import outside_compiler

_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "Adagrad", "Adadelta", "ASGD")
_PER_TENSOR = ("Muon", "Adafactor")


@functools.cache
def patch_optimizers() -> None:
    patches = Patches()
    for names, way in (_ELEMENTWISE, _step_on_shards), (_PER_TENSOR, step_on_owners):
        for cls in (getattr(torch.optim, name) for name in names if hasattr(torch.optim, name)):
            if "step" in vars(cls):
                patches.set(cls, "step", _stepping(cls.step, way))
    patches.wrap(torch.optim.Optimizer, "load_state_dict", _load_state_dict)
    sets_to_none = inspect.signature(torch.optim.Optimizer.zero_grad).parameters["set_to_none"].default
    patches.wrap(torch.optim.Optimizer, "zero_grad", outside_compiler(functools.partial(_zero_grad, sets_to_none)))
    if add_hooks := getattr(torch.optim.Optimizer, "profile_hook_step", None):  # it wraps each class's `step`, once
        patches.set(torch.optim.Optimizer, "profile_hook_step", staticmethod(lambda step: add_hooks(_explaining(step))))


def _zero_grad(by_default: bool, stock: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    """torch first reads each `.grad`, for which a global tensor would be made only to be dropped."""
    if args[0] if args else kwargs.get("set_to_none", by_default):
        for member in members_of(optimizer):
            if isinstance(member, GlobalTensor):
                member.grad = None
    stock(optimizer, *args, **kwargs)


def declare_per_tensor(optimizer: Any) -> None:
    optimizer.step = types.MethodType(_stepping(type(optimizer).step, step_on_owners), optimizer)


def _explaining(step: Any) -> Any:
    @functools.wraps(step)
    def run(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return step(optimizer, *args, **kwargs)
        except RuntimeError as error:
            params = map(find_param, members_of(optimizer))
            if not means_missing_memory(error) or (param := next(filter(None, params), None)) is None:
                raise
            raise ShardingError(
                f"{type(optimizer).__name__} hands parameters such as {param.name!r} to a native kernel, and a rank "
                "has only a part of each. Use an optimizer that is written with torch's functions or, if this one is "
                "elementwise, ShardedModel(module), whose parameters are plain pieces."
            ) from error

    return run


def _stepping(stock: Any, way: Any) -> Any:
    """torch wraps `step` to run the user's hooks. That must stay outside, so that hooks see global tensors."""
    add_hooks = getattr(torch.optim.Optimizer, "profile_hook_step", None)
    # Not by its `hooked`: the compiler of torch 2.1 takes the wrapper off, and sets that all the same.
    is_wrapped = add_hooks is not None and getattr(stock, "__code__", None) is add_hooks(stock).__code__
    inner = stock.__wrapped__ if is_wrapped else stock

    @functools.wraps(inner)
    def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = any(isinstance(each, GlobalTensor) for each in members_of(optimizer))
        if not is_ours or optimizer.defaults.get("differentiable"):
            return inner(optimizer, *args, **kwargs)
        closure = args[0] if args else kwargs.pop("closure", None)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        _step(optimizer, functools.partial(inner, optimizer, *((None, *args[1:]) if args else ()), **kwargs), way)
        return loss

    if not is_wrapped:
        return step
    hooked: Any = add_hooks(step)  # type: ignore[misc]
    hooked.hooked = True
    return hooked


@outside_compiler
def _step(optimizer: Any, step: Any, way: Any) -> None:
    members = members_of(optimizer)
    params = {
        each: param for each in members if (param := find_param(each)) and param.is_global and each is param.parameter
    }
    states: list[Any] = list(dict.fromkeys([param.owner for param in params.values()]))
    for sharded in states:
        sharded.refuse_while_summoned("An optimizer")
        sharded.finish_gradients()
        sharded.scheduler.before_edit(None)
    synchronizers = {sharded.synchronizer for sharded in states} - {None}
    teams = {sharded.topology.shard.id for sharded in states} if way is step_on_owners else ()
    has_copies = len(params) < len(members) and any(isinstance(m, GlobalTensor) for m in members if m not in params)
    if len(synchronizers) > 1 or len(teams) > 1 or has_copies:
        step()
    elif not synchronizers:
        way(optimizer, step, params)
    else:
        tensors, synchronizer = shard_state(optimizer), synchronizers.pop()
        assert synchronizer is not None
        key = [(s.name, s.expression.id) for s in (each._anyshard_view.cell.storage for each in (*params, *tensors))]
        settings = [spell({k: v for k, v in group.items() if k != "params"}) for group in optimizer.param_groups]
        with synchronizer.writing_shards("optimizer.step()", digest((key, settings))) as is_alike:
            if is_alike and all(map(storage_behind, tensors)):
                synchronizer.expect_direct_writes(tensor._anyshard_view.cell.storage for tensor in tensors)
                way(optimizer, step, params)
                return
        step()  # the ranks have different optimizers, as under ZeRO


def _step_on_shards(optimizer: Any, step: Any, params: dict[Any, ShardedParam]) -> None:
    state, param_of = optimizer.state, {id(parameter): param for parameter, param in params.items()}
    shown: Any = collections.defaultdict(dict)
    given = {}
    for key, entries in state.items():
        if (param := param_of.get(id(key))) is None:
            shown[key] = entries
        else:
            given[param] = _parts(entries)
            shown[param.local] = given[param].copy()

    def replace(members: list[Any]) -> dict[int, Any]:
        return empty_ones_first([param_of[id(each)].local if id(each) in param_of else each for each in members])

    try:
        with standing_in(optimizer, shown, replace):
            step()
    finally:
        for parameter, param in params.items():
            before = given.get(param, {})
            for name, value in shown.pop(param.local, before).items():
                if name not in before or value is not before[name]:
                    is_part = param.is_split and name != "step" and isinstance(value, torch.Tensor) and value.dim() == 1
                    state[parameter][name] = as_global(param, value) if is_part else value
        state.update(shown)


def _parts(entries: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value._anyshard_view.cell.storage.part if isinstance(value, GlobalTensor) else value
        for name, value in entries.items()
    }


def shard_state(optimizer: Any) -> list[Any]:
    """Splits the entries that have a parameter's shape as that is split, and returns them."""
    found = []
    for parameter, entries in optimizer.state.items():
        if (own := storage_behind(parameter)) is None:
            continue
        for name, value in entries.items():
            if name == "step":
                continue
            storage = storage_behind(value)
            if (
                storage is None
                or storage.synchronizer is not own.synchronizer
                or (storage.split is not own.split != storage.split)
            ):
                if not isinstance(value, torch.Tensor) or value.shape != parameter.shape:
                    continue
                entries[name] = _split_like(parameter, value)
            found.append(entries[name])
    return found


def _split_like(parameter: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(parameter.data, dtype=value.dtype).copy_(value.detach())


def _load_state_dict(stock: Any, optimizer: Any, state_dict: Any) -> Any:
    """torch would first move all of the state to the GPU, whole."""
    labels = [label for group in state_dict.get("param_groups", ()) for label in group["params"]]
    members, states = members_of(optimizer), {}
    for label, parameter in zip(labels, members):
        if storage_behind(parameter) is not None and isinstance(state := state_dict["state"].get(label), dict):
            wholes = (k for k, v in state.items() if type(v) is torch.Tensor and v.shape == parameter.shape)
            states[label] = {**state, **{key: _split_like(parameter, state[key]) for key in wholes if key != "step"}}
    result = stock(optimizer, {**state_dict, "state": {**state_dict["state"], **states}} if states else state_dict)
    shard_state(optimizer)
    return result
