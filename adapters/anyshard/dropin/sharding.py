"""Sharding that can be undone, so that an outer wrap can take over what inner wraps have sharded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from anyshard.checkpoint.filling import is_checkpoint
from anyshard.config import ShardConfig
from anyshard.dropin.batch_norms import follow_statistics
from anyshard.dropin.hollow import hollow
from anyshard.errors import ShardingError
from anyshard.model import ShardedModel
from anyshard.plan.ignored import is_ignored
from anyshard.plan.packed import is_packed
from anyshard.state import Convert as Convert
from anyshard.state import ShardedParam, ShardedState, find_param, param_of, release, sharded_state_of

_ABSENT = object()
_SHARDING = "_dropin_sharding"

#: Hollow parameters, each with the `ShardedParam` whose shards still hold its values.
Parked = Mapping[nn.Parameter, ShardedParam]


def _hooks_of(module: nn.Module) -> Iterable[dict[int, Any]]:
    return (value for name, value in vars(module).items() if name.endswith("_hooks") and isinstance(value, dict))


class Sharding:
    """A `ShardedModel`, with a record of what it changed in the modules."""

    def __init__(self, root: nn.Module, config: ShardConfig, parked: Parked, syncs_buffers: bool = True) -> None:
        """`parked` gets its values back, also if the model is refused."""
        before = {module: dict(vars(module)) for module in root.modules()}
        known_hooks = {key for module in before for hooks in _hooks_of(module) for key in hooks}
        is_loaded = is_checkpoint(config.init, root)
        syncs_buffers |= is_loaded  # the checkpoint's take the place of each rank's own
        own = {name: buffer.clone() for name, buffer in root.named_buffers() if not (syncs_buffers or buffer.is_meta)}
        if config.param_dtype is not None:
            follow_statistics(root)
        try:
            self.model = ShardedModel(root, config)
        except ShardingError:
            refill(parked)
            raise
        self.sharded = sharded_state_of(self.model)
        vars(self.sharded)[_SHARDING] = self
        with self.sharded.writing_shards("Wrapping"):
            refill(parked)
        for name, buffer in root.named_buffers():
            if name in own:
                buffer.data.copy_(own[name])
        if is_loaded and parked:  # which have just been given their former values
            self.model.load(str(config.init))
        self._replaced = [
            (module, name, attributes.get(name, _ABSENT), value)
            for module, attributes in before.items()
            for name, value in vars(module).items()
            if value is not attributes.get(name, _ABSENT)
        ]
        self._hooks = [(hooks, set(hooks) - known_hooks) for module in before for hooks in _hooks_of(module)]

    @property
    def latest(self) -> Sharding:
        """This one, or the one that has taken its parameters over."""
        param = next((find_param(each.shown) for each in self.sharded.params), None)
        return (param and sharding_of(param.owner)) or self  # type: ignore[arg-type]

    def needs_new_shards(self, convert: Convert, may_change: bool) -> bool:
        """For `to`, `cuda`, `half` and the like. Only global parameters can leave the GPU."""
        sharded = self.sharded
        if (
            may_change
            and not sharded.config.exposes_shards
            and (sharded.is_parked or sharded.parking.changes_only_the_place(convert))
        ):
            sharded.parking.apply(convert)
            return False
        probes = [torch.empty(0, dtype=each.dtype, device=sharded.topology.device) for each in sharded.plan.buckets()]
        pairs = [(probe, convert(probe)) for probe in probes]
        if all(old.dtype == new.dtype and (old.device == new.device or sharded.config.offload) for old, new in pairs):
            return False
        if not may_change or not all(new.is_cuda or new.device == old.device for old, new in pairs):
            if sharded.parking.changes_only_the_place(convert):
                raise ShardingError("A part of a sharded model cannot move by itself. Move its outermost wrap.")
            self.model._apply(convert)  # which refuses
        return True

    def replaced_methods(self) -> list[str]:
        """Those of ours that other code has replaced since, so that they cannot be taken out."""
        return [
            f"{type(module).__name__}.{name}"
            for module, name, _, ours in self._replaced
            if callable(ours) and vars(module).get(name) is not ours
        ]

    def check_undoable(self) -> None:
        for method in self.replaced_methods():
            raise ShardingError(
                f"{method} was replaced after that module was wrapped, so it cannot be wrapped again. Apply "
                "checkpoint_wrapper and the like first."
            )

    def undo(self) -> Parked:
        """Leaves plain modules with hollow parameters. No rank gathers anything."""
        sharded = self.sharded
        self.check_undoable()
        sharded.require_all("Wrapping")
        sharded.settle()
        if sharded.is_parked:
            sharded.parking.apply(lambda tensor: tensor.to(sharded.topology.device))
        sharded.on_first_call.clear()
        self.model.reshard()
        for module, name, original, _ in self._replaced:
            if original is _ABSENT:
                vars(module).pop(name, None)
            else:
                vars(module)[name] = dict(dict.items(module._parameters)) if name == "_parameters" else original
        for hooks, keys in self._hooks:
            for key in keys:
                hooks.pop(key, None)
        for path, dtype in sharded.buffer_dtypes.items():
            owner, _, name = path.rpartition(".")
            buffers: Any = sharded.root.get_submodule(owner)._buffers
            buffers[name] = buffers[name].to(dtype)
        for param in sharded.params:
            release(param, hollow(param.slot.shape, param.shard.dtype, sharded.topology.device))
        return {param.shown: param for param in sharded.params}


def sharding_of(sharded: ShardedState) -> Sharding | None:
    """None for a model that no drop-in has sharded."""
    return vars(sharded).get(_SHARDING)


@torch.no_grad()
def refill(parked: Parked) -> None:
    """Give each parameter its values back, one at a time: its new range, or all of it if it is not sharded now."""
    for parameter, old in parked.items():
        whole = old.gather()
        if find_param(parameter) is None:
            parameter.data = old.own_slice(whole).to(parameter.dtype)
        else:
            new = param_of(parameter)
            new.shard.copy_(new.cut(whole))


def convert_parked(root: nn.Module, convert: Convert) -> None:
    """`to`, `half` and the like, for a model that has just been undone."""
    for parameter in (each for each in root.parameters() if not is_packed(each)):
        probe = convert(parameter.data if is_ignored(parameter) else parameter.new_empty(0))
        parameter.data = probe if is_ignored(parameter) else hollow(parameter.shape, probe.dtype, probe.device)
    for module in root.modules():
        module._buffers.update({name: convert(value) for name, value in module._buffers.items() if value is not None})
