"""What a module finds in its `_parameters`: the user's objects at rest, gathered weights within a call."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from threading import get_ident
from typing import Any

import torch
from torch import nn

from anyshard.plan.ignored import is_ignored
from anyshard.plan.packed import PACKED, is_packed, stored_tensor, will_be_packed
from anyshard.state.packed import param_behind
from anyshard.state.param import LENT_BY, PARAM, ShardedParam, find_param, refuse_change
from anyshard.state.retired import retire
from anyshard.state.sharded import FOLLOWS_FSDP2, ShardedState, parameters_by_name
from anyshard.versions.autograd import is_backward_running
from anyshard.versions.transforms import is_compiling, is_in_trace


class ParameterTable(dict):  # type: ignore[type-arg]
    """As a plain dict it holds what is there at rest."""

    def __init__(self, sharded: ShardedState, parameters: Mapping[str, Any]) -> None:
        #: None where the module has None, or a parameter that is ignored or packed.
        self.sharded, self.params = sharded, {name: find_param(parameter) for name, parameter in parameters.items()}
        super().__init__((name, param.shown if param else parameters[name]) for name, param in self.params.items())
        #: What a unit puts in this table's place while it runs.
        self.plain: dict[str, Any] = _OpenTable(self)
        self.plain_is_edited = False
        #: What a running call has put in place of a `DTensor`, such as its local tensor. It must put that back.
        self.swapped: dict[str, Any] = {}

    def sharded_params(self) -> list[ShardedParam]:
        """With the payloads of its packed weights."""
        packed = (each for each in dict.values(self) if each is not None and is_packed(each))
        found = (*self.params.values(), *(param_behind(stored_tensor(each)) for each in packed))
        return [param for param in found if param is not None]

    @property
    def has_wrappers(self) -> bool:
        return any(param is not None and (param.outer or param.hooks) for param in self.params.values())

    @property
    def wraps_only_dtensors(self) -> bool:
        return self.has_wrappers and not any(param is not None and param.hooks for param in self.params.values())

    def unsharded(self, name: str) -> Any:
        param = self.params.get(name)
        return super().get(name) if param is None else param.unsharded

    def check_plain(self) -> None:
        """After a unit's forward, which must not have replaced, added or deleted a parameter."""
        for name in (*self.params, *dict.keys(self.plain)):
            if dict.get(self.plain, name) is not self.unsharded(name):
                self.plain[name], param = self.unsharded(name), self.params.get(name)
                raise refuse_change(param.name if param else name)
        self.plain_is_edited = False

    def __getitem__(self, name: str) -> Any:
        param = self.params[name]
        if param is None:
            return super().__getitem__(name)
        if name in self.swapped and get_ident() == self.sharded.scheduler.thread:
            return self.swapped[name]
        if self.sharded.summoned is not None:
            return self.sharded.summoned.look_up(param)
        if param in self.sharded.shown_cast:
            return param.parameter.to(param.layout.compute_dtype)
        return self.sharded.scheduler.look_up(param)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.params else default

    def items(self) -> Any:
        is_whole = self.sharded.summoned is not None or self.sharded.scheduler.lists_unsharded()
        if not is_whole and not self.sharded.shown_cast:
            return super().items()
        return ((name, self[name]) for name in self)

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (parameter for _, parameter in self.items())

    def __setitem__(self, name: str, parameter: Any) -> None:
        param, given = self.params.get(name), find_param(parameter)
        summoned = self.sharded.summoned
        is_running = self.sharded.scheduler.is_busy if summoned is None else summoned.casts
        if param is not None and (given is param or getattr(parameter, LENT_BY, None) is param):
            self.swapped.pop(name, None)
        elif param is not None and param.outer is not None and is_running:
            self.swapped[name] = parameter
            self.sharded.swapping.append(self)
        elif param is None and parameter is super().get(name):
            self._put(name, None, parameter)
        elif param is None and given is None and _replaces_packed(parameter, super().get(name)):
            vars(parameter)[PACKED] = True
            self.sharded.packed_weights.append(parameter)
            self._put(name, None, parameter)
        elif param is None and given is not None and given.owner is self.sharded:  # as pruning renames a weight
            self._put(name, given, given.shown)
        elif param is not None and given is None and summoned is None and _may_assign(self.sharded, param, parameter):
            _assign(param, parameter)
        elif param is None or summoned is None or parameter is None or parameter.shape != param.shape:
            raise refuse_change(param.name if param else name)
        else:
            summoned.assign(param, parameter)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, parameter in dict(*args, **kwargs).items():
            self[name] = parameter

    def refuse_swapped(self) -> None:
        """When the call has ended."""
        swapped, self.swapped = self.swapped, {}
        for name in swapped:
            raise refuse_change(param.name if (param := self.params[name]) else name)

    def _put(self, name: str, param: ShardedParam | None, shown: Any) -> None:
        self.params[name] = param
        super().__setitem__(name, shown)
        self.plain[name] = self.unsharded(name)
        self.sharded.has_new_names |= param is not None

    def __delitem__(self, name: str) -> None:
        self.sharded.has_new_names |= self.params.pop(name) is not None
        super().__delitem__(name)
        del self.plain[name]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(super().items()),)


