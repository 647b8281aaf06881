"""The model's state dict. torch's own methods are right, and this adds the forms in which rank 0 alone has it."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from anyshard.checkpoint.module_code import entry_overrides
from anyshard.checkpoint.owned import Holders
from anyshard.checkpoint.sameness import require_same_weights
from anyshard.config import dtype_name
from anyshard.errors import ShardingError
from anyshard.formats.dtypes import dtype_named
from anyshard.plan.names import plain_name
from anyshard.plan.packed import is_wrapper
from anyshard.state import Form, ShardedState, as_global, in_form, whole_copy
from anyshard.tensors.tensor import GlobalTensor
from anyshard.tensors.whole import value_of
from anyshard.versions.subclasses import is_dtensor

LOAD = "load_state_dict()"


def state_dict(sharded: ShardedState, rank0_only: bool, *args: Any, **kwargs: Any) -> dict[str, Any]:
    with in_form([sharded], Form.FIRST_RANK if rank0_only else sharded.form):
        state: dict[str, Any] = sharded.root.state_dict(*args, **kwargs)
    if not args and kwargs.get("destination") is None:  # or else it is a parent's
        sharded.view.finish_state_dict(state)
    if not rank0_only:
        return state
    is_first = sharded.topology.everyone.rank == 0
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    wholes: dict[object, torch.Tensor] = {}
    for key, value in tensors.items():
        tie = value._anyshard_view.cell if isinstance(value, GlobalTensor) else id(value)
        if is_wrapper(value) and not is_dtensor(value):  # a packed weight, whose payload all ranks gather
            copy = whole_copy(value)
            wholes[tie] = copy.detach().cpu().clone() if is_first else torch.empty(0)
        if tie not in wholes:
            # A view has made copies already.
            needs_copy = not sharded.config.exposes_shards
            wholes[tie] = value_of(value, "state_dict()").to("cpu" if is_first else "meta", copy=needs_copy)
        state[key] = wholes[tie]
    return state if is_first else collections.OrderedDict()


def load_state_dict(
    sharded: ShardedState, state: Mapping[str, Any] | None, runs_override: bool = True, **options: bool
) -> Any:
    """`options` are only those that the user gave, since the module's override may have other defaults, or none."""
    sharded.require_all(LOAD)
    has_state = sharded.topology.roll_call.exchange(LOAD, bool(state))
    if has_state[0] and not all(has_state):
        state = _from_first(sharded, state)
    elif all(has_state):
        _require_same(sharded, state)
    if state and "module" not in sharded.root._modules and all(key.startswith("module.") for key in state):
        state = {key.removeprefix("module."): value for key, value in state.items()}  # as DDP's wrapper saves them
    if sharded.summoned is not None:  # the modules show copies
        sharded.summoned.writes_back = True
    with sharded.view.loading(), sharded.topology.roll_call.sharing_errors(LOAD):
        try:
            if runs_override and entry_overrides(sharded.root):
                return sharded.root.load_state_dict(state or {}, **options)
            return nn.Module.load_state_dict(sharded.root, state or {}, **options)
        except RuntimeError as error:
            raise ShardingError(
                f"{error}\nPass the whole state dict of this model on every rank, or on rank 0 alone."
            ) from error


def _require_same(sharded: ShardedState, state: Any) -> None:
    """Buffers may differ between ranks, and what is not a plain, whole weight is for the loading code to judge."""
    shapes = {name: param.shape for param in sharded.params for name in param.slot.names}
    weights = {
        key: value
        for key, value in (state.items() if isinstance(state, Mapping) else ())
        if type(value) in (torch.Tensor, nn.Parameter) and not value.is_meta and value.layout is torch.strided
        if value.shape == shapes.get(key, shapes.get(str(key).removeprefix("module.")))
    }
    require_same_weights(sharded.topology.roll_call, LOAD, weights)


def _from_first(sharded: ShardedState, state: Any) -> dict[str, Any]:
    """What `state_dict(rank0_only=True)` gave: each rank keeps its parts of the first rank's tensors."""
    topology, layout, wholes = sharded.topology, None, {}
    with topology.roll_call.sharing_errors(LOAD):
        if topology.everyone.rank == 0:
            holders = Holders.of(sharded)
            for key in (key for key in state if sharded.has_own and holders.rank_of(plain_name(key)) is not None):
                raise ShardingError(f"{key!r} is not shared by all ranks. Pass each rank its own state dict.")
            if other := [
                key for key, value in state.items() if not isinstance(value, torch.Tensor) or is_wrapper(value)
            ]:
                raise ShardingError(f"The state dict's {other[0]!r} is no plain tensor. Pass the dict on every rank.")
            wholes = {key: value_of(value, LOAD) for key, value in state.items()}
            layout = [(key, list(value.shape), dtype_name(value.dtype)) for key, value in state.items()]
    params = {name: param for param in sharded.params for name in param.slot.names}
    received: dict[str, Any] = {}
    entries = topology.roll_call.from_first(LOAD, layout)
    with sharded.writing_shards(LOAD):
        for key, shape, dtype in entries:
            whole = (
                torch.empty(shape, dtype=dtype_named(dtype), device="cpu") if layout is None else wholes[key].clone()
            )
            topology.everyone.broadcast(whole, 0, topology.device)
            param = params.get(key)
            if param is not None and param.is_split and param.shape == whole.shape:
                whole = as_global(param, param.cut(whole).to(param.shard.device, copy=True))
            received[key] = whole
    return received
