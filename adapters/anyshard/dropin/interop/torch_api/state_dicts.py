"""`get_state_dict`, `set_state_dict` and their model and optimizer forms, from torch.distributed.checkpoint."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor.api import ShardedTensor

from anyshard.checkpoint import boxes
from anyshard.checkpoint.optimizer_state import names_in
from anyshard.checkpoint.optimizer_values import whole_copy
from anyshard.dropin.interop.torch_api import optimizers
from anyshard.dropin.interop.torch_api.saving import with_global_tensors
from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.state import Form, in_form, parameters_of, shard_what_waits, sharded_states_in
from anyshard.tensors.tensor import GlobalTensor


class _StateDictCall:
    """The model's half goes through torch's own functions, which know the keys of wrappers and hooks."""

    def __init__(self, api: Any, given: Mapping[str, Any]) -> None:
        self._api, self._given, self._model = api, given, given["model"]
        self._options = options = given.get("options") or api.StateDictOptions()
        self._is_broadcast = getattr(options, "broadcast_from_rank0", False)
        if self._is_broadcast and not options.full_state_dict:
            raise ShardingError("broadcast_from_rank0 needs a whole state dict. Pass full_state_dict=True as well.")
        whole = Form.FIRST_RANK if options.cpu_offload else Form.WHOLE
        self._form = whole if options.full_state_dict else Form.SHARDED
        self._states, self._team = sharded_states_in(self._model), optimizers.team_of(self._model)

    def _without(self, *switches: str) -> Any:
        return dataclasses.replace(self._options, **{name: False for name in switches if hasattr(self._options, name)})

    def _stock(self, name: str, *args: Any, **kwargs: Any) -> Any:
        with Patches() as patches:
            patches.set(ShardedTensor, "is_meta", False)  # torch's own fails unless the rank has exactly one box
            return getattr(self._api, name).__wrapped__(self._model, *args, **kwargs)

    def _optimizers(self) -> list[Any]:
        given = self._given["optimizers"]
        return [given] if hasattr(given, "param_groups") else list(given)

    def get_model_state_dict(self) -> dict[str, Any]:
        is_stock = self._options.full_state_dict and all(sharded.config.exposes_shards for sharded in self._states)
        options = self._options if is_stock else self._without("full_state_dict", "cpu_offload", "broadcast_from_rank0")
        with in_form(self._states, self._form):
            state = self._stock("get_model_state_dict", submodules=self._given.get("submodules"), options=options)
        is_kept, on_cpu = self._form is not Form.FIRST_RANK or self._team.rank == 0, self._options.cpu_offload
        if self._form is not Form.SHARDED:
            state = with_global_tensors(state, lambda tensor: whole_copy(tensor, is_kept, on_cpu))
        state.update({key: optimizers.moved_to_cpu(value) for key, value in state.items() if on_cpu})
        return state if is_kept else {}  # type: ignore[no-any-return]

    def get_optimizer_state_dict(self) -> dict[str, Any]:
        joined: dict[str, Any] = {"state": {}, "param_groups": []}
        for optimizer in self._optimizers():
            self._api._init_optim_state(optimizer)
            saved = self._api._state_dict_fn(optimizer, "state_dict")()
            groups = optimizers.groups_in(optimizer)
            named = optimizers.named_state(self._model, groups, saved, self._form, self._options.cpu_offload)
            joined["state"].update(named.get("state", {}))
            joined["param_groups"] += named.get("param_groups", [])
        if getattr(self._options, "flatten_optimizer_state_dict", False):
            return self._api._flatten_optim_state_dict(joined)  # type: ignore[no-any-return]
        return joined if joined["param_groups"] else {}

    def get_state_dict(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.get_model_state_dict(), self.get_optimizer_state_dict()

    def set_model_state_dict(self) -> Any:
        options = self._without("full_state_dict", "cpu_offload", "broadcast_from_rank0")
        state = self._given["model_state_dict"]
        return self._stock(
            "set_model_state_dict", self._from_first(state) if self._is_broadcast else state, options=options
        )

    def _from_first(self, state: Any) -> dict[str, Any]:
        """One tensor at a time, of which each rank keeps its range."""
        with in_form(self._states, Form.SHARDED):
            places = self._stock("get_model_state_dict")
        received = {}
        for key in optimizers.from_first(self._team, list(state or ())):
            value = optimizers.from_first(self._team, optimizers.portable(state[key]) if self._team.rank == 0 else None)
            place = places.get(key)
            if isinstance(place, (GlobalTensor, ShardedTensor)) and place.shape == getattr(value, "shape", None):
                value = place.copy_(value) if isinstance(place, GlobalTensor) else boxes.filled(place, value)
            received[key] = value
        return received

    def set_optimizer_state_dict(self) -> None:
        given, loads = self._given["optim_state_dict"], []
        for optimizer in self._optimizers():
            groups = optimizers.groups_in(optimizer)
            named = given if not given or "state" in given else _unflattened(self._model, groups, given)
            loads.append((optimizer, optimizers.state_to_load(self._model, groups, named, self._is_broadcast)))
        for optimizer, state in loads:
            self._api._state_dict_fn(optimizer, "load_state_dict")(state_dict=state)

    def set_state_dict(self) -> Any:
        if self._optimizers():
            self.set_optimizer_state_dict()
        if self._given["model_state_dict"] or self._is_broadcast:
            return self.set_model_state_dict()
        return torch.nn.modules.module._IncompatibleKeys([], [])


def _unflattened(model: nn.Module, groups: optimizers.Groups, flat: Mapping[str, Any]) -> dict[str, Any]:
    """Its keys are "state.NAME.KEY" and "param_groups.NAME.KEY"."""
    names = names_in(model)
    known = {name for parameter in parameters_of(model).values() for name in names[parameter]}
    found: dict[str, dict[str, Any]] = {"state": {}, "param_groups": {}}
    for path, value in flat.items():
        section, *parts = path.split(".")
        depth = next((at for at in range(len(parts), 0, -1) if ".".join(parts[:at]) in known), None)
        if depth is not None:
            entries = found[section].setdefault(".".join(parts[:depth]), {})
            functools.reduce(lambda each, part: each.setdefault(part, {}), parts[depth:-1], entries)[parts[-1]] = value
    settings = found["param_groups"]
    members = [[name for parameter in group for name in names[parameter] if name in settings] for group in groups]
    return {
        "state": found["state"],
        "param_groups": [{**settings[each[0]], "params": each} for each in members if each],
    }


def _route(api: Any, name: str, stock: Function, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    shard_what_waits(given["model"])
    return getattr(_StateDictCall(api, given), name)() if sharded_states_in(given["model"]) else stock(*args, **kwargs)


def patch(patches: Patches, api: Any) -> None:
    for name in vars(_StateDictCall):
        if name.startswith(("get_", "set_")):
            patches.wrap(api, name, functools.partial(_route, api, name))
