"""Backward asks for weights when it needs them, however the graph has left the forward.

While the model runs, autograd hands each tensor that it saves to a hook. One that lies in a gathered buffer is marked,
so that the buffer can be freed, and is gathered again when it is unpacked. Any that the hook misses counts as a user
of the buffer, which then stays (`gathered.py`).
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from anyshard.patching import Function, Swaps
from anyshard.plan.packed import inner_tensors, is_wrapper
from anyshard.runtime.calls import Call
from anyshard.runtime.handle import Handle
from anyshard.runtime.hooked import HookedHandle
from anyshard.state.unsharded import UnshardedParameter
from anyshard.tensors.bypasses import DATA_LISTENERS
from anyshard.versions import dtensors, saved_tensors
from anyshard.versions.autograd import is_latest_result
from anyshard.versions.saved_tensors import Hooks
from anyshard.versions.storages import storage_id
from anyshard.versions.subclasses import as_plain_tensors, is_dtensor, local_of
from anyshard.versions.transforms import frame_switch, skip_frame


class _Running(threading.local):
    def __init__(self) -> None:
        #: By storage: the innermost running call that computes with a gathered buffer.
        self.readers: dict[int, tuple[Call, Handle]] = {}
        #: What this thread has pushed, outermost first.
        self.hooks: list[Hooks] = []


_RUNNING = _Running()
_switch_compiler = frame_switch()
_PLAIN = {torch.Tensor, torch.nn.Parameter, UnshardedParameter}


class _SavedWeight:
    __slots__ = ("call", "handle", "key", "version", "view")

    def __init__(self, view: torch.Tensor, call: Call, handle: Handle) -> None:
        self.view, self.version = view, view._version
        self.call, self.handle, self.key = call, handle, view._cdata
        handle.buffer.saved_views[self.key] = None
        if call.unsaved:
            call.unsaved.discard(handle)

    def __del__(self) -> None:
        del self.handle.buffer.saved_views[self.key]


class _SavedDTensor(_SavedWeight):
    """A weight that is a `DTensor` to its module, or a view of that. Its own memory does not count the edits."""

    __slots__ = ("leaf", "spec")

    def __init__(self, tensor: Any, call: Call, handle: Handle) -> None:
        super().__init__(torch.detach(tensor._local_tensor), call, handle)
        self.spec, self.leaf = tensor._spec, handle.param_at(self.view).unsharded
        self.version = _version_of(self.leaf)


def _version_of(tensor: torch.Tensor) -> int:
    with as_plain_tensors():
        return tensor._version  # type: ignore[no-any-return]


class _SavedHooked:
    """What a weight's gather hooks have made, or a view of that."""

    def __init__(self, tensor: torch.Tensor, call: Call, handle: HookedHandle) -> None:
        self.rebuild, self.call, self.handle = handle.without_memory(tensor), call, handle
        self.view = torch.detach(handle.params[0].unsharded)  # which counts the weight's edits
        self.version, self.key = self.view._version, self.view._cdata
        handle.buffer.saved_views[self.key] = None

    __del__ = _SavedWeight.__del__


def _save(tensor: torch.Tensor, call: Call, handle: Handle) -> _SavedWeight | _SavedHooked:
    if type(handle) is HookedHandle:
        return _SavedHooked(tensor, call, handle)
    if type(tensor) not in _PLAIN and is_dtensor(tensor):
        return _SavedDTensor(tensor, call, handle)
    return _SavedWeight(torch.detach(tensor), call, handle)


def _reader_of(tensor: torch.Tensor) -> tuple[Call, Handle] | None:
    if type(tensor) not in _PLAIN and is_wrapper(tensor):
        if is_dtensor(tensor):
            local = tensor._local_tensor  # type: ignore[attr-defined]
            return None if type(local) not in _PLAIN and is_wrapper(local) else _reader_of(local)
        readers = (_reader_of(each.value) for each in inner_tensors(tensor))
        return next((each for each in readers if each is not None and isinstance(each[1], HookedHandle)), None)
    try:
        return _RUNNING.readers.get(storage_id(tensor))
    except RuntimeError:  # it is sparse, say
        return None


def _pack(tensor: torch.Tensor) -> Any:
    """It runs for every tensor that autograd saves, so plain ones take the shortest way."""
    if type(tensor) in _PLAIN:
        try:
            key, readers = storage_id(tensor), _RUNNING.readers
        except RuntimeError:  # it is sparse, say
            key, readers = 0, {}
        if key in readers:
            call, handle = readers[key]
            if type(handle) is Handle:
                return _SavedWeight(torch.detach(tensor), call, handle)
            return _save(tensor, call, handle)
    elif (saved := _without_compiler(_pack_subclass, tensor)) is not None:
        return saved
    # A node that held its own result would never be freed.
    return tensor.detach() if tensor.requires_grad else tensor, tensor._version


def _pack_subclass(tensor: torch.Tensor) -> Any:
    if (reader := _reader_of(tensor)) is not None:
        return _save(tensor, *reader)
    if is_dtensor(tensor) and dtensors.CAN_BUILD and not is_latest_result(tensor):
        return tensor, tensor._version  # detaching one is slow
    return None


def _without_compiler(function: Function, *args: Any) -> Any:
    """A compiled unit calls the hooks, and the compiler would trip over a subclass."""
    compiler = _switch_compiler(None)
    try:
        return function(*args)
    finally:
        _switch_compiler(compiler)


