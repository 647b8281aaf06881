"""The plain model's state dict. Hooks on each module do the work, so a parent container gets it too."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import torch
from torch import nn

from anyshard import guesses
from anyshard.checkpoint import boxes
from anyshard.checkpoint.sameness import require_same_weights
from anyshard.config import dtype_name
from anyshard.errors import ShardingError
from anyshard.formats.dtypes import dtype_named
from anyshard.state import Form, ShardedParam, ShardedState, find_param, in_form
from anyshard.tensors.tensor import GlobalTensor
from anyshard.tensors.whole import value_of

_LOAD = "load_state_dict()"


@dataclasses.dataclass(frozen=True)
class _Cut:
    """This rank's elements of a weight, in a state dict that is being loaded."""

    elements: torch.Tensor


def _hook(method: Callable[..., None], *first: Any) -> Callable[..., None]:
    """Not a partial: old compilers deep-copy a module with its hooks, and only functions are left alone."""
    return lambda *rest: method(*first, *rest)


class StateDicts:
    def __init__(self, sharded: ShardedState) -> None:
        self._sharded = sharded
        self._destination: weakref.ref[Any] | None = None
        self._tied: weakref.WeakValueDictionary[ShardedParam, torch.Tensor] = weakref.WeakValueDictionary()
        for name, module in sharded.root.named_modules():
            params = {key: param for key, each in dict.items(module._parameters) if (param := find_param(each))}
            if module._load_state_dict_pre_hooks or not guesses.is_defined_in(
                type(module)._load_from_state_dict, "torch"
            ):
                vars(module)["_load_from_state_dict"] = self._showing_shapes(module._load_from_state_dict)
            if params or (module._buffers and sharded.config.buffer_dtype):
                # The user's hooks must see whole tensors: ours go first when saving, and last when loading.
                handle = module._register_state_dict_hook(_hook(self._make_whole, name, params))
                module._state_dict_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
                module._register_load_state_dict_pre_hook(_hook(self._cut, params))

    def _showing_shapes(self, load: Callable[..., None]) -> Callable[..., None]:
        """A module's own loading code may resize or drop what does not have the shape of its weight."""

        def run(*args: Any, **kwargs: Any) -> None:
            shows, self._sharded.shows_shapes = self._sharded.shows_shapes, True
            try:
                load(*args, **kwargs)
            finally:
                self._sharded.shows_shapes = shows

        return run

    def _make_whole(self, path: str, params: Mapping[str, ShardedParam], *hook_arguments: Any) -> None:
        module, destination, prefix, _ = hook_arguments
        for name in module._buffers:
            dtype = self._sharded.buffer_dtypes.get(f"{path}.{name}".lstrip("."))
            if dtype is not None and prefix + name in destination:
                destination[prefix + name] = destination[prefix + name].to(dtype)
        for name, param in params.items():
            if prefix + name in destination:
                self._join(destination)
                whole = self._tied.get(param)
                if whole is None:
                    whole = self._entry(param, destination[prefix + name].requires_grad)
                    if self._sharded.summoned is None and self._sharded.form is Form.WHOLE:
                        self._sharded.handed_out.add(param.name, whole)
                destination[prefix + name] = self._tied[param] = whole

    def _join(self, destination: Any) -> None:
        """Once per state dict."""
        if self._destination is None or self._destination() is not destination:
            self._sharded.settle()
            gathers = self._sharded.topology.shard.size > 1 and self._sharded.form is not Form.SHARDED
            if gathers and not self._is_all_open():
                self._sharded.topology.roll_call.barrier("state_dict()")
            self._destination = None if type(destination) is dict else weakref.ref(destination)
            self._tied.clear()

    def _is_all_open(self) -> bool:
        return self._sharded.summoned is not None and self._sharded.summoned.is_all_open

    def _entry(self, param: ShardedParam, requires_grad: bool) -> torch.Tensor:
        summoned, form = self._sharded.summoned, self._sharded.form
        if form is Form.SHARDED:
            return boxes.sharded_copy(param, param.cut(summoned.look_up(param)) if summoned else param.shard)  # type: ignore[no-any-return]
        whole = summoned.look_up(param).detach() if summoned else param.gather()
        is_kept = form is Form.WHOLE or self._sharded.topology.everyone.rank == 0
        return (whole.cpu() if is_kept else torch.empty_like(whole, device="meta")).requires_grad_(requires_grad)

    def state_dict(self, rank0_only: bool, *args: Any, **kwargs: Any) -> Any:
        sharded = self._sharded
        with in_form([sharded], Form.FIRST_RANK if rank0_only else sharded.form):
            state = sharded.root.state_dict(*args, **kwargs)
        if args or kwargs.get("destination") is not None or sharded.form is Form.SHARDED:
            return state
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.is_cuda:
                state[key] = value.cpu()
        return state if not rank0_only or sharded.topology.everyone.rank == 0 else collections.OrderedDict()

    def _cut(self, params: Mapping[str, ShardedParam], state: dict[str, Any], prefix: str, *rest: Any) -> None:
        errors, summoned = rest[-1], self._sharded.summoned
        self._sharded.version += 1
        self._sharded.handed_out.forget()
        for name, param in params.items():
            value = state.get(prefix + name)
            # torch also loads stand-ins for tensors, such as those that read a file when they are used.
            if torch.overrides.is_tensor_like(value) and not isinstance(value, torch.Tensor):
                value = torch.detach(value)  # type: ignore[arg-type]
            if not isinstance(value, (torch.Tensor, _Cut)):
                continue
            if boxes.is_spread(value) and value.shape == param.shape and summoned is None:  # type: ignore[union-attr]
                value = _Cut(boxes.own_elements(param, value))
            elif isinstance(value, torch.Tensor) and value.is_meta:  # the module's own code chose to keep its weight
                if find_param(value) is not param:
                    errors.append(f"{prefix + name} is on the meta device, and has no values.")
                value = _Cut(param.shard)
            elif isinstance(value, torch.Tensor) and value.shape != param.shape:
                errors.append(
                    f"size mismatch for {prefix + name}: the state dict has shape {tuple(value.shape)}, and the model "
                    f"has {tuple(param.shape)}."
                )
                value = _Cut(param.shard)
            elif isinstance(value, torch.Tensor):
                if summoned is not None:
                    summoned.assign(param, value)
                value = _Cut(param.cut(value.detach()))
            state[prefix + name] = param.shaped(value.elements)

    def load_state_dict(self, state: Mapping[str, Any] | None, strict: bool) -> Any:
        sharded, roll_call = self._sharded, self._sharded.topology.roll_call
        sharded.handed_out.forget()
        sharded.settle()
        has_state = roll_call.exchange(_LOAD, bool(state))
        if has_state[0] and not all(has_state):
            state = _from_first(sharded, state, lambda param, whole: _Cut(param.cut(whole).clone()))
        elif all(has_state):
            _require_same(sharded, state)
        with self._undone_on_failure(), roll_call.sharing_errors(_LOAD):
            try:
                return nn.Module.load_state_dict(sharded.root, state or {}, strict)
            except RuntimeError as error:
                raise ShardingError(
                    f"{error}\nPass the whole state dict of this model on every rank, or on rank 0 alone."
                ) from error

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        tensors = [*(param.shard for param in self._sharded.params), *self._sharded.root.buffers()]
        copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
        try:
            yield
        except Exception:
            for tensor, copy in zip(tensors, copies):
                tensor.detach().copy_(copy)
            raise


