"""Takes a checkpoint through a live model's modules, as `load_state_dict` takes a state dict.

A module without code of its own only has its tensors noted for writing. Before any other's code runs, those are
written, so that it finds the model as it would in torch. It gets tensors that stay on disk until it uses them.
A root that overrides `load_state_dict` runs first, and each call that it makes of torch's method becomes a walk.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from anyshard.checkpoint import module_code
from anyshard.checkpoint.assigning import refuse_other_dtypes
from anyshard.checkpoint.fit import Reach, fits, other_shape, own_buffers, refuse_misfit
from anyshard.checkpoint.live import params_of
from anyshard.checkpoint.module_code import plain_modules
from anyshard.checkpoint.unread import Unread
from anyshard.checkpoint.writes import Target, Writes
from anyshard.formats.contents import Contents, StoredTensor
from anyshard.formats.storage import Location
from anyshard.patching import Function, Patches
from anyshard.plan.ignored import is_ignored
from anyshard.plan.names import WRAPPED, plain_name
from anyshard.plan.packed import is_packed
from anyshard.state import ShardedParam, ShardedState, parameters_of, state_of_param

_State = dict[str, Any]
_EXTRA_STATE = "_extra_state"


class Walk:
    def __init__(self, sharded: ShardedState, contents: Contents, reach: Reach, writes: Writes) -> None:
        self._sharded, self._contents, self._reach, self._writes = sharded, contents, reach, writes
        self._params = {id(param.shown): param for param in params_of(sharded)}
        self._views = [owner.view for owner in dict.fromkeys(map(state_of_param, self._params.values()))]
        self._versions = contents.own_versions or contents.versions
        #: What hooks add to the versions when a state dict is made, by prefix.
        self._notes: dict[str, dict[str, Any]] = {}
        self._missing: list[str] = []
        self._unexpected: list[str] = []
        self._errors: list[str] = []
        #: Keys that may be missing or unexpected.
        self._optional = set(map(plain_name, (*contents.omitted, *contents.module_state)))
        #: Those of the state dict that an override has passed on, in place of the checkpoint's.
        self._passed_versions: Mapping[str, dict[str, Any]] | None = None
        self._named = {plain_name(name): param for param in self._params.values() for name in param.slot.names}
        self._lent: list[weakref.ref[Unread]] = []
        #: The parameters that were given a value, each with the stored tensor that it is, if it is one.
        self.origins: dict[ShardedParam, StoredTensor | None] = {}

    def run(self, path: Location) -> None:
        root, contents, params = self._sharded.root, self._contents, self._named
        # Hooks that fill in missing keys must leave alone what a save has left out on purpose.
        state: _State = {key: params[key].parameter for key in map(plain_name, contents.omitted) if key in params}
        state.update({plain_name(name): value for name, value in (contents.tensors | contents.module_state).items()})
        if module_code.entry_overrides(root):
            self._run_override(path, state)
        else:
            self._visit(root, state, "", contents.is_raw and self._reach.edits_keys)
            refuse_misfit(path, *self._incompatible_keys(""), self._errors)
        del state
        if self._lent:
            self._read_what_is_kept()

    def _incompatible_keys(self, start: str) -> tuple[list[str], list[str]]:
        """Missing and unexpected ones, of a walk that began at that prefix."""
        # A tied weight may be stored under any one of its names.
        missing = [key for key in self._missing if self._named.get(start + key) not in self.origins]
        return [*dict.fromkeys(filter(self._counts, missing))], [*filter(self._counts, self._unexpected)]

    def _run_override(self, path: Location, state: _State) -> None:
        root = self._sharded.root
        if self._contents.is_raw and any(map(module_code.edits_state_dict, root.modules())):
            state = self._as_saved_by(root, state, "")
        given: Any = collections.OrderedDict(state)
        self._lend_all(root, given, "")
        modules = list(plain_modules(root))
        versions = {prefix[:-1]: self._metadata(module, prefix) for prefix, module in modules}
        if any(versions.values()):
            given._metadata = {**self._versions, **versions}
        starts = {module_code.behind_fronts(module): prefix for prefix, module in modules}

        def load(stock: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            start = starts.get(module_code.behind_fronts(module))
            if start is None:
                return stock(module, *args, **kwargs)
            return self._load_state_dict(path, module, start, *args, **kwargs)

        with self._running_code_of(root), Patches() as patches:
            patches.wrap(nn.Module, "load_state_dict", load)
            root.load_state_dict(given)

    def _load_state_dict(
        self,
        path: Location,
        module: nn.Module,
        start: str,
        state_dict: Mapping[str, Any],
        strict: bool = True,
        assign: bool = False,
    ) -> _IncompatibleKeys:
        """torch's method, for the module at the prefix `start`. Its keys are that module's own."""
        if assign:
            refuse_other_dtypes(parameters_of(module), state_dict)
        outer = self._missing, self._unexpected, self._errors, self._optional, self._passed_versions
        self._missing, self._unexpected, self._errors = [], [], []
        self._optional = {key.removeprefix(start) for key in self._optional if key.startswith(start)}
        self._passed_versions = getattr(state_dict, "_metadata", {})
        try:
            self._writes.forget_ties(self._params.values())
            self._visit(module, {plain_name(key): value for key, value in state_dict.items()}, "", False)
            self._writes.flush()  # the caller may go on to use the weights
            missing, unexpected = self._incompatible_keys(start)
            refuse_misfit(path, missing if strict else [], unexpected if strict else [], self._errors)
            return _IncompatibleKeys(missing, unexpected)
        finally:
            self._missing, self._unexpected, self._errors, self._optional, self._passed_versions = outer

    def _counts(self, key: str) -> bool:
        return key not in self._optional and key.rpartition(".")[2] != _EXTRA_STATE

    def _visit(self, module: nn.Module, state: _State, prefix: str, is_raw: bool) -> None:
        if is_raw and _may_undo_its_saving(module, state, prefix):
            state, is_raw = self._as_saved_by(module, state, prefix), False
        has_extra_state = prefix + _EXTRA_STATE in state and module_code.sets_extra_state(module)
        if has_extra_state or (self._reach.edits_keys and module_code.edits_keys(module, prefix, state)):
            self._run_own_code(module, state, prefix)
        else:
            self._take(module, state, prefix)
        by_child: dict[str, _State] = collections.defaultdict(collections.OrderedDict)
        for key, value in state.items() if module._modules else ():
            if key.startswith(prefix) and (end := key.find(".", len(prefix))) >= 0:
                by_child[key[len(prefix) : end]][key] = value
        for name, child in list(module._modules.items()):
            if child is not None and name in WRAPPED:
                self._visit(child, state, prefix, is_raw)
            elif child is not None:
                self._visit(child, by_child.pop(name, {}), f"{prefix}{name}.", is_raw)
        if self._reach.has_post_hooks and (hooks := module_code.post_hooks(module)):
            with self._running_code_of(module):
                for hook in hooks:
                    hook(module, _IncompatibleKeys(self._missing, self._unexpected))

    def _targets(self, module: nn.Module) -> dict[str, Target]:
        parameters = {name: each for name, each in dict.items(module._parameters) if each is not None}
        return {**{name: self._params.get(id(each), each) for name, each in parameters.items()}, **own_buffers(module)}

    def _take(self, module: nn.Module, state: _State, prefix: str) -> None:
        """What torch's own `_load_from_state_dict` does."""
        if module_code.is_wrapper(module):
            return
        targets = self._targets(module)
        for name, target in targets.items():
            if prefix + name in state:
                self._add(prefix + name, target, state[prefix + name])
            elif not _is_ignored(target):
                self._missing.append(prefix + name)
        for key in state:
            name, dot, _ = key[len(prefix) :].partition(".")
            if key.startswith(prefix) and name not in (module._modules if dot else targets):
                self._unexpected.append(key)

    def _add(self, key: str, target: Target, value: Any) -> None:
        if isinstance(target, ShardedParam) and value is target.parameter:
            self._optional.update(map(plain_name, target.slot.names))
            return
        origin = value.stored if isinstance(value, Unread) else value
        if isinstance(target, ShardedParam):
            self.origins.setdefault(target, origin if isinstance(origin, StoredTensor) else None)
        if not isinstance(value, (StoredTensor, torch.Tensor)):
            self._errors.append(f"Its {key!r} is a {type(value).__name__}, and no tensor.")
        elif not fits(value.shape, target.shape):
            self._errors.append(other_shape(key, value.shape, target.shape))
        else:
            self._writes.add(target, value.source() if isinstance(value, Unread) else value)

    @contextlib.contextmanager
    def _running_code_of(self, module: nn.Module) -> Iterator[None]:
        self._writes.flush()
        if self._writes.backup is not None:
            self._writes.backup.keep_tree(module)
        with contextlib.ExitStack() as stack:
            for view in self._views:
                stack.enter_context(view.showing_plain_shapes())
            yield

    def _lend_all(self, module: nn.Module, state: _State, prefix: str) -> None:
        buffers = {path + name for path, each in plain_modules(module, prefix) for name in each._buffers}
        for key, value in state.items():
            if isinstance(value, StoredTensor):
                state[key] = value.whole() if key in buffers else self._lend(value)

    def _run_own_code(self, module: nn.Module, state: _State, prefix: str) -> None:
        self._lend_all(module, state, prefix)
        self._optional.update(prefix + name for name, each in self._targets(module).items() if _is_ignored(each))
        arguments = state, prefix, self._metadata(module, prefix), True, self._missing, self._unexpected, self._errors
        with self._running_code_of(module):
            if self._writes.backup is not None and prefix + _EXTRA_STATE in state:
                self._writes.backup.keep_extra_state(module_code.behind_fronts(module))
            if module_code.is_wrapper(module):
                for hook in module_code.pre_hooks(module):
                    hook(*arguments)
                return
            with module_code.after_pre_hooks(module, functools.partial(self._write_weights, module)):
                module._load_from_state_dict(*arguments)

    def _write_weights(self, module: nn.Module, state: _State, prefix: str, *rest: object) -> None:
        """The module's code has had its say. torch then finds each weight as its own value, and copies no other."""
        params = {prefix + name: each for name, each in self._targets(module).items() if isinstance(each, ShardedParam)}
        for key, param in params.items():
            if key in state:
                self._add(key, param, state[key])
                state[key] = param.parameter
        if params:
            self._writes.flush()
        if module_code.overrides_loading(module):  # which may go on to keep or edit what the dict has
            state.update({key: param.parameter.detach().clone() for key, param in params.items() if key in state})

    def _metadata(self, module: nn.Module, prefix: str) -> dict[str, Any]:
        saved = self._versions.get(prefix[:-1], {})
        if not self._versions and self._contents.has_current_versions:
            saved = {"version": module_code.behind_fronts(module)._version}
        metadata = {**self._notes.get(prefix, {}), **saved}
        if self._passed_versions is not None:
            metadata = dict(self._passed_versions.get(prefix[:-1], {}))
        metadata.pop("assign_to_params_buffers", None)  # torch leaves it in a state dict that it has loaded
        return metadata

    def _lend(self, stored: StoredTensor) -> Unread:
        self._lent.append(weakref.ref(unread := Unread.of(stored)))
        return unread

    def _read_what_is_kept(self) -> None:
        """A module may hold on to a tensor that it was given, and the file may go."""
        self._writes.flush()
        for reference in self._lent:
            if (unread := reference()) is not None:
                unread.whole()
        for module in self._sharded.root.modules():
            for table in (vars(module), module._buffers):
                table.update({name: each.whole() for name, each in table.items() if type(each) is Unread})

    def _as_saved_by(self, module: nn.Module, state: _State, prefix: str) -> _State:
        """Our saves hold the tensors as the modules do. This is the state dict that `module` makes of those."""
        owners = {
            path + name: (each, name) for path, each in plain_modules(module, prefix) for name in self._targets(each)
        }
        targets = {key: self._targets(owner)[name] for key, (owner, name) in owners.items()}
        reshaped = [key for key in targets if key in state and not fits(state[key].shape, targets[key].shape)]
        if targets.keys() != {key for key in state if key in targets or self._counts(key)} or any(
            owners[key][1] not in owners[key][0]._buffers for key in reshaped
        ):
            return state  # from another version of the class, which only its loading code can know
        with contextlib.ExitStack() as stack:
            for key, target in targets.items():
                if key not in reshaped:
                    self._add(key, target, state[key])
            self._writes.flush()
            for key in reshaped:
                owner, name = owners[key]
                stack.callback(owner._buffers.__setitem__, name, owner._buffers[name])
                owner._buffers[name] = state[key].whole().to(self._sharded.topology.device)
            made = module_code.behind_fronts(module).state_dict()
        for path, notes in getattr(made, "_metadata", {}).items():
            self._notes[prefix + plain_name(f"{path}.").lstrip(".")] = notes
        saved: _State = collections.OrderedDict()
        for name in list(made):  # copies, since loading writes to what they are views of
            value = made.pop(name)
            saved[prefix + plain_name(name)] = value.clone() if isinstance(value, torch.Tensor) else value
        self._optional.update(saved.keys() - targets.keys(), targets.keys() - saved.keys() - set(reshaped))
        saved.update({key: value for key, value in state.items() if key not in targets})
        self._writes.forget_ties(targets.values())
        return saved


def _is_ignored(target: Target) -> bool:
    """Or packed, and so loaded apart."""
    return isinstance(target, torch.Tensor) and (is_ignored(target) or is_packed(target))


def _may_undo_its_saving(module: nn.Module, state: _State, prefix: str) -> bool:
    """Whether code for saving and code for loading meet here, so that one may rely on the other."""
    if module_code.edits_state_dict(module):
        return any(module_code.edits_keys(each, path, state) for path, each in plain_modules(module, prefix))
    return module_code.edits_keys(module, prefix, state) and any(map(module_code.edits_state_dict, module.modules()))
