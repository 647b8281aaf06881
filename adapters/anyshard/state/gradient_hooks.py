"""Hooks on a global parameter. As under DDP, they see this rank's own whole gradient, before it is averaged."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch.utils.hooks import RemovableHandle

from anyshard.state import slices
from anyshard.state.param import ShardedParam
from anyshard.state.sharded import ShardedState
from anyshard.tensors import whole
from anyshard.tensors.shared_memory import Mirror, Watch, watch_memory
from anyshard.tensors.storage import GlobalStorage
from anyshard.tensors.tensor import GlobalTensor
from anyshard.versions.subclasses import (
    is_dtensor,
    read_grad,
    write_grad,
)

#: Where `GradientHooks` keeps each kind, and where torch does.
HOOKS = (("early", "_backward_hooks"), ("late", "_post_accumulate_grad_hooks"))


def as_own_gradient(param: ShardedParam, gradient: Any) -> Any:
    """The leaf's, as other code sees it."""
    return gradient if param.outer is None or gradient is None else param.outer.around(gradient)


def for_leaf(param: ShardedParam, gradient: torch.Tensor, call: str) -> torch.Tensor:
    if is_dtensor(gradient) and param.outer is not None:
        return param.outer.unwrap(gradient)
    return param.own_slice(whole.value_of(gradient, call)) if isinstance(gradient, GlobalTensor) else gradient


class GradientHooks:
    def __init__(
        self, sharded: ShardedState, param: ShardedParam, storage: GlobalStorage, take_in: Callable[[], None]
    ) -> None:
        """`storage` is the averaged gradient's, and `take_in` brings it up to date."""
        self._sharded, self._param, self._storage, self._take_in = sharded, param, storage, take_in
        self._synchronizer = sharded.synchronizer if param.is_split else None
        #: Those that run before the gradient is accumulated, and those that run after.
        self.early: dict[int, Any] = collections.OrderedDict()
        self.late: dict[int, Any] = collections.OrderedDict()
        self._is_hooked = False
        #: Whether `.grad` is the rank's own for now, and whether a hook has read it.
        self.is_showing = self.was_read = False

    def add(self, hooks: dict[int, Any], hook: Callable[..., Any]) -> RemovableHandle:
        if not self._param.local.requires_grad:
            raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        self.hook_the_leaf()
        return handle

    def hook_the_leaf(self) -> None:
        leaf = self._param.unsharded
        if not self._is_hooked:
            self._is_hooked, trains = True, leaf.requires_grad
            torch.Tensor.register_hook(leaf.requires_grad_(), self.run_early)  # type: ignore[no-untyped-call]
            if hasattr(leaf, "register_post_accumulate_grad_hook"):
                leaf.register_post_accumulate_grad_hook(self._run_late)  # type: ignore[no-untyped-call]
            leaf.requires_grad_(trains)

    def run_early(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or not self.early:
            return None
        edited = gradient.to(self._param.shard.dtype)
        for hook in list(self.early.values()):
            if (result := hook(as_own_gradient(self._param, edited))) is not None:
                edited = for_leaf(self._param, result, "A hook")
        return edited.to(gradient.dtype)

    def _run_late(self, leaf: torch.Tensor) -> None:
        if self.late and read_grad(leaf) is not None and not self._sharded.follows_fsdp2:
            with self._showing_own_gradient():
                self.call_late()

    def call_late(self) -> None:
        for hook in list(self.late.values()):
            hook(self._param.shown)

    @contextlib.contextmanager
    def _showing_own_gradient(self) -> Iterator[None]:
        """That includes what earlier passes have left, which the reduction must not add again."""
        leaf, earlier = self._param.unsharded, self._sharded.scheduler.unreduced_gradient(self._param)
        self._sharded.scheduler.finish_gradients()
        self._take_in()
        if (part := read_grad(self._param.local)) is not None:
            averaged = part if self._synchronizer is None else whole.read([self._storage], "A hook").popitem()[1]
            averaged = self._param.own_slice(averaged) / (self._param.gradient_scale if self._param.is_sliced else 1)
            earlier = averaged.to(leaf.device) + (0 if earlier is None else earlier)
        if earlier is not None:
            read_grad(leaf).add_(earlier)
        self.is_showing, self.was_read = True, False
        try:
            yield
        finally:
            self.is_showing = False
        if self.was_read:
            self._part_with_shown_gradient()
        if earlier is not None and read_grad(leaf) is not None:
            read_grad(leaf).sub_(earlier)

    def _part_with_shown_gradient(self) -> None:
        """The reduction gets a copy, so that the memory lives on only if a hook has kept it."""
        param, shown = self._param, read_grad(self._param.unsharded)
        if shown is not None and not shown.is_sparse:
            write_grad(param.unsharded, shown.clone())
            self._sharded.kept_gradients.append(functools.partial(self._adopt_gradient, watch_memory(shown)))

    def _adopt_gradient(self, memory: Watch) -> None:
        """As under DDP, it shows the average from now on, and its edits count."""
        param, kept, part = self._param, memory(), read_grad(self._param.local)
        if kept is None:
            return
        is_alike = (kept.dtype, kept.device) == (param.shard.dtype, param.shard.device) and not param.is_sliced
        if self._synchronizer is not None:
            storage, flat = self._storage, kept.view(-1) if kept.is_contiguous() else kept
            mirror = Mirror(storage, flat, is_behind=True) if is_alike else slices.OneWayMirror(param, storage, kept)
            if not self._synchronizer.is_reducing:
                mirror.follow()
        elif part is not None:
            kept.copy_(part)
            if is_alike:
                write_grad(param.local, kept)
