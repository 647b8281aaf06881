"""No two ranks can compare the gradient of a slice, which a wrong mesh scales. So the first backward looks for signs.

That gradient is the sum over the ranks' losses, as with experts, or that of their one loss, as under tensor
parallelism. Their inputs, their losses and what they exchange tell which. The host waits for the device meanwhile.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from anyshard.errors import ShardingError
from anyshard.plan.outer import Line
from anyshard.ranks.axes import values_of_peers
from anyshard.runtime.peers import CALL, PASS_BOTH, TRUST, fingerprint
from anyshard.runtime.traffic import LineTraffic, TrafficLog, sketch, sketches_differ
from anyshard.state.param import ShardedParam
from anyshard.state.sharded import ShardedState
from anyshard.versions import exchanges, saved_tensors
from anyshard.versions.autograd import can_have_gradient, is_backward_running
from anyshard.versions.one_thread import PASS_LISTENERS
from anyshard.versions.subclasses import hook_leaf, is_dtensor

#: Of a loss.
_ROUNDING = 1e-5
_TRAINS = operator.attrgetter("local.requires_grad")


class _FirstStep(NamedTuple):
    #: Empty if they have no tensor to compare.
    inputs: str
    #: None if it is one for all ranks.
    loss: float | None
    #: Backward has begun at an activation, as in a pipeline's earlier stages.
    is_midway: bool
    #: Of the slices' gradients. No mesh changes one of zero, or one that has overflowed.
    largest: float
    lines: list[LineTraffic]

    def has_other_loss(self, other: _FirstStep) -> bool:
        if self.loss is None or other.loss is None or not math.isfinite(self.loss + other.loss):
            return False
        return not math.isclose(self.loss, other.loss, rel_tol=_ROUNDING)


class SliceCheck:
    def __init__(self, sharded: ShardedState) -> None:
        self._sharded = sharded
        self._cut = [each for each in sharded.params if each.is_sliced]
        self._is_first, self._has_passed = True, False
        #: Whether each of the peers is given a part of their batch, such as half of each sequence.
        self.peers_have_parts = False
        self._inputs = ""
        self._roots: list[torch.Tensor] = []
        self._largest, self._had_hooks = 0.0, False
        self._logs: dict[Line, TrafficLog] = {}
        self._hooks = [
            hook_leaf(each.unsharded, functools.partial(self._note_gradient, each))
            for each in self._cut
            if can_have_gradient(each.shard)
        ]
        PASS_LISTENERS.add(self)

    @property
    def _is_watching(self) -> bool:
        return self._is_first or (not self._has_passed and any(map(_TRAINS, self._cut)))

    def note_inputs(self, inputs: object) -> None:
        """At the start of a forward that backward may follow."""
        if not self._is_watching:
            return
        self._inputs = fingerprint(inputs)
        if not self._logs:
            lines = (line for each in self._cut if each.outer for line in each.outer.cut_lines)
            self._logs = {line: TrafficLog(line, lambda: self._sharded.slice_uses) for line in lines}
            exchanges.listen(self)
        for log in self._logs.values():
            log.begin_forward()

    def before_pass(self, roots: Sequence[Any]) -> None:
        if not self._is_watching:
            return
        tensors = [each for each in roots if isinstance(each, torch.Tensor)]
        if not is_backward_running():  # a reentrant checkpoint has a pass of its own
            self._roots = [each.detach() for each in tensors if not is_dtensor(each)]
            self._had_hooks = _has_hooks()
        for log in self._logs.values():
            log.begin_backward(tensors)

    def note_exchange(self, exchange: exchanges.Exchange) -> None:
        in_backward = is_backward_running() and not self._is_recomputing()
        for log in self._logs.values():
            log.note_exchange(exchange, in_backward)

    def _is_recomputing(self) -> bool:
        """A checkpoint repeats a forward with grad mode on, and unless it is reentrant, under hooks of its own."""
        return self._sharded.scheduler.is_busy or torch.is_grad_enabled() or (_has_hooks() and not self._had_hooks)

    def _note_gradient(self, param: ShardedParam, gradient: torch.Tensor | None) -> None:
        if gradient is not None and self._logs and param.outer is not None:
            norm = sketch(gradient)[0]
            self._largest = max(self._largest, norm if math.isfinite(norm) else math.inf)
            for line in param.outer.cut_lines if norm else ():
                self._logs[line].note_gradient(param.name)

    def finish(self) -> None:
        """On all ranks, after a backward that has averaged."""
        if not self._is_watching:
            return
        self._is_first = False
        exchanges.stop_listening(self)
        topology = self._sharded.topology
        loss = sum(each.real.sum(dtype=torch.float32).item() for each in self._roots) if self._roots else None
        lines = [dataclasses.astuple(log.traffic) for log in self._logs.values()]
        own = (self._inputs, loss, any(each.numel() != 1 for each in self._roots), self._largest, lines)
        self._roots, self._largest, self._logs = [], 0.0, {}
        found = values_of_peers(topology.roll_call, topology.data, CALL, own)
        reports = {
            rank: _FirstStep._make([*others, [LineTraffic(*line) for line in sent]])
            for _, _, rank, (*others, sent) in found
        }
        self.peers_have_parts = all(_has_a_part(reports[rank], reports[first]) for first, _, rank, _ in found)
        if not 0 < max(each.largest for each in reports.values()) < math.inf:
            return
        _judge(reports, {rank: first for first, _, rank, _ in found})
        self._has_passed = True
        PASS_LISTENERS.discard(self)
        for hook in self._hooks:
            hook.remove()


def _has_hooks() -> bool:
    return saved_tensors.are_hooks_allowed() and saved_tensors.has_hooks()


def _has_a_part(report: _FirstStep, peer: _FirstStep) -> bool:
    """The peers put their inputs together before they use a slice, and come to one loss."""
    lines = [each for each in report.lines if not each.is_data]
    one_loss = report.is_midway or not report.has_other_loss(peer)
    return bool(lines) and all(
        each.opens_with_gather and (each.one_way or (one_loss and not each.joins_in_backward)) for each in lines
    )


def _judge(reports: dict[int, _FirstStep], batches: dict[int, int]) -> None:
    """`batches` has, for each rank, the first that gets the same one by the mesh."""
    lines: dict[tuple[int, tuple[int, ...]], list[tuple[_FirstStep, LineTraffic]]] = {}
    for rank, report in reports.items():
        for index, traffic in enumerate(report.lines):
            ranks = (each for each in traffic.ranks if traffic.is_data or batches[each] == batches[rank])
            lines.setdefault((index, tuple(ranks)), []).append((report, traffic))
    for (_, members), found in lines.items():
        is_data = found[0][1].is_data
        if is_data and (sign := _sign_of_one_loss(found)):
            raise ShardingError(
                f"Ranks {list(members)} seem to have one loss, as under tensor parallelism: {sign}. By the mesh they "
                "get different batches, so the gradients of their slices would be too small. Leave the tensor axis "
                f"out, as in mesh=mesh['dp']. {TRUST}"
            )
        if not is_data and len(found) > 1 and (sign := _sign_of_own_losses(found)):
            raise ShardingError(
                f"Ranks {list(members)} seem to have a loss each: {sign}. By the mesh they work on one batch, so the "
                f"gradients of their slices would be too large. {PASS_BOTH} {TRUST}"
            )


def _sign_of_one_loss(line: list[tuple[_FirstStep, LineTraffic]]) -> str | None:
    first, traffic = line[0]
    one_input = all(report.inputs == first.inputs for report, _ in line)
    one_loss = not any(report.has_other_loss(first) for report, _ in line)
    if traffic.one_way:
        return f"they sum or gather in forward, and {traffic.one_way} exchanges nothing"
    # With different inputs and no exchange at all, each rank plainly trains its own slice.
    if all(each.unshared for _, each in line) and (one_input or traffic.in_forward):
        return f"backward reaches {traffic.unshared!r} before they exchange a gradient"
    # Beside experts, a function that joins both ways is a norm or a loss over all the ranks' batches.
    joins = traffic.joins_in_backward_alone or (traffic.joins_in_backward and not traffic.moves_first)
    inputs = "their inputs are equal" if first.inputs else "their inputs have no tensor to compare"
    if (one_input or one_loss) and joins:
        return f"{inputs if one_input else 'their losses are equal'}, and backward sums or gathers by hand"
    if one_input and one_loss and traffic.first_kind and not _send_alike(line):
        return f"{inputs}, and their losses are equal, but each sends other tokens"
    return None


def _sign_of_own_losses(line: list[tuple[_FirstStep, LineTraffic]]) -> str | None:
    first, traffic = line[0]
    losses_differ = any(report.has_other_loss(first) for report, _ in line)
    if losses_differ and traffic.ends_with_exchange and traffic.unshared and not traffic.first_kind:
        return "they have one result, and yet their losses differ, as with targets or dropout that are seeded by rank"
    if traffic.first_kind not in (exchanges.MOVE, exchanges.COPY):
        return None
    if traffic.first_sent[0] and _send_alike(line):
        return "each sends the same tokens"
    if traffic.only_moves:
        return "they send each other tokens, and never sum or gather the results"
    moves = traffic.first_kind == exchanges.MOVE and not traffic.joins_in_backward
    if moves and losses_differ:
        return "they send each other tokens, and their losses differ"
    return None


def _send_alike(line: list[tuple[_FirstStep, LineTraffic]]) -> bool:
    first = line[0][1]
    return all(
        each.first_kind == first.first_kind and not sketches_differ(first.first_sent, each.first_sent)
        for _, each in line
    )
