"""One parameter of a sharded model: this rank's shard of it, and how it is read and written whole.

A `ShardedParam` has these tensors:

- `parameter`: the global parameter. It has the plain shape and no memory.
- `shard`: this rank's elements, flat. They lie in the flat shard that the backend holds.
- `local`: the same memory as a parameter, whose `.grad` is this rank's part of the gradient. Optimizers step on it.
- `unsharded`: the leaf that a unit computes with. It lies in the gathered buffer, and has no memory while that is free.
- `shown`: the user's object, which the modules hold at rest. That is `parameter`, unless a view shows another.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any, Callable, Protocol

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.formats.contents import SlicedTensor, StoredTensor
from anyshard.plan.layout import BucketPlan, Slot
from anyshard.plan.outer import axes_within, outer_of
from anyshard.plan.packed import GATHER_HOOKS
from anyshard.ranks.topology import Topology
from anyshard.state.retired import retire
from anyshard.tensors.storage import Split
from anyshard.versions.autograd import can_hold, count_edits, outside_autograd
from anyshard.versions.storages import storage_id
from anyshard.versions.subclasses import as_plain_tensors, read_data, read_grad, write_data, write_grad
from anyshard.versions.transforms import outside_compiler

#: The attribute by which a parameter, in any of its forms, leads to its `ShardedParam`.
PARAM = "_anyshard_param"
#: The same for a wrapper that a module gets in its place.
LENT_BY = "_anyshard_lent_by"


class Owner(Protocol):
    """The model's state."""

    splits_in_one: bool
    follows_fsdp2: bool


def find_param(tensor: object) -> ShardedParam | None:
    return vars(tensor).get(PARAM) if issubclass(type(tensor), nn.Parameter) else None  # quicker than isinstance


def param_of(parameter: Any) -> ShardedParam:
    return parameter._anyshard_param  # type: ignore[no-any-return]


def _point_at(aliases: list[torch.Tensor], old: torch.Tensor, new: torch.Tensor) -> None:
    """Views of one flat tensor become the same views of another."""
    shift = new.storage_offset() - old.storage_offset()
    for alias in aliases:
        alias.data = new.as_strided(alias.shape, alias.stride(), alias.storage_offset() + shift)


def refuse_hook(name: str) -> ShardingError:
    return ShardingError(
        f"A gradient hook on {name!r} would never see its gradient, since sharding replaces a parameter from the meta "
        "device. Register the hook afterwards."
    )


def refuse_change(name: str) -> ShardingError:
    return ShardingError(
        f"The parameter {name!r} was added, replaced or deleted after wrapping, so it would not be sharded or "
        "averaged. Change the model and add adapters before wrapping, or in from_pretrained's `prepare`. Set values "
        "with load_state_dict(). For torch.func, weight_norm and the like, use a plain model that has loaded this "
        "one's state_dict()."
    )


@outside_compiler
def _lend(param: ShardedParam, wrapper: Any, weight: torch.Tensor) -> Any:
    shown = wrapper.around(weight)
    vars(shown)[LENT_BY] = param
    return shown


def _share_of_batches(topology: Topology) -> float:
    """A slice's gradient has what all ranks that send it tokens have added, so it is divided by all batches."""
    return len(set(topology.data.ranks).intersection(topology.holders.ranks)) / topology.data.size


