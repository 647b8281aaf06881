"""Global parameters: the user's `Parameter` objects keep their shape and meaning, over this rank's shards."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from anyshard.plan.ignored import managed_buffers
from anyshard.ranks.signals import SIGNALS
from anyshard.state.global_weight import GlobalWeight, weight_of
from anyshard.state.gradient_hooks import HOOKS
from anyshard.state.param import PARAM, ShardedParam, param_of
from anyshard.state.sharded import ShardedState
from anyshard.state.unsharded import UnshardedParameter
from anyshard.tensors import protocols, whole
from anyshard.tensors.bypasses import patch_bypasses, patch_for_missing_dispatch
from anyshard.tensors.synchronizer import synchronizer_of
from anyshard.tensors.tensor import VIEW, Cell, GlobalTensor, GlobalView, make
from anyshard.versions.optim import allow_foreach
from anyshard.versions.subclasses import (
    as_plain_tensors,
    read_data,
    set_class,
    try_swapping,
    write_data,
)

_REQUIRES_GRAD: Any = torch.Tensor.requires_grad


class GlobalParameter(GlobalTensor, nn.Parameter):  # type: ignore[misc]
    @property
    def _weight(self) -> GlobalWeight:
        return self._anyshard_view.weight  # type: ignore[return-value]

    @property
    def grad(self) -> torch.Tensor | None:
        return self._anyshard_view.weight.gradient()  # type: ignore[no-any-return, union-attr]

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        with SIGNALS:
            self._anyshard_view.weight.set_gradient(gradient)  # type: ignore[union-attr]

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad  # type: ignore[assignment]

    @property
    def data(self) -> torch.Tensor:
        param = param_of(self)
        if param.is_split:
            return protocols.alias(self, keeps_version=False)
        if self._weight.is_copied_for_running_call:  # which must hear of a write
            return make(GlobalView(self._anyshard_view.cell, param.shape))
        self._weight.before_write()  # the alias is plain, so a later write through it would not be seen
        return param.track_alias(read_data(param.local))

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        param = param_of(self)
        if param.is_split:
            with SIGNALS:
                protocols.assign_in_place(self, value)
        elif value is not self:
            self._weight.before_write()
            param.assign(whole.value_of(value, ".data"))
            self._weight.after_write()

    @property
    def requires_grad(self) -> bool:
        return self._anyshard_param.local.requires_grad  # type: ignore[attr-defined, no-any-return]

    @requires_grad.setter
    def requires_grad(self, trains: bool) -> None:
        param_of(self).local.requires_grad = trains
        with as_plain_tensors():
            _REQUIRES_GRAD.__set__(self, trains)

    def requires_grad_(self, requires_grad: bool = True) -> GlobalParameter:
        self.requires_grad = requires_grad
        return self

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return self._weight.hooks.add(self._weight.hooks.early, hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return self._weight.hooks.add(self._weight.hooks.late, hook)

    def retain_grad(self) -> None:
        """A leaf does so anyway."""

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        param = param_of(self)
        if (wrapper := param.outer or param.hooks) is None:
            return super().__deepcopy__(memo)
        # A copy has no unit to give it its class, which may compute in a way of its own.
        own = param.own_slice(whole.value_of(self, "Copying a weight")).clone(memory_format=torch.contiguous_format)
        return nn.Parameter(wrapper.wrap(own), self.requires_grad)

    __hash__ = nn.Parameter.__hash__

    def __eq__(self, other: object) -> Any:
        """What a hook sees of this parameter must find it in a dict."""
        return True if other is param_of(self).unsharded else super().__eq__(other)


def make_global(sharded: ShardedState) -> dict[ShardedParam, torch.Tensor]:
    """Turns the parameters, which are plain ones over the shards so far, into global ones. Call it on all ranks.

    Returns the leaves that they were, where torch lets an object part with that.
    """
    patch_bypasses()
    allow_foreach(GlobalParameter, also_in_clipping=True)
    params = [*sharded.params, *sharded.payloads]
    topology, split_params = sharded.topology, [param for param in params if param.is_split]
    shares_buffers = sharded.config.broadcast_buffers and topology.data.size > 1 and managed_buffers(sharded.root)
    synchronizer = sharded.synchronizer = synchronizer_of(topology) if split_params or shares_buffers else None
    with sharded.writing_shards("ShardedModel()"):
        leaves = {param: leaf for param in params if (leaf := _convert(sharded, param)) is not None}
    if synchronizer is not None:
        synchronizer.slow_path.add_model(
            sharded, sum(param.shape.numel() * param.shard.element_size() for param in split_params)
        )
    return leaves


def _convert(sharded: ShardedState, param: ShardedParam) -> torch.Tensor | None:
    parameter: Any = param.parameter
    weight = GlobalWeight(sharded, param, param.split)
    view = GlobalView(Cell(weight.storage), param.shape, base=weight, weight=weight, is_fixed=True)
    # The dicts stay, so that the handles of hooks from before wrapping still remove them.
    for ours, theirs in HOOKS:
        if hooks := getattr(parameter, theirs, None):
            setattr(weight.hooks, ours, hooks)
            setattr(parameter, theirs, collections.OrderedDict())
            weight.hooks.hook_the_leaf()
    leaf = turn_global(parameter, view)
    vars(parameter)[PARAM] = param
    set_class(parameter, GlobalParameter)
    if param.outer is not None:
        allow_foreach(type(parameter), also_in_clipping=True)
    parameter.requires_grad = param.local.requires_grad
    param.unsharded.__dict__ = vars(parameter)
    param.unsharded.__class__ = param.unsharded_class = UnshardedParameter
    return leaf


def turn_global(tensor: torch.Tensor, view: GlobalView) -> torch.Tensor | None:
    """All but its class. Returns the tensor that it was, where torch lets an object part with that."""
    with as_plain_tensors():
        other: Any = make(view)
        if is_swapped := try_swapping(tensor, other):
            other.__class__, other.__dict__ = torch.Tensor, {}
        else:
            write_data(tensor, other)
            patch_for_missing_dispatch()
    vars(tensor)[VIEW] = view
    return other if is_swapped else None


def replace_gradient(param: ShardedParam, part: torch.Tensor | None) -> None:
    """With this rank's part of another, or None. On all ranks, within `writing_shards`."""
    param.parameter.grad = None
    param.set_gradient_part(part)
    weight_of(param).take_in_gradient()


def params_of_one_model(tensors: Sequence[torch.Tensor]) -> list[ShardedParam] | None:
    """None unless they are global parameters of one model, and each is there once."""
    if not all(issubclass(cls, GlobalParameter) for cls in set(map(type, tensors))):
        return None
    params: list[ShardedParam] = [each._anyshard_param for each in tensors]  # type: ignore[attr-defined]
    return params if len({param.owner for param in params}) == 1 and len(set(params)) == len(params) else None


def drop_gradients(params: Sequence[ShardedParam]) -> None:
    """`.grad = None` for some of one model's."""
    with SIGNALS:
        GlobalWeight.drop_gradients([param.parameter._anyshard_view.weight for param in params])  # type: ignore[attr-defined]