class GlobalStateDicts:
    """With global parameters torch's own methods are right. This adds the forms in which rank 0 alone has the dict."""

    def __init__(self, sharded: ShardedState) -> None:
        self._sharded = sharded

    def state_dict(self, rank0_only: bool, *args: Any, **kwargs: Any) -> Any:
        state, is_first = self._sharded.root.state_dict(*args, **kwargs), self._sharded.topology.everyone.rank == 0
        wholes: dict[Any, torch.Tensor] = {}
        for key, value in state.items() if rank0_only else ():
            if isinstance(value, torch.Tensor):
                tie = value._anyshard_view.cell if isinstance(value, GlobalTensor) else key
                if tie not in wholes:
                    wholes[tie] = value_of(value, "state_dict()").to("cpu" if is_first else "meta", copy=True)
                state[key] = wholes[tie]
        return state if is_first or not rank0_only else collections.OrderedDict()

    def load_state_dict(self, state: Mapping[str, Any] | None, strict: bool) -> Any:
        sharded = self._sharded
        sharded.require_all(_LOAD)
        has_state = sharded.topology.roll_call.exchange(_LOAD, bool(state))
        if has_state[0] and not all(has_state):
            state = _from_first(sharded, state, lambda param, whole: whole)
        elif all(has_state):
            _require_same(sharded, state)
        if state and "module" not in sharded.root._modules and all(key.startswith("module.") for key in state):
            state = {key.removeprefix("module."): value for key, value in state.items()}  # as DDP's wrapper saves them
        return nn.Module.load_state_dict(sharded.root, state or {}, strict)


def _require_same(sharded: ShardedState, state: Any) -> None:
    """Buffers may differ between ranks, and what is not a plain, whole weight is for the loading code to judge."""
    shapes = {name: param.shape for param in sharded.params for name in param.slot.names}
    weights = {
        key: value
        for key, value in (state.items() if isinstance(state, Mapping) else ())
        if type(value) in (torch.Tensor, nn.Parameter) and not value.is_meta and value.layout is torch.strided
        if value.shape == shapes.get(key, shapes.get(str(key).removeprefix("module.")))
    }
    require_same_weights(sharded.topology.roll_call, _LOAD, weights)


def _from_first(sharded: ShardedState, state: Any, keep: Callable[[ShardedParam, torch.Tensor], Any]) -> dict[str, Any]:
    """What `state_dict(rank0_only=True)` gave: each rank keeps what it needs of the first rank's tensors."""
    topology, layout = sharded.topology, None
    with topology.roll_call.sharing_errors(_LOAD):
        if topology.everyone.rank == 0:
            if other := [key for key, value in state.items() if not isinstance(value, torch.Tensor)]:
                raise ShardingError(f"The state dict's {other[0]!r} is no tensor. Pass the dict on every rank.")
            layout = [(key, list(value.shape), dtype_name(value.dtype)) for key, value in state.items()]
    params = {name: param for param in sharded.params for name in param.slot.names}
    received: dict[str, Any] = {}
    for key, shape, dtype in topology.roll_call.from_first(_LOAD, layout):
        whole = torch.empty(shape, dtype=dtype_named(dtype), device="cpu") if layout is None else state[key].clone()
        topology.everyone.broadcast(whole, 0, topology.device)
        param = params.get(key)
        fits = param is not None and param.shape == whole.shape
        received[key] = keep(param, whole) if param and fits else whole
    return received
