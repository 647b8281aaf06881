"""Global parameters: the user's `Parameter` objects keep their shape and meaning, over this rank's shards."""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Callable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from anyshard.plan.ignored import managed_buffers
from anyshard.ranks.signals import SIGNALS
from anyshard.state import slices
from anyshard.state.param import PARAM, ShardedParam, param_of
from anyshard.state.sharded import ShardedState
from anyshard.state.unsharded import UnshardedParameter
from anyshard.tensors import protocols, whole
from anyshard.tensors.bypasses import patch_bypasses, patch_for_missing_dispatch
from anyshard.tensors.expressions import ABSENT, Step, filled
from anyshard.tensors.shared_memory import Mirror, Watch, mirror_in, watch_memory
from anyshard.tensors.storage import GlobalStorage, Split
from anyshard.tensors.synchronizer import Synchronizer, synchronizer_of
from anyshard.tensors.tensor import VIEW, Cell, GlobalTensor, GlobalView, make, show_device
from anyshard.versions.autograd import count_edits, is_backward_running
from anyshard.versions.optim import allow_foreach
from anyshard.versions.subclasses import (
    as_plain_tensors,
    is_dtensor,
    read_data,
    read_grad,
    set_class,
    try_swapping,
    write_data,
    write_grad,
)

#: Where a `GlobalWeight` keeps each kind of hook, and where torch does.
HOOKS = (("hooks", "_backward_hooks"), ("later_hooks", "_post_accumulate_grad_hooks"))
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
        return self._weight.add_hook(self._weight.hooks, hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return self._weight.add_hook(self._weight.later_hooks, hook)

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


class _WaitingGradient:
    """What `no_sync` has set aside, as `SharedMemory` of the gradient. No meeting knows of it."""

    def __init__(self, sharded: ShardedState, storage: GlobalStorage) -> None:
        self._sharded, self._storage = sharded, storage

    def memory(self) -> None:
        return None

    def take_in(self) -> None:
        self._sharded.scheduler.finish_gradients()
        if self._storage.part is None:
            self._storage.synchronizer.refuse_while_reducing(self._storage, "read")

    def follow(self) -> None:
        pass

    def part_ways(self) -> None:
        pass


class GlobalWeight:
    """Joins a global parameter to its shard, its gradient and its hooks."""

    def __init__(self, sharded: ShardedState, param: ShardedParam, split: Split) -> None:
        self._sharded, self._param, self._synchronizer = (
            sharded,
            param,
            sharded.synchronizer if param.is_split else None,
        )
        self.compute_dtype = param.layout.compute_dtype
        #: As under DDP, both kinds see this rank's own whole gradient, before it is averaged.
        self.hooks: dict[int, Any] = collections.OrderedDict()
        self.later_hooks: dict[int, Any] = collections.OrderedDict()
        self._is_hooked = self._is_in_hook = self._was_read_in_hook = False
        self._gradient: Any = None
        self._detached: list[weakref.ref[torch.Tensor]] = []
        #: The gradient is this rank's own, for the next backward to average. Whether it was None before that.
        self.has_own_gradient = self._had_no_gradient = False
        if self._synchronizer is None:
            self.storage = self._gradient_storage = GlobalStorage(None, split, param.shard, ABSENT)
            self.storage.whole = torch.detach(param.local).view(-1)
        else:
            self.storage = self._synchronizer.create_agreed(split, param.shard)
            self._gradient_storage = self._synchronizer.create_agreed(split, param.shard, is_gradient=True)
            self._gradient_storage.label = f"the gradient of {param.name!r}"
            self.take_in_gradient()
        self._waiting = _WaitingGradient(sharded, self._gradient_storage)
        self.storage.label = repr(param.name)
        self.storage.is_exposed = sharded.config.exposes_shards
        self.storage.model = self._gradient_storage.model = sharded.number
        self.storage.before_write, self.storage.after_write = self.before_write, self.after_write
        param.on_move = self._follow_shard

    @property
    def is_copied_for_running_call(self) -> bool:
        shard = self._param.shard
        is_copied = shard.dtype != self.compute_dtype or shard.device != self._sharded.topology.device
        return is_copied and self._sharded.scheduler.is_busy

    def before_write(self) -> None:
        self._sharded.scheduler.before_edit(self._param)

    def after_write(self) -> None:
        self._sharded.scheduler.after_edit(self._param)

    def _follow_shard(self) -> None:
        if self._synchronizer is None:
            self.storage.whole = torch.detach(self._param.local).view(-1)
        else:
            self.storage.part = self._param.shard
            self._synchronizer.commit(self.storage)

    def note_detached(self, alias: torch.Tensor) -> None:
        self._detached = [*(each for each in self._detached if each() is not None), weakref.ref(alias)]

    def before_move(self) -> None:
        """A move ends all sharing of memory, so a state dict from before it keeps its values."""
        if self._synchronizer is not None:
            protocols.leave_aliases(self._param.parameter._anyshard_view)  # type: ignore[attr-defined]
            return
        for alias in (alias for each in self._detached if (alias := each()) is not None):
            self._param.track_alias(alias)
        self._detached = []
        self._param.leave_memory()

    def follow_move(self) -> None:
        """The shard and its gradient are on another device now."""
        param, device = self._param, self._param.shard.device
        if self._synchronizer is None:
            self.storage.part, self.storage.device = param.shard, device
            self._follow_shard()
        else:
            self._synchronizer.relocate(self.storage, param.shard, device)
            self._synchronizer.relocate(self._gradient_storage, param.gradient_part(), device)
        for tensor in param.parameter, self._gradient:
            if tensor is not None:
                show_device(tensor)

    @property
    def has_hooks(self) -> bool:
        return bool(self.hooks or self.later_hooks)

    def leaf(self) -> torch.Tensor:
        self._param.sync_requires_grad()
        if self._sharded.synchronizer is not None:
            self._sharded.synchronizer.is_irregular = True
        return self._param.unsharded

    def whole_leaf(self) -> torch.Tensor:
        leaf = self.leaf()
        return slices.whole_leaf(self._param) if self._param.is_sliced else leaf

    def as_own_gradient(self, gradient: Any) -> Any:
        outer = self._param.outer
        return gradient if outer is None or gradient is None else outer.around(gradient)

    def start_backward(self) -> None:
        self._sharded.scheduler.start_gradients()

    def add_averaged(self, part: torch.Tensor) -> None:
        self._sharded.scheduler.finish_gradients()
        self._sharded.scheduler.note_used(self._param)
        earlier = self._param.gradient_part()
        self._param.set_gradient_part(part.contiguous() if earlier is None else earlier.add_(part))

    def count_write(self) -> None:
        count_edits([self._param.local])

    def version(self) -> int:
        return self._param.local._version  # type: ignore[no-any-return]

    def take_in_gradient(self) -> None:
        """The reductions have written the gradient's shard, on all ranks."""
        if self._synchronizer is not None:
            self._gradient_storage.part = self._param.gradient_part()
            self._synchronizer.commit(self._gradient_storage)

    @staticmethod
    def take_in_gradients(weights: Iterable[GlobalWeight], synchronizer: Synchronizer) -> None:
        """The same for all of a model's."""
        split = [weight for weight in weights if weight._synchronizer is not None]
        for weight in split:
            part = read_grad(weight._param.local)
            weight._gradient_storage.part = part if part is None or part.ndim == 1 else part.view(-1)
        synchronizer.commit(*[weight._gradient_storage for weight in split])

    @staticmethod
    def drop_gradients(weights: Sequence[GlobalWeight]) -> None:
        """`.grad = None` for some of one model's. Those that no other code has looked at take a short way."""
        sharded, unseen = weights[0]._sharded, []
        if not is_backward_running():
            sharded.scheduler.finish_gradients()
        is_usual = (
            sharded.synchronizer is not None and not sharded.synchronizer.is_reducing and not is_backward_running()
        )
        for weight in weights:
            storage = weight._gradient_storage
            is_seen = weight._gradient is not None or weight.has_own_gradient or storage.mirrors
            if is_seen or storage.whole is not None or weight._synchronizer is None or not is_usual:
                weight.set_gradient(None)
            elif storage.part is not None:
                unseen += [storage]
                write_grad(weight._param.local, None)
        if sharded.synchronizer is not None:
            sharded.synchronizer.note_dropped(unseen)

    def write_gradient(self, gradient: torch.Tensor | None) -> None:
        """Replace that of `local`, unseen by the other ranks."""
        write_grad(self._param.local, gradient)
        self._gradient = None
        self.take_in_gradient()

    def gradient(self) -> torch.Tensor | None:
        param, storage = self._param, self._gradient_storage
        if self._is_in_hook or (is_backward_running() and read_grad(param.unsharded) is not None):
            self._was_read_in_hook = True
            return self.as_own_gradient(read_grad(param.unsharded))  # type: ignore[no-any-return]
        self._sharded.scheduler.finish_gradients()
        if self._synchronizer is None:
            return read_grad(param.local)  # type: ignore[no-any-return]
        if self._synchronizer.is_reducing:
            self.take_in_gradient()
        if self._gradient is None and storage.part is not None:
            self._gradient = make(GlobalView(Cell(storage), param.shape, is_fixed=True))
        return self._gradient  # type: ignore[no-any-return]

    def set_gradient(self, value: torch.Tensor | None) -> None:
        param = self._param
        if self._is_in_hook:
            write_grad(
                param.unsharded, value if value is None else self._for_leaf(value, ".grad").detach().to(param.unsharded)
            )
            return
        self._sharded.scheduler.finish_gradients()
        self._replace_gradient(value)
        self.has_own_gradient &= value is not None

    def _for_leaf(self, gradient: torch.Tensor, call: str) -> torch.Tensor:
        if is_dtensor(gradient) and self._param.outer is not None:
            return self._param.outer.unwrap(gradient)
        return self._param.own_slice(whole.value_of(gradient, call)) if isinstance(gradient, GlobalTensor) else gradient

    def _replace_gradient(self, value: torch.Tensor | None) -> None:
        param, storage, synchronizer = self._param, self._gradient_storage, self._synchronizer
        if synchronizer is None:
            write_grad(param.local, whole.value_of(value, ".grad") if isinstance(value, GlobalTensor) else value)
            return
        if (value is None and storage.part is None) or (value is not None and value is self._gradient):
            return
        synchronizer.refuse_while_reducing(storage, "replaced")
        if value is not None and (value.shape, value.dtype, value.device) != (
            param.shape,
            storage.dtype,
            storage.device,
        ):
            raise whole.refuse_reshaping(str(storage.label), "Assigning to .grad")
        if self._gradient is not None:
            self._gradient._anyshard_view.is_fixed = False
            cell, self._gradient = weakref.ref(self._gradient._anyshard_view.cell), None
            protocols.detach_aliases(cell())
        is_plain = (
            value is not None
            and not is_dtensor(value)
            and not isinstance(value, GlobalTensor)
            and value.layout == torch.strided
        )
        self._reset_gradient(None if value is None else torch.zeros_like(param.shard))
        storage.part_with_mirrors()
        if value is not None and is_plain:  # it may differ between the ranks, and be averaged under either name
            synchronizer.note_write(storage, synchronizer.own_expression, replaces_part=True)
            storage.whole = (value.detach() if value.requires_grad else value).reshape(-1)
            if not value.is_contiguous():
                mirror_in(storage, value)
        elif value is not None:
            self.gradient().data.copy_(value.detach().to_dense() if value.is_sparse else value.detach())  # type: ignore[union-attr]
            protocols.adopt_aliases(self._gradient._anyshard_view, value)  # type: ignore[union-attr]

    def start_with_gradient(self, gradient: torch.Tensor) -> None:
        """One from before the wrap."""
        self.has_own_gradient = self._had_no_gradient = True
        self._replace_gradient(gradient)

    @property
    def has_plain_gradient(self) -> bool:
        """Whether other code may have the gradient as plain memory, and so read or write it unseen."""
        if self._synchronizer is None:
            return read_grad(self._param.local) is not None
        return self._gradient_storage.whole is not None or id(self._gradient_storage) in self._synchronizer.mirrored

    def expect_own_gradient(self) -> None:
        """Some is waiting in the runtime. Whoever has kept `.grad` gets it when they use that."""
        mirrors = self._gradient_storage.mirrors
        if self._gradient is not None and not self.has_plain_gradient and self._waiting not in mirrors:
            mirrors.append(self._waiting)

    def stop_expecting_own_gradient(self) -> None:
        if self._synchronizer is not None:
            self._synchronizer.remove_mirror(self._gradient_storage, self._waiting)

    @staticmethod
    def read_gradients(weights: Iterable[GlobalWeight]) -> dict[GlobalStorage, torch.Tensor]:
        """The flat values of those that are split, with one meeting for all."""
        storages = [each._gradient_storage for each in weights if each._synchronizer is not None]
        for storage in storages:
            storage.take_in_mirrors()
        return whole.read((storage for storage in storages if storage.part is not None), "no_sync()")

    def add_own_gradient(self, own: torch.Tensor, values: Mapping[GlobalStorage, torch.Tensor]) -> None:
        """In place, as autograd does. It may keep `own`. `values` are from `read_gradients`."""
        param, storage, synchronizer = self._param, self._gradient_storage, self._synchronizer
        earlier = read_grad(param.local)
        if not self.has_own_gradient:
            self.has_own_gradient, self._had_no_gradient = True, earlier is None
        if synchronizer is None:
            write_grad(param.local, own if earlier is None else earlier.add_(own))
            return
        if earlier is None:
            self._reset_gradient(torch.zeros_like(param.shard))
            storage.whole = own.view(-1)
        else:
            storage.whole = values[storage].add_(own.view(-1))
        synchronizer.note_write(storage, synchronizer.own_expression, replaces_part=True)
        storage.writes += 1
        for mirror in list(storage.mirrors):
            mirror.follow()

    def take_own_gradient(self, receive: Callable[[torch.Tensor], None]) -> None:
        """What aliases the gradient stays with it, and shows the average once there is one."""
        param, storage, synchronizer = self._param, self._gradient_storage, self._synchronizer
        self.has_own_gradient, gradient = False, read_grad(param.local)
        if gradient is None:
            return
        if synchronizer is None:
            receive(gradient)
            gradient.zero_()
            return
        synchronizer.refuse_while_reducing(storage, "replaced")
        storage.take_in_mirrors()
        receive(synchronizer.read_alone(storage))
        synchronizer.is_irregular = True  # other ranks may have none
        memory = None if storage.whole is None else watch_memory(storage.whole)
        # Ranks that have not looked at theirs still have what was there before.
        self._reset_gradient(None if self._had_no_gradient else torch.zeros_like(param.shard))
        if memory is not None and (flat := memory()) is not None:
            Mirror(storage, flat, is_behind=True)

    def _reset_gradient(self, zeros: torch.Tensor | None) -> None:
        storage = self._gradient_storage
        expression = ABSENT if zeros is None else Step.of(filled, [0, storage.dtype, storage.device], {})
        storage.synchronizer.note_write(storage, expression, replaces_part=True)
        storage.part, storage.whole = zeros, None
        storage.writes += 1
        self._param.set_gradient_part(zeros)

    def add_hook(self, hooks: dict[int, Any], hook: Callable[..., Any]) -> RemovableHandle:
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
            torch.Tensor.register_hook(leaf.requires_grad_(), self.run_hooks)  # type: ignore[no-untyped-call]
            if hasattr(leaf, "register_post_accumulate_grad_hook"):
                leaf.register_post_accumulate_grad_hook(self._run_later_hooks)  # type: ignore[no-untyped-call]
            leaf.requires_grad_(trains)

    def run_hooks(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or not self.hooks:
            return None
        edited = gradient.to(self._param.shard.dtype)
        for hook in list(self.hooks.values()):
            if (result := hook(self.as_own_gradient(edited))) is not None:
                edited = self._for_leaf(result, "A hook")
        return edited.to(gradient.dtype)

    def _run_later_hooks(self, leaf: torch.Tensor) -> None:
        if self.later_hooks and read_grad(leaf) is not None and not self._sharded.follows_fsdp2:
            with self._showing_own_gradient():
                self.call_later_hooks()

    def call_later_hooks(self) -> None:
        for hook in list(self.later_hooks.values()):
            hook(self._param.shown)

    @contextlib.contextmanager
    def _showing_own_gradient(self) -> Iterator[None]:
        """That includes what earlier passes have left, which the reduction must not add again."""
        leaf, earlier = self._param.unsharded, self._sharded.scheduler.unreduced_gradient(self._param)
        self._sharded.scheduler.finish_gradients()
        self.take_in_gradient()
        if (part := read_grad(self._param.local)) is not None:
            averaged = (
                part if self._synchronizer is None else whole.read([self._gradient_storage], "A hook").popitem()[1]
            )
            averaged = self._param.own_slice(averaged) / (self._param.gradient_scale if self._param.is_sliced else 1)
            earlier = averaged.to(leaf.device) + (0 if earlier is None else earlier)
        if earlier is not None:
            read_grad(leaf).add_(earlier)
        self._is_in_hook, self._was_read_in_hook = True, False
        try:
            yield
        finally:
            self._is_in_hook = False
        if self._was_read_in_hook:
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
            storage, flat = self._gradient_storage, kept.view(-1) if kept.is_contiguous() else kept
            mirror = Mirror(storage, flat, is_behind=True) if is_alike else slices.OneWayMirror(param, storage, kept)
            if not self._synchronizer.is_reducing:
                mirror.follow()
        elif part is not None:
            kept.copy_(part)
            if is_alike:
                write_grad(param.local, kept)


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
            setattr(weight, ours, hooks)
            setattr(parameter, theirs, collections.OrderedDict())
            weight.hook_the_leaf()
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


def weight_of(param: ShardedParam) -> GlobalWeight:
    return param.parameter._anyshard_view.weight  # type: ignore[attr-defined, no-any-return]