class ShardedParam:
    def __init__(
        self,
        owner: Owner,
        topology: Topology,
        layout: BucketPlan,
        slot: Slot,
        flat_shard: torch.Tensor,
        original: nn.Parameter,
    ) -> None:
        self.owner, self.topology, self.layout = owner, topology, layout
        self.slot, self.name, self.shape = slot, slot.name, slot.whole_shape
        #: If it has come out of a `DTensor`, how that was laid out, and whether this rank has only a slice.
        self.outer, self.is_sliced = outer_of(original), slot.slicing is not None
        rank = self.topology.shard.rank
        start, stop = layout.span(slot, rank)
        before = self.outer.slicing.starts[self.outer.index] if self.outer else 0
        #: The elements of the flattened parameter that this rank holds. If it is cut, they are in slice order.
        self.start, self.stop = before + start, before + stop
        self.is_split = self.is_sliced or layout.shard_size > 1 or (owner.splits_in_one and not layout.whole_because)
        first = slot.offset - (rank % layout.shard_size) * layout.range_length
        self.start_in_flat_shard = max(first + start, 0)
        self._home = flat_shard[self.start_in_flat_shard : max(first + stop, 0)].data
        #: It is `_home`, unless an assignment to `.data` has pointed it elsewhere.
        self.shard = self._home
        #: Whether `unsharded` is that very memory, so that nothing is gathered or copied for a call.
        self.computes_on_shard = not self.is_split and flat_shard.dtype == layout.compute_dtype
        self.computes_on_shard &= flat_shard.device.type == self.topology.device.type
        #: Hears of an assignment.
        self.on_move: Callable[[], None] | None = None
        self._aliases: list[weakref.ref[torch.Tensor]] = []
        #: Aliases that count their own edits, each with its count at the last gather.
        self._alias_versions: list[tuple[weakref.ref[torch.Tensor], int]] = []
        self._moved: weakref.WeakValueDictionary[int, torch.Tensor] | None = None
        self.trainable = original.requires_grad
        #: Its `GatherHooks`, if it has come out of such a subclass.
        self.hooks: Any = vars(original).get(GATHER_HOOKS)
        #: What the average gradient is multiplied by.
        self.gradient_scale = _share_of_batches(topology) if self.is_sliced and not owner.follows_fsdp2 else 1.0
        if self.outer is not None and not owner.follows_fsdp2:
            self.outer.data_axes = axes_within(self.outer.mesh, topology.data.ranks)
        self.local = nn.Parameter(self.shard.view(-1 if self.is_split else self.shape).data, self.trainable)
        self._local_version: int = self.local._version
        self.parameter = self.shown = self._take_over(original)
        self.unsharded = self.stand_in(torch.empty(0, dtype=layout.compute_dtype, device=self.topology.device))
        #: Whether `unsharded` has its values, and its class while it does.
        self.is_in_use = False
        self.unsharded_class: type = nn.Parameter
        #: Once a unit has reached for the `.data` of `unsharded`, its value when we last looked for edits.
        self.before_edits: torch.Tensor | None = None
        self.unsharded_aliases: list[weakref.ref[torch.Tensor]] = []
        #: The `DTensor`s around it that the running call has got. Each counts its own edits.
        self.lent: list[torch.Tensor] = []

    @property
    def is_first_copy(self) -> bool:
        """Of the ranks that hold this shard, one writes it to files."""
        return self.topology.holders.rank < self.layout.shard_size

    @functools.cached_property
    def split(self) -> Split:
        layout, topology = self.layout, self.topology
        spans = layout.sliced_spans(self.slot, topology.rows) if self.is_sliced else layout.spans(self.slot)
        return Split(self.shape.numel(), spans, self.start, self.stop, topology, topology.copy.id)

    def own_slice(self, whole: torch.Tensor) -> torch.Tensor:
        """What this rank computes with, of a tensor of the parameter's size."""
        return whole.reshape(self.shape) if self.outer is None else self.outer.slicing.take(whole, self.outer.index)

    def in_own_class(self, weight: torch.Tensor) -> torch.Tensor:
        """What its module gets, for the plain tensor that this rank computes with."""
        wrapper = self.outer or self.hooks
        if wrapper is None:
            return weight
        return _lend(self, wrapper, weight)  # type: ignore[no-any-return]

    def shaped(self, elements: torch.Tensor) -> torch.Tensor:
        """This rank's elements in the shape of `local`."""
        return elements.view(self.local.shape)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's elements of a tensor of the parameter's shape."""
        if read_range := getattr(type(whole), "read_range", None):  # it is still on disk
            return self.split.read(functools.partial(read_range, whole))
        return self.split.cut(whole)

    def read(self, stored: StoredTensor) -> torch.Tensor:
        """The same, from a file."""
        order = self.split.order
        if order is not None and isinstance(stored, SlicedTensor) and stored.slicing == order:
            return stored.in_slice_order.read(self.start, self.stop)
        return self.split.read(stored.read)

    def gather(self, part: torch.Tensor | None = None) -> torch.Tensor:
        """The whole parameter, or the whole of a tensor that is split alike from each rank's `part`. On all ranks."""
        part, topology = (self.shard if part is None else part).detach(), self.topology
        with outside_autograd():
            if not self.is_split:
                return part.to(topology.device, copy=True).view(self.shape)
            return self.split.gather(part.reshape(-1).to(topology.device)).view(self.shape)

    def stand_in(self, data: torch.Tensor) -> nn.Parameter:
        """A plain parameter that carries the user's attributes, and leads back here."""
        parameter = nn.Parameter(data, self.local.requires_grad)
        vars(parameter).update(vars(self.parameter))
        return parameter

    def replace_local(self, local: nn.Parameter) -> None:
        """With another parameter over the shard, which may have another shape."""
        self.local, self._local_version = local, local._version

    def gradient_part(self) -> torch.Tensor | None:
        """This rank's elements of the gradient, flat."""
        gradient: torch.Tensor | None = read_grad(self.local)
        return gradient if gradient is None or gradient.dim() == 1 else gradient.view(-1)

    def set_gradient_part(self, part: torch.Tensor | None) -> None:
        write_grad(self.local, part if part is None or self.local.dim() == 1 else self.shaped(part).data)

    def rename(self, names: tuple[str, ...]) -> None:
        if names != self.slot.names:
            self.slot = dataclasses.replace(self.slot, names=names)
            self.name = self.slot.name

    def with_prefix(self, prefix: str) -> ShardedParam:
        """The same memory under the names that it has in a container, for checkpoints."""
        renamed = copy.copy(self)
        renamed.rename(tuple(prefix + name for name in self.slot.names))
        return renamed

    def _take_over(self, original: nn.Parameter) -> nn.Parameter:
        """Frees the whole weight. The object stays where torch allows it, so that lists and optimizers stay right."""
        data = read_data(self.local)
        vars(original)[PARAM] = self
        original.grad = None
        if can_hold(original, data):
            original.data = data
            return original
        parameter = nn.Parameter(data, original.requires_grad)
        vars(parameter).update(vars(original))
        retire(original)
        return parameter

    def sync_requires_grad(self) -> None:
        """Carry `requires_grad` between the local and the unsharded parameter, from whichever of them was switched."""
        local, whole = self.local, self.unsharded
        if local.requires_grad != whole.requires_grad:
            self.trainable = self.parameter.requires_grad = whole.requires_grad = not self.trainable

    def is_edited(self) -> bool:
        """Since the last gather."""
        return bool(self.edited_among([self]))

    @staticmethod
    def are_edited_through_aliases(params: Sequence[ShardedParam]) -> bool:
        """Since the last gather, as through a piece's `.data`."""
        noted = (each for param in params for each in param._alias_versions)
        return any((alias := each()) is not None and alias._version != then for each, then in noted)

    @staticmethod
    def edited_among(params: Sequence[ShardedParam]) -> list[ShardedParam]:
        return [param for param in params if param.local._version != param._local_version]

    @staticmethod
    def pass_on_versions(params: Sequence[ShardedParam]) -> None:
        """If a shard was edited, let autograd refuse a backward that saved the old values, as it does unsharded."""
        for param in params:
            if noted := param._alias_versions:
                param._alias_versions = [(each, alias._version) for each, _ in noted if (alias := each()) is not None]
        if edited := ShardedParam.edited_among(params):
            for param in edited:
                param._local_version = param.local._version
            with as_plain_tensors():
                count_edits([param.unsharded for param in edited])

    def expect_unseen_edits(self) -> None:
        """Writes through `.data` leave no trace, so the value of `unsharded` is kept to compare with."""
        if self.before_edits is None and not self.computes_on_shard:
            with as_plain_tensors(), outside_autograd():
                self.before_edits = torch.clone(self.unsharded)

    def note_unsharded_aliases(self, aliases: list[torch.Tensor]) -> None:
        """Views of `unsharded`, which must keep their values if the weight is assigned others."""
        earlier = (alias for each in self.unsharded_aliases if (alias := each()) is not None)
        self.unsharded_aliases = list({id(alias): weakref.ref(alias) for alias in (*earlier, *aliases)}.values())

    @property
    def has_aliases(self) -> bool:
        """Plain ones of the shard, through which other code can write unseen."""
        return any(each() is not None for each in self._aliases)

    def track_alias(self, alias: torch.Tensor) -> torch.Tensor:
        """One of `local`, which must keep its values if that is assigned others."""
        if self.is_split and not alias.is_inference():
            earlier = (each for each in self._alias_versions if each[0]() is not None)
            self._alias_versions = [*earlier, (weakref.ref(alias), alias._version)]
        if self.shard is self._home:
            self._aliases = [*(each for each in self._aliases if each() is not None), weakref.ref(alias)]
        return alias

    def assign(self, data: torch.Tensor) -> None:
        """`local.data = data`. As unsharded, it then shares that memory, and older aliases keep their values."""
        home = self.shaped(self._home)
        if (data.shape, data.dtype, data.device) != (home.shape, home.dtype, home.device):
            raise ShardingError(
                f"{self.name!r} was replaced by a {data.dtype} tensor of shape {tuple(data.shape)} on {data.device} "
                "after wrapping. Convert the module before wrapping it, or use the param_dtype and device options."
            )
        data = read_data(data).contiguous() if not self._comes_home(data) else home
        if data.data_ptr() == home.data_ptr():
            self.shard = self._home
        else:
            if not self.computes_on_shard:
                self._move_aliases()
            self.shard = data.view(-1)
        write_data(self.local, data)
        if self.computes_on_shard:
            write_data(self.unsharded, data.view(self.shape))
        if self.on_move is not None:
            self.on_move()

    def assign_with_aliases(self, data: torch.Tensor) -> None:
        """`data` has the same values, and so its aliases come along."""
        aliases, self._aliases = [alias for each in self._aliases if (alias := each()) is not None], []
        self.assign(data)
        _point_at(aliases, self._home, self.shard)

    def _move_aliases(self) -> None:
        """The flat shard is about to hold other values, and one of these may be a backup of the weight."""
        aliases = [alias for each in self._aliases if (alias := each()) is not None]
        aliases = [alias for alias in aliases if storage_id(alias) == storage_id(self._home)]
        if aliases:
            _point_at(aliases, self._home, self._home.clone())
            self._moved = weakref.WeakValueDictionary({id(alias): alias for alias in aliases})
        self._aliases = []

    def _comes_home(self, data: torch.Tensor) -> bool:
        """Putting such a backup back needs no second copy of the weight."""
        if self._moved is None or id(data) not in self._moved or not data.is_contiguous():
            return False
        aliases = [alias for alias in self._moved.values() if storage_id(alias) == storage_id(data)]
        self._home.copy_(data.reshape(-1))
        _point_at(aliases, data.view(-1), self._home)
        self._aliases += map(weakref.ref, aliases)
        self._moved = None
        return True

    def count_aliases(self) -> int:
        aliases = (each() for each in self._aliases)
        return sum(alias is not None and storage_id(alias) == storage_id(self._home) for alias in aliases)

    def leave_memory(self) -> None:
        """Before the flat shard moves to another device, which ends all sharing of its memory."""
        self._move_aliases()
        self._moved = None
        if self.shard is not self._home:
            self._home.copy_(self.shard)

    def move_into(self, flat_shard: torch.Tensor) -> None:
        """That has its values, on another device. The gradient follows."""
        gradient = read_grad(self.local)
        self.shard = self._home = flat_shard[self.start_in_flat_shard :][: self.stop - self.start].data
        write_grad(self.local, None)
        write_data(self.local, self.shaped(self._home))
        write_grad(self.local, None if gradient is None else gradient.to(flat_shard.device))
        if self.computes_on_shard:
            write_data(self.unsharded, self._home.view(self.shape))

    @staticmethod
    def refresh_flat_shard(params: Sequence[ShardedParam]) -> None:
        for param in params:
            if param.shard is not param._home and not param.computes_on_shard:
                param._home.copy_(param.shard)