def _may_assign(sharded: ShardedState, param: ShardedParam, new: Any) -> bool:
    """Loaders give a model from `fully_shard` new parameters, which stock FSDP2 takes up."""
    if FOLLOWS_FSDP2 not in vars(sharded.root) or sharded.scheduler.is_busy or not isinstance(new, nn.Parameter):
        return False
    return not new.is_meta and (new.shape, new.dtype) == (param.shape, param.shard.dtype)


@torch.no_grad()
def _assign(param: ShardedParam, new: nn.Parameter) -> None:
    """The model keeps its object, and gives it all that the new one has."""
    param.parameter.copy_(new)
    param.parameter.requires_grad = new.requires_grad
    vars(param.parameter).update({name: value for name, value in vars(new).items() if name != "_is_param"})
    vars(new)[PARAM] = param
    retire(new)


def _replaces_packed(new: Any, old: Any) -> bool:
    """As peft does to merge an adapter. It needs no averaging, and is whole on each rank from then on."""
    return new is not None and old is not None and is_packed(old) and will_be_packed(new)


def _noting_edit(method: Any) -> Any:
    def edit(table: _OpenTable, *args: Any, **kwargs: Any) -> Any:
        table._table.plain_is_edited = True
        return method(table, *args, **kwargs)

    return edit


class _OpenTable(dict):  # type: ignore[type-arg]
    """The unsharded weights, for the thread that runs the unit. Another could be using one when it is freed."""

    __slots__ = ("_table",)

    def __init__(self, table: ParameterTable) -> None:
        super().__init__((name, table.unsharded(name)) for name in table)
        self._table = table

    def __getitem__(self, name: str) -> Any:
        if is_in_trace() or get_ident() == self._table.sharded.scheduler.thread or _is_ours_anyway():
            return dict.__getitem__(self, name)
        return self._table[name]

    __setitem__, __delitem__, __ior__ = map(_noting_edit, (dict.__setitem__, dict.__delitem__, dict.__ior__))
    update, setdefault, clear = map(_noting_edit, (dict.update, dict.setdefault, dict.clear))
    pop, popitem = map(_noting_edit, (dict.pop, dict.popitem))

    def items(self) -> Any:
        if is_in_trace() or get_ident() == self._table.sharded.scheduler.thread or _is_ours_anyway():
            return dict.items(self)
        return self._table.items()

    def values(self) -> Any:
        return [parameter for _, parameter in self.items()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self.items()),)


def _is_ours_anyway() -> bool:
    """The compiler and autograd may have threads of their own."""
    return is_compiling() or is_backward_running()


def _stays(parameter: Any) -> bool:
    """Whether modules have this very object at all times."""
    return is_ignored(parameter) or is_packed(parameter)


def give_tables(sharded: ShardedState) -> None:
    """Gives a table to each module that holds one of the model's parameters, and those their present names."""
    for prefix, module in sharded.root.named_modules():
        if isinstance(module._parameters, ParameterTable) or sharded.scheduler.is_busy:  # which has them swapped out
            continue
        own = dict(module.named_parameters(prefix, recurse=False))
        for name, parameter in own.items():
            param = find_param(parameter)
            if not _stays(parameter) and (param is None or param.owner is not sharded):
                raise refuse_change(name)
        if any(find_param(each) or is_packed(each) for each in own.values()):
            vars(module)["_parameters"] = ParameterTable(sharded, module._parameters)
    names = collections.defaultdict(list)
    for name, parameter in parameters_by_name(sharded.root).items():
        param = find_param(parameter)
        if param is None and not _stays(parameter):
            raise refuse_change(name)
        names[param].append(name)
    # One that has no name left, as an adapter that was merged, keeps only its place in the flat parameter.
    sharded.params = [param for param in names if param is not None and param.owner is sharded]
    for param in sharded.params:
        param.rename(tuple(names[param]))