def _unpack(saved: Any) -> torch.Tensor:
    tensor: torch.Tensor
    if type(saved) is tuple:
        tensor, version = saved
        now = tensor._version
    elif type(saved) is _SavedWeight:
        call, handle, view = saved.call, saved.handle, saved.view
        tensor = view if call in handle.users else call.provide(call, handle, view)
        now, version = view._version, saved.version
    elif type(saved) is _SavedDTensor:
        tensor = dtensors.build(saved.call.provide(saved.call, saved.handle, saved.view), saved.spec)
        now, version = _version_of(saved.leaf), saved.version
    else:
        saved.call.provide(saved.call, saved.handle, saved.view)
        tensor, now, version = saved.rebuild(), saved.view._version, saved.version
    if now != version:  # autograd leaves this check to the hooks
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"[{tensor.dtype} {list(tensor.shape)}] is at version {now}; expected version {version} "
            "instead. To find the operation, use torch.autograd.set_detect_anomaly(True)."
        )
    return tensor


def _pack_within(outer: Hooks, scope: Call, tensor: torch.Tensor) -> Any:
    """Only weights of `scope` and the calls within it: a recomputation of it must leave `outer` the same tensors."""
    reader = _without_compiler(_reader_of, tensor)
    if reader is not None and reader[0].order >= scope.order and reader[0].provide == scope.provide:
        return _without_compiler(_save, tensor, *reader)
    return outer[0](tensor)


def _unpack_within(outer: Hooks, saved: Any) -> torch.Tensor:
    return _unpack(saved) if isinstance(saved, (_SavedWeight, _SavedHooked)) else outer[1](saved)


def _on_data(tensor: torch.Tensor) -> None:
    """As in `self.weight[0].data.zero_()`."""
    if _RUNNING.readers and (reader := _reader_of(tensor)) is not None:
        reader[1].expect_unseen_edits_of(local_of(tensor))


@functools.cache
def _prepare() -> Swaps:
    for function in (
        _SavedWeight.__init__,
        _SavedWeight.__del__,
        _save,
        _reader_of,
        _pack,
        _pack_within,
        _on_data,
        _without_compiler,
    ):
        skip_frame(function)  # a compiled unit calls them
    DATA_LISTENERS.append(_on_data)
    graph = torch.autograd.graph
    stand_in = functools.partial(_without_our_hooks, graph.disable_saved_tensors_hooks)
    return Swaps([(graph, "disable_saved_tensors_hooks", stand_in)])


@contextlib.contextmanager
def _without_our_hooks(stock: Function, message: str) -> Iterator[None]:
    """`torch.func` refuses to run under any hooks. What it saves is unseen, so those weights stay for backward."""
    hooks, _RUNNING.hooks = _RUNNING.hooks, []
    for _ in hooks:
        saved_tensors.pop_hooks()
    try:
        with stock(message):
            yield
    finally:
        for each in hooks:
            saved_tensors.push_hooks(*each)
        _RUNNING.hooks = hooks
        for _, handle in _RUNNING.readers.values() if hooks else ():
            handle.buffer.pin()


def _hooks_for(call: Call) -> Hooks | None:
    """None if ours are on top already, or cannot join another's."""
    ours = _RUNNING.hooks
    if not saved_tensors.SHOWS_TOP_HOOKS:
        return None if ours or saved_tensors.has_hooks() else (_pack, _unpack)
    top = saved_tensors.top_hooks()
    if top is None:
        return saved_tensors.as_internal((_pack, _unpack), None)
    # Only a unit's own forward is sure to be a call both in a first run and in a recomputation.
    if (ours and top[0] is ours[-1][0]) or not call.method.is_units_forward:
        return None
    within = functools.partial(_pack_within, top, call), functools.partial(_unpack_within, top)
    return saved_tensors.as_internal(within, top)


class Saving:
    """For the length of one call."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._outer_readers: dict[int, tuple[Call, Handle] | None] = {}
        self._can_hook = saved_tensors.are_hooks_allowed()
        self._hooks = _hooks_for(call) if self._can_hook and not torch.is_inference_mode_enabled() else None
        if self._hooks is not None:
            if not _RUNNING.hooks:
                _prepare().__enter__()
            _RUNNING.hooks.append(self._hooks)
            saved_tensors.push_hooks(*self._hooks)

    def _is_watched_lookup(self) -> bool:
        call = self._call
        is_lookup = call.method.unit.is_lookup and call.method.is_units_forward and not call.is_recomputed
        return is_lookup and self._can_hook and bool(_RUNNING.hooks)

    def watch(self, handle: Handle) -> None:
        """The call is about to compute with it."""
        for key in handle.keys:
            self._outer_readers.setdefault(key, _RUNNING.readers.get(key))
            _RUNNING.readers[key] = self._call, handle
        if handle.holder.reduces_ungathered and self._is_watched_lookup():
            self._call.unsaved.add(handle)
        if not self._can_hook and torch.is_grad_enabled() and handle.buffer.key is not None:
            handle.buffer.pin()

    def close(self) -> None:
        for key, outer in self._outer_readers.items():
            if outer is None:
                del _RUNNING.readers[key]
            else:
                _RUNNING.readers[key] = outer
        if self._hooks is not None:
            saved_tensors.pop_hooks()
            _RUNNING.hooks.pop()
            if not _RUNNING.hooks:
                _prepare().__exit__()
