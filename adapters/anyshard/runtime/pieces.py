"""One parameter at run time: this rank's piece of it, and the whole of it while it is gathered."""

from __future__ import annotations

import sys
import weakref
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.plan.layout import Slot
from anyshard.versions.autograd import can_hold
from anyshard.versions.optim import allow_foreach

if TYPE_CHECKING:
    from anyshard.runtime.bucket import Bucket

_GRAD: Any = torch.Tensor.grad
read_grad, write_grad = _GRAD.__get__, _GRAD.__set__
_DATA: Any = torch.Tensor.data
_WEIGHT = "_anyshard_weight"


class Piece(nn.Parameter):
    """What `parameters()` gives: a range of the flattened parameter, shaped (n, 1, ...) so that `ndim` survives."""

    _anyshard_weight: Weight

    @property
    def grad(self) -> torch.Tensor | None:
        weight = self._anyshard_weight
        return weight.bucket.engine.gradient_of(weight, sys._getframe(1))

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        self._anyshard_weight.bucket.engine.backward.complete_gradients()
        write_grad(self, gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> torch.Tensor:
        return self._anyshard_weight.lend(_DATA.__get__(self))

    @data.setter
    def data(self, data: torch.Tensor) -> None:
        self._anyshard_weight.assign(data)

    def detach(self) -> torch.Tensor:
        return self._anyshard_weight.lend(super().detach())

    def register_hook(self, hook: Any) -> NoReturn:
        raise refuse_hook(self._anyshard_weight.name)

    register_post_accumulate_grad_hook = register_hook

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise ShardingError(
            f"{self._anyshard_weight.name!r} belongs to a sharded model, which cannot be copied or pickled. Copy the "
            "module before wrapping it; to store weights use save() or state_dict()."
        )

    __deepcopy__ = __reduce_ex__


class _Retired(nn.Parameter):
    """A whole or meta-device parameter that has outlived its use. An optimizer that holds it would train nothing."""

    _anyshard_weight: Weight

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise ShardingError(
            f"This optimizer, or other code, holds a copy of {self._anyshard_weight.name!r} from before wrapping, from "
            "gathered() or from inside a method. It gets no gradient, and would train nothing. Call "
            "model.adopt(optimizer), or build it from model.parameters()."
        )


def retire(parameter: nn.Parameter) -> None:
    parameter.__class__ = _Retired


allow_foreach(Piece)


def refuse_hook(name: str) -> ShardingError:
    return ShardingError(
        f"A gradient hook on {name!r} would never see its gradient, which is sharded. Hook an activation, or edit "
        "the pieces' .grad after backward."
    )


def find_weight(tensor: object) -> Weight | None:
    """The weight that `tensor` is the piece, the whole or a former self of."""
    return vars(tensor).get(_WEIGHT) if isinstance(tensor, nn.Parameter) else None


def weight_of(piece: Any) -> Weight:
    return piece._anyshard_weight  # type: ignore[no-any-return]


class Weight:
    def __init__(self, bucket: Bucket, slot: Slot, original: nn.Parameter, rank: int) -> None:
        self.bucket, self.slot, self.name, self.shape = bucket, slot, slot.name, slot.shape
        self.start, self.stop = bucket.plan.span(slot, rank)
        self.is_split = bucket.plan.shard_size > 1
        first = (rank % bucket.plan.shard_size) * bucket.plan.range_length
        #: Where this rank's elements lie in the bucket's shard.
        self.in_shard = slice(max(slot.offset + self.start - first, 0), max(slot.offset + self.stop - first, 0))
        self._home = bucket.shard[self.in_shard].data
        #: The piece's elements. They lie in the shard, unless `piece.data = ...` has pointed it elsewhere.
        self.range = self._home
        self._lent: list[weakref.ref[torch.Tensor]] = []
        self._moved: weakref.WeakValueDictionary[int, torch.Tensor] | None = None
        self.trainable = original.requires_grad
        self.piece: Any = self._become_piece(original)
        #: A leaf on the gathered buffer, which has no memory while that is free.
        self.whole = self.stand_in(torch.empty(0, dtype=bucket.plan.compute_dtype, device=bucket.device))
        self._piece_version = self.piece._version
        self._layout = (self.piece.shape, self.piece.stride())

    def shaped(self, elements: torch.Tensor) -> torch.Tensor:
        """This rank's elements in the shape of the piece."""
        return elements.view((self.stop - self.start, *[1] * (len(self.shape) - 1)) if self.is_split else self.shape)

    def part_of(self, shard: torch.Tensor) -> torch.Tensor:
        """The piece's place in a contiguous tensor that is laid out as the bucket's shard."""
        return shard.as_strided(*self._layout, shard.storage_offset() + self.in_shard.start)

    def stand_in(self, data: torch.Tensor) -> nn.Parameter:
        """A plain parameter that carries the user's attributes, and leads back here."""
        parameter = nn.Parameter(data, self.piece.requires_grad)
        vars(parameter).update(vars(self.piece))
        return parameter

    def is_per_element(self, key: str, state: object) -> bool:
        return key != "step" and isinstance(state, torch.Tensor) and state.shape == self.piece.shape

    def cut_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """This rank's part of an optimizer's state for the whole parameter."""

        def cut(whole: torch.Tensor) -> torch.Tensor:
            return self.shaped(whole.reshape(-1)[self.start : self.stop].to(self.range.device, copy=True))

        return {
            key: cut(value)
            if key != "step" and isinstance(value, torch.Tensor) and value.shape == self.shape
            else value
            for key, value in state.items()
        }

    def _become_piece(self, original: nn.Parameter) -> nn.Parameter:
        """The object stays the same where torch allows it, so that lists and optimizers that hold it stay right."""
        data, piece = self.shaped(self.range).data, original
        vars(original)[_WEIGHT] = self
        original.grad = None
        if can_hold(original, data):
            original.data = data
        else:
            piece = nn.Parameter(data, original.requires_grad)
            vars(piece).update(vars(original))
            retire(original)
        piece.__class__ = Piece
        return piece

    def mirror(self) -> None:
        """Carry `requires_grad` between the piece and the whole, from whichever of them was switched."""
        piece, whole = self.piece, self.whole
        if piece.requires_grad != whole.requires_grad:
            self.trainable = piece.requires_grad = whole.requires_grad = not self.trainable

    def is_edited(self) -> bool:
        """Since the last gather."""
        return bool(self.piece._version != self._piece_version)

    def pass_on_version(self) -> None:
        """If the piece was edited, let autograd refuse a backward that saved the old values, as it does unsharded."""
        if self.is_edited():
            self._piece_version = self.piece._version
            self.whole.detach().as_strided((0,), (1,)).zero_()

    def lend(self, alias: torch.Tensor) -> torch.Tensor:
        self.bucket.expect_edit()
        self.bucket.engine.expect_piece_edits()
        self.bucket.engine.traffic.lanes.wait_for_uploads()
        if self.range is self._home:
            self._lent = [*(each for each in self._lent if each() is not None), weakref.ref(alias)]
        return alias

    def assign(self, data: torch.Tensor) -> None:
        """`piece.data = data`. As unsharded, the piece then shares that memory, and older aliases keep their values."""
        home = self.shaped(self._home)
        if (data.shape, data.dtype, data.device) != (home.shape, home.dtype, home.device):
            raise ShardingError(
                f"{self.name!r} was replaced by a {data.dtype} tensor of shape {tuple(data.shape)} on {data.device} "
                "after wrapping. Convert the module before wrapping it, or use the param_dtype and device options."
            )
        self.bucket.expect_edit()
        self.bucket.engine.expect_piece_edits()
        self.bucket.engine.traffic.lanes.wait_for_uploads()
        data = _DATA.__get__(data).contiguous() if not self._comes_home(data) else home
        if data.data_ptr() == home.data_ptr():
            self.range = self._home
        else:
            self._move_aliases()
            self.range = data.view(-1)
        _DATA.__set__(self.piece, data)

    def _move_aliases(self) -> None:
        """The shard is about to hold other values, and one of these may be a backup of the weight."""
        aliases = [alias for each in self._lent if (alias := each()) is not None]
        aliases = [alias for alias in aliases if alias.data_ptr() == self._home.data_ptr()]
        if aliases:
            copy = self.shaped(self._home.clone())
            for alias in aliases:
                alias.data = copy
            self._moved = weakref.WeakValueDictionary({id(alias): alias for alias in aliases})
        self._lent = []

    def _comes_home(self, data: torch.Tensor) -> bool:
        """Putting such a backup back needs no second copy of the weight."""
        if self._moved is None or id(data) not in self._moved:
            return False
        self._home.copy_(data.reshape(-1))
        for alias in self._moved.values():
            alias.data = self.shaped(self._home)
            self._lent.append(weakref.ref(alias))
        self._moved = None
        return True

    def refresh_shard(self) -> None:
        if self.range is not self._home:
            self._home.copy_(self.range)
