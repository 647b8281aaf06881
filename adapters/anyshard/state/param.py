"""One parameter of a sharded model: this rank's shard of it, and how it is read and written whole."""

from __future__ import annotations

import copy
import dataclasses
import functools
import weakref
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.plan.layout import BucketPlan, Slot
from anyshard.ranks.topology import Topology
from anyshard.state.local import LocalParameter, retire
from anyshard.tensors.storage import Split
from anyshard.versions.autograd import can_hold, outside_autograd
from anyshard.versions.subclasses import read_data, write_data, write_grad

#: The attribute by which a parameter, in any of its forms, leads to its `ShardedParam`.
PARAM = "_anyshard_param"


class Owner(Protocol):
    """The model's state, which must hear when user code reaches for a parameter."""

    topology: Topology

    def before_edit(self, param: ShardedParam) -> None: ...

    def finish_gradients(self) -> None: ...

    def gradient_for(self, param: ShardedParam, reader: FrameType) -> torch.Tensor | None: ...


def find_param(tensor: object) -> ShardedParam | None:
    return vars(tensor).get(PARAM) if issubclass(type(tensor), nn.Parameter) else None  # quicker than isinstance


def param_of(parameter: Any) -> ShardedParam:
    return parameter._anyshard_param  # type: ignore[no-any-return]


def refuse_change(name: str) -> ShardingError:
    return ShardingError(
        f"The parameter {name!r} was added, replaced or removed after wrapping, so it would not be sharded or "
        "averaged. Change the model and add adapters before wrapping, or in from_pretrained's `prepare`. Set values "
        "with load_state_dict(). For torch.func, pruning and the like, use a plain model that has loaded this one's "
        "state_dict()."
    )


