"""What a model's own code exchanges along an axis that cuts its weights. It shows whose losses reach a slice."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Callable

import torch

from anyshard.plan.outer import Line
from anyshard.versions import exchanges
from anyshard.versions.autograd import (
    can_have_gradient,
    functions_behind,
    may_be_in_custom_function,
    number_of_newest_node,
    running_node,
)

_SAMPLES = 16
#: Of a tensor's own size. Rounding stays far below.
_TOLERANCE = 0.1


def sketch(tensor: torch.Tensor) -> list[float]:
    """Its norm, and some of its values."""
    dense = tensor.detach().to_dense()
    flat = (dense.abs() if dense.is_complex() else dense).float().reshape(-1)
    return [flat.norm().item(), *flat[:: len(flat) // _SAMPLES + 1].tolist()]


def sketches_differ(first: list[float], second: list[float], floor: float = 0.0) -> bool:
    (norm, *ours), (other_norm, *theirs) = first, second
    if len(ours) != len(theirs) or abs(norm - other_norm) > _TOLERANCE * norm + floor:
        return True
    return math.dist(ours, theirs) > _TOLERANCE * math.hypot(*ours) + floor


@dataclasses.dataclass
class LineTraffic:
    """One rank's, in JSON values. To join is to sum or gather by hand, not by a `DTensor`."""

    ranks: Sequence[int]
    is_data: bool
    in_forward: bool = False
    joins_in_backward: bool = False
    #: Not within an autograd function that has joined in its forward too, as a synchronised norm does.
    joins_in_backward_alone: bool = False
    only_moves: bool = True
    #: Whether backward has sent gradients from rank to rank before it reached any cut weight.
    moves_first: bool = True
    #: Whether the first exchange of all was a gather, before any cut weight was used.
    opens_with_gather: bool = False
    #: Whether the forward has used no cut weight after its last exchange.
    ends_with_exchange: bool = False
    #: The kind of the forward's first exchange by hand, and a sketch of what this rank has sent.
    first_kind: str = ""
    first_sent: list[float] = dataclasses.field(default_factory=list)
    #: A cut weight that got its gradient before any exchange in backward, and so from this rank's loss alone.
    unshared: str = ""
    #: An autograd function that has joined in its forward, and exchanged nothing in its backward.
    one_way: str = ""


class TrafficLog:
    def __init__(self, line: Line, slice_uses: Callable[[], int]) -> None:
        self._slice_uses = slice_uses
        self._uses_at_start, self._uses_at_exchange = slice_uses(), -1
        self._line, self.traffic = line, LineTraffic(line.ranks, line.is_data)
        self._count, self._in_backward, self._has_moved = 0, False, False
        #: The numbers of the autograd functions that have joined.
        self._joining: set[int] = set()
        #: For those whose backward is running.
        self._count_before: dict[int, int] = {}
        #: The last node in whose backward there was an exchange, and how things stood before it.
        self._node: Any = None
        self._before_node = self._state()

    def _state(self) -> tuple[LineTraffic, bool, bool]:
        return dataclasses.replace(self.traffic), self._in_backward, self._has_moved

    def begin_forward(self) -> None:
        self.traffic.first_kind, self.traffic.first_sent = "", []

    def begin_backward(self, roots: Sequence[torch.Tensor]) -> None:
        if running_node() is None:
            self._in_backward = self._has_moved = False
            self._count_before.clear()
            self.traffic.ends_with_exchange = self._uses_at_exchange == self._slice_uses()
        elif running_node() is self._node:  # a reentrant checkpoint, whose exchanges so far have repeated a forward
            self.traffic, self._in_backward, self._has_moved = self._before_node
        self._node = None
        for number, node in functions_behind(roots) if self._joining else ():
            if number in self._joining:
                node.register_prehook(functools.partial(self._enter, number))
                node.register_hook(functools.partial(self._leave, number, node.name()))

    def _enter(self, number: int, *_: Any) -> None:
        self._count_before[number] = self._count

    def _leave(self, number: int, name: str, *_: Any) -> None:
        if self._count_before.pop(number, None) == self._count:
            self.traffic.one_way = name

    def note_exchange(self, exchange: exchanges.Exchange, in_backward: bool) -> None:
        """Integers and scalars are counts and losses, which either kind of model may share."""
        traffic, sent = self.traffic, exchange.sent
        if not set(self._line.ranks) <= exchange.ranks <= self._line.within:
            return
        is_scalar = len(sent) == 1 and sent[0].numel() == 1
        if is_scalar or not all(map(can_have_gradient, sent)):
            return
        if exchange.kind == exchanges.BROADCAST and not in_backward:  # it deals out a batch, or a buffer
            return
        if in_backward and running_node() is not self._node:
            self._node, self._before_node = running_node(), self._state()
        if not self._count:
            traffic.opens_with_gather = exchange.kind == exchanges.COPY and self._slice_uses() == self._uses_at_start
        self._count, self._uses_at_exchange = self._count + 1, self._slice_uses()
        traffic.only_moves &= exchange.kind == exchanges.MOVE
        self._in_backward |= in_backward
        traffic.in_forward |= not in_backward
        if not exchange.is_by_hand:
            return
        is_join, in_function = exchange.kind in (exchanges.COPY, exchanges.SUM), may_be_in_custom_function()
        if is_join and in_function:
            self._joining.add(number_of_newest_node())
        if in_backward:
            traffic.joins_in_backward |= is_join
            traffic.joins_in_backward_alone |= is_join and not self._count_before
            self._has_moved |= exchange.kind == exchanges.MOVE
            return
        is_statistic = is_join and not in_function and not any(each.requires_grad for each in sent)
        if sent and not traffic.first_kind and not is_statistic:
            traffic.first_kind = exchange.kind
            values = torch.cat([each.detach().to_dense().reshape(-1) for each in sent])
            traffic.first_sent = sketch(values - values.mean())  # or a large offset would make any two alike

    def note_gradient(self, name: str) -> None:
        self.traffic.moves_first &= self._has_moved
        if not self._in_backward and not self.traffic.unshared:
            self.traffic.unshared = name
