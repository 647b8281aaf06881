"""A state dict has whole copies in place of pieces. Hooks on each module do the work, so a parent gets that too."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import torch
from torch import nn

from anyshard.checkpoint import boxes, module_code
from anyshard.local.handed_out import HandedOut
from anyshard.state import Form, ParameterTable, ShardedParam, ShardedState, find_param, part_of


class _LoadableTable(ParameterTable):
    """While a module loads, its code and torch's find the global parameters, however they ask."""

    state_dicts: WholeStateDicts

    def __getitem__(self, name: str) -> Any:
        param = self.params[name]
        if param is not None and self.sharded.summoned is None:
            if self.state_dicts.is_loading:
                return param.parameter
            if param in self.state_dicts.shown_whole and not self.sharded.scheduler.is_busy:
                return param.parameter.to(param.layout.compute_dtype)
        return super().__getitem__(name)

    def items(self) -> Any:
        return ((name, self[name]) for name in self) if self.state_dicts.is_loading else super().items()


def _hook(method: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """Not a partial: old compilers deep-copy a module with its hooks, and only functions are left alone."""
    return lambda *rest, **keywords: method(*first, *rest, **keywords)


def _replace(module: nn.Module, name: str, method: Callable[..., Any], *first: Any) -> None:
    """`method` gets the module's own after `first`."""
    ours = _hook(method, *first, getattr(module, name))
    vars(ours)[module_code.REPLACES] = vars(module).get(name)
    vars(module)[name] = ours


def _with_plain_shapes(owner: weakref.ref[WholeStateDicts], hook: Callable[..., Any]) -> Callable[..., Any]:
    """It still counts as the user's, and may outlive the sharding."""

    def run(*args: Any) -> Any:
        state_dicts = owner()
        with contextlib.nullcontext() if state_dicts is None else state_dicts.showing_plain_shapes():
            return hook(*args)

    run.__module__ = getattr(hook, "__module__", "")
    return run


class WholeStateDicts:
    def __init__(self, sharded: ShardedState) -> None:
        self._sharded, self._handed_out = sharded, HandedOut()
        self.is_loading = False
        #: With a device mesh, the sharded form has `DTensor`s.
        self.mesh: Any = None
        #: Outside the model's calls, a module's attribute for one of these is the global parameter.
        self.shown_whole: set[ShardedParam] = set()
        self._destination: weakref.ref[Any] | None = None
        self._tied: weakref.WeakValueDictionary[ShardedParam, torch.Tensor] = weakref.WeakValueDictionary()
        for name, module in sharded.root.named_modules():
            params = {key: param for key, each in dict.items(module._parameters) if (param := find_param(each))}
            if params:
                module._parameters.__class__ = _LoadableTable
                vars(module._parameters)["state_dicts"] = self
            self._watch_loading(module, params)
            if params or (module._buffers and sharded.config.buffer_dtype):
                # The user's hooks must see whole tensors, so ours goes first.
                handle = module._register_state_dict_hook(_hook(self._make_whole, name, params))
                module._state_dict_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]

    def warn_of_edits(self) -> None:
        self._handed_out.warn_of_edits()

    # Saving

    def _make_whole(self, path: str, params: Mapping[str, ShardedParam], *hook_arguments: Any) -> None:
        if self.is_loading:  # such code may copy into a state dict, which so keeps the global tensors
            return
        module, destination, prefix, _ = hook_arguments
        for name in module._buffers:
            dtype = self._sharded.buffer_dtypes.get(f"{path}.{name}".lstrip("."))
            if dtype is not None and prefix + name in destination:
                destination[prefix + name] = destination[prefix + name].to(dtype)
        for name, param in params.items():
            if prefix + name in destination:
                self._start(destination)
                whole = self._tied.get(param)
                if whole is None:
                    whole = self._entry(param, destination[prefix + name].requires_grad)
                    if self._sharded.summoned is None and self._sharded.form is Form.WHOLE:
                        self._handed_out.add(param.name, whole)
                destination[prefix + name] = self._tied[param] = whole

    def _start(self, destination: Any) -> None:
        """Once per state dict."""
        if self._destination is not None and self._destination() is destination:
            return
        sharded = self._sharded
        sharded.settle()
        is_all_open = sharded.summoned is not None and sharded.summoned.is_all_open
        if sharded.topology.shard.size > 1 and not is_all_open:
            sharded.require_all("state_dict()")
        self._destination = None if type(destination) is dict else weakref.ref(destination)
        self._tied.clear()

    def _entry(self, param: ShardedParam, requires_grad: bool) -> torch.Tensor:
        summoned, form = self._sharded.summoned, self._sharded.form
        whole = summoned.look_up(param).detach() if summoned else param.gather()
        if form is Form.SHARDED:
            return boxes.in_rows(param, whole, self.mesh)  # type: ignore[no-any-return]
        is_kept = form is Form.WHOLE or self._sharded.topology.everyone.rank == 0
        return (whole.cpu() if is_kept else torch.empty_like(whole, device="meta")).requires_grad_(requires_grad)

    # Loading

    @contextlib.contextmanager
    def showing_plain_shapes(self) -> Iterator[None]:
        was_loading, self.is_loading = self.is_loading, True
        try:
            yield
        finally:
            self.is_loading = was_loading

    def _watch_loading(self, module: nn.Module, params: Mapping[str, ShardedParam]) -> None:
        has_own_code = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
        if params or has_own_code or module._load_state_dict_pre_hooks:
            _replace(module, "_load_from_state_dict", self._load_module, module, params)
        if module_code.entry_overrides(module):
            _replace(module, "load_state_dict", self._run_override)
        hooks, users = module._load_state_dict_post_hooks, module_code.post_hooks(module)
        hooks.update({key: _with_plain_shapes(weakref.ref(self), each) for key, each in hooks.items() if each in users})

    def _run_override(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.showing_plain_shapes():
            return load(*args, **kwargs)

    def _load_module(
        self,
        module: nn.Module,
        params: Mapping[str, ShardedParam],
        load: Callable[..., None],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        write = _hook(self._write_pieces, module, params)  # after all other hooks, whenever those were added
        with self.showing_plain_shapes(), module._register_load_state_dict_pre_hook(write):  # type: ignore[no-untyped-call]
            load(*args, **kwargs)

    def _write_pieces(
        self, module: nn.Module, params: Mapping[str, ShardedParam], state: dict[str, Any], prefix: str, *rest: Any
    ) -> None:
        """torch then finds each weight as its own value, and copies no other."""
        if not params:
            return
        self._sharded.version += 1
        self._handed_out.forget()
        for name, param in params.items():
            value = state.get(prefix + name)
            # torch also loads stand-ins for tensors, such as those that read a file when they are used.
            if torch.overrides.is_tensor_like(value) and not isinstance(value, torch.Tensor):
                value = torch.detach(value)  # type: ignore[arg-type]
            if not isinstance(value, torch.Tensor):
                continue
            elements = self._own_elements(prefix + name, param, value, errors=rest[-1])
            with torch.no_grad():
                param.shown.copy_(param.shaped(elements))
            weight = module._parameters[name]
            assert weight is not None
            # An override may go on to keep or edit what the dict has.
            state[prefix + name] = weight.detach().clone() if module_code.overrides_loading(module) else weight

    def _own_elements(self, key: str, param: ShardedParam, value: torch.Tensor, errors: list[str]) -> torch.Tensor:
        summoned = self._sharded.summoned
        if boxes.is_spread(value) and value.shape == param.shape and summoned is None:
            return boxes.own_elements(param, value)
        if value.is_meta:
            errors.append(f"{key} is on the meta device, and has no values.")
            return param.shard
        if value.shape != param.shape:
            errors.append(
                f"size mismatch for {key}: the state dict has shape {tuple(value.shape)}, and the model has "
                f"{tuple(param.shape)}."
            )
            return param.shard
        if summoned is not None:
            summoned.assign(param, value)
        return part_of(param, value)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """An error leaves the model as it was."""
        sharded = self._sharded
        self._handed_out.forget()
        sharded.settle()
        tensors = [*(param.shard for param in sharded.params), *sharded.root.buffers()]
        copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
        try:
            with self.showing_plain_shapes():
                yield
        except Exception:
            for tensor, copy in zip(tensors, copies):
                tensor.detach().copy_(copy)
            raise