class ShardedParam:
    def __init__(
        self, owner: Owner, layout: BucketPlan, slot: Slot, flat_shard: torch.Tensor, original: nn.Parameter
    ) -> None:
        self.owner, self.topology, self.layout = owner, owner.topology, layout
        self.slot, self.name, self.shape = slot, slot.name, slot.shape
        rank = self.topology.shard.rank
        #: The elements of the flattened parameter that this rank holds.
        self.start, self.stop = layout.span(slot, rank)
        self.is_split, self.is_global = layout.shard_size > 1, False
        first = slot.offset - (rank % layout.shard_size) * layout.range_length
        self.start_in_flat_shard = max(first + self.start, 0)
        self._home = flat_shard[self.start_in_flat_shard : max(first + self.stop, 0)].data
        #: Those elements. They lie in the flat shard, unless `local.data = ...` has pointed elsewhere.
        self.shard = self._home
        self._aliases: list[weakref.ref[torch.Tensor]] = []
        self._moved: weakref.WeakValueDictionary[int, torch.Tensor] | None = None
        self.trainable = original.requires_grad
        #: The shard as a parameter, which also holds the gradient's shard.
        self.local: Any = self._become_local(original)
        #: What `parameters()` gives: `local`, or a global parameter.
        self.parameter: Any = self.local
        #: What a unit computes with: a leaf on the gathered buffer, which has no memory while that is free.
        self.unsharded = self.stand_in(torch.empty(0, dtype=layout.compute_dtype, device=self.topology.device))
        #: Its value when a unit first reached for its `.data`. With global parameters only.
        self.before_edits: torch.Tensor | None = None
        self.unsharded_aliases: list[weakref.ref[torch.Tensor]] = []
        self._local_version = self.local._version

    @property
    def shown(self) -> Any:
        """The user's object, which `parameters()` gives."""
        return self.parameter

    @property
    def is_first_copy(self) -> bool:
        """Of the ranks that hold this shard, one writes it to files."""
        return self.topology.everyone.rank < self.layout.shard_size

    @functools.cached_property
    def split(self) -> Split:
        spans, topology = self.layout.spans(self.slot), self.topology
        return Split(self.slot.numel, spans, self.start, self.stop, topology, topology.shard.id)

    def shaped(self, elements: torch.Tensor) -> torch.Tensor:
        """This rank's elements in the shape of the local parameter."""
        trailing = [] if self.is_global else [1] * (len(self.shape) - 1)
        return elements.view((self.stop - self.start, *trailing) if self.is_split else self.shape)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's elements of a tensor of the parameter's shape."""
        return whole.reshape(-1)[self.start : self.stop]

    def gather(self, part: torch.Tensor | None = None) -> torch.Tensor:
        """The whole parameter, or the whole of a tensor that is split alike from each rank's `part`. On all ranks."""
        part, topology = (self.shard if part is None else part).detach(), self.topology
        with outside_autograd():
            if not self.is_split:
                return part.to(topology.device, copy=True).view(self.shape)
            whole = torch.empty(self.slot.numel, dtype=part.dtype, device=topology.device)
            whole[self.start : self.stop] = part.reshape(-1)
            for rank, start, stop in self.layout.spans(self.slot):
                topology.shard.broadcast(whole[start:stop], rank, topology.device)
            return whole.view(self.shape)

    def stand_in(self, data: torch.Tensor) -> nn.Parameter:
        """A plain parameter that carries the user's attributes, and leads back here."""
        parameter = nn.Parameter(data, self.local.requires_grad)
        vars(parameter).update(vars(self.parameter))
        return parameter

    def part_from_parameter(self) -> None:
        """The user's object is about to become global, so the shard needs a parameter of its own."""
        self.is_global = True
        self.local = nn.Parameter(self.shaped(self.shard).data, self.parameter.requires_grad)
        self._local_version = self.local._version

    def with_prefix(self, prefix: str) -> ShardedParam:
        """The same memory under the names that it has in a container, for checkpoints."""
        renamed = copy.copy(self)
        renamed.slot = dataclasses.replace(self.slot, names=tuple(prefix + name for name in self.slot.names))
        renamed.name = renamed.slot.name
        return renamed

    def gradient_for(self, reader: FrameType) -> torch.Tensor | None:
        return self.owner.gradient_for(self, reader)

    def set_gradient(self, gradient: torch.Tensor | None) -> None:
        self.owner.finish_gradients()
        write_grad(self.local, gradient)

    def _become_local(self, original: nn.Parameter) -> nn.Parameter:
        """The object stays the same where torch allows it, so that lists and optimizers that hold it stay right."""
        data, local = self.shaped(self.shard).data, original
        vars(original)[PARAM] = self
        original.grad = None
        if can_hold(original, data):
            original.data = data
        else:
            local = nn.Parameter(data, original.requires_grad)
            vars(local).update(vars(original))
            retire(original)
        local.__class__ = LocalParameter
        return local

    def sync_requires_grad(self) -> None:
        """Carry `requires_grad` between the local and the unsharded parameter, from whichever of them was switched."""
        local, whole = self.local, self.unsharded
        if local.requires_grad != whole.requires_grad:
            self.trainable = self.parameter.requires_grad = whole.requires_grad = not self.trainable

    def is_edited(self) -> bool:
        """Since the last gather."""
        return bool(self.local._version != self._local_version)

    def pass_on_version(self) -> None:
        """If the shard was edited, let autograd refuse a backward that saved the old values, as it does unsharded."""
        if self.is_edited():
            self._local_version = self.local._version
            torch.detach(self.unsharded).as_strided((0,), (1,)).zero_()

    def track_alias(self, alias: torch.Tensor) -> torch.Tensor:
        self.owner.before_edit(self)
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
        self.owner.before_edit(self)
        data = read_data(data).contiguous() if not self._comes_home(data) else home
        if data.data_ptr() == home.data_ptr():
            self.shard = self._home
        else:
            self._move_aliases()
            self.shard = data.view(-1)
        write_data(self.local, data)

    def _move_aliases(self) -> None:
        """The flat shard is about to hold other values, and one of these may be a backup of the weight."""
        aliases = [alias for each in self._aliases if (alias := each()) is not None]
        aliases = [alias for alias in aliases if alias.data_ptr() == self._home.data_ptr()]
        if aliases:
            copy = self.shaped(self._home.clone())
            for alias in aliases:
                alias.data = copy
            self._moved = weakref.WeakValueDictionary({id(alias): alias for alias in aliases})
        self._aliases = []

    def _comes_home(self, data: torch.Tensor) -> bool:
        """Putting such a backup back needs no second copy of the weight."""
        if self._moved is None or id(data) not in self._moved:
            return False
        self._home.copy_(data.reshape(-1))
        for alias in self._moved.values():
            alias.data = self.shaped(self._home)
            self._aliases.append(weakref.ref(alias))
        self._moved = None
        return True

    def refresh_flat_shard(self) -> None:
        if self.shard is not self._home:
            self._home.copy_(self.shard)
