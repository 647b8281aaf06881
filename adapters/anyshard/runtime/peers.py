"""The mesh says which ranks work on one batch. If that is wrong, a mean would hide it, so the first backward checks it.

The host waits for the device in both checks.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from anyshard import nested
from anyshard.errors import ShardingError
from anyshard.ranks.axes import values_of_peers
from anyshard.runtime.handle import Handle
from anyshard.state.param import ShardedParam
from anyshard.state.sharded import ShardedState
from anyshard.tensors.expressions import checksum
from anyshard.versions import counting
from anyshard.versions.one_thread import PASS_LISTENERS
from anyshard.versions.subclasses import as_plain_tensors, is_dtensor

_CALL = "backward()"
_SAMPLES = 16
#: Of a gradient's own size, and of the largest in its flat parameter. Rounding stays far below both.
_TOLERANCE, _FLOOR = 0.1, 1e-3
#: Of a loss.
_ROUNDING = 1e-5
_PASS_BOTH = "If they get different batches, as with experts, pass a mesh that has both."


def require_same_gradients(handle: Handle, flat: torch.Tensor) -> None:
    """On all ranks, for weights that are not cut. They differ too if one is cut by hand."""
    topology, gradients = handle.params[0].topology, []
    for slot in handle.layout.slots:
        gradient = flat.narrow(0, slot.offset, slot.numel)
        gradient = (gradient.abs() if gradient.is_complex() else gradient).float()
        gradients.append([gradient.norm().item(), *gradient[:: slot.numel // _SAMPLES + 1].tolist()])
    for first, firsts, rank, others in values_of_peers(topology.roll_call, topology.data, _CALL, gradients):
        largest = max(each[0] for each in firsts)
        for param, (norm, *ours), (other_norm, *theirs) in zip(handle.params, firsts, others):
            floor = _FLOOR * largest
            differs = abs(norm - other_norm) > _TOLERANCE * norm + floor
            if differs or math.dist(ours, theirs) > _TOLERANCE * math.hypot(*ours) + floor:
                raise ShardingError(
                    f"Ranks {first} and {rank} have different gradients of {param.name!r}, though by the mesh they "
                    f"work on one batch. {_PASS_BOTH} Otherwise seed them alike, and make each weight that they cut "
                    "or sum over a DTensor."
                )


class _Batch(NamedTuple):
    inputs: str
    #: None if it is one for all ranks, or no scalar.
    loss: float | None
    #: The ranks, if any, whose losses should have added to a slice's gradient, and cannot have.
    line: list[int]
    trains_uncut: bool

    def has_other_inputs(self, other: _Batch) -> bool:
        return self.inputs != other.inputs

    def has_other_loss(self, other: _Batch) -> bool:
        if self.loss is None or other.loss is None or not math.isfinite(self.loss + other.loss):
            return False
        return not math.isclose(self.loss, other.loss, rel_tol=_ROUNDING)


class BatchCheck:
    """For weights that are cut, whose gradients no two ranks can compare. It compares their inputs and losses."""

    def __init__(self, sharded: ShardedState) -> None:
        self._sharded = sharded
        self._inputs = ""
        self._loss: torch.Tensor | None = None
        #: The collectives begun before the pass, and ours since.
        self._not_the_models = 0
        #: One that is cut along ranks with different batches, and got its gradient before the model had a collective.
        self._unshared: ShardedParam | None = None
        self._hooks = [self._watch(each) for each in sharded.params if each.outer and each.outer.cut_data_line()]
        PASS_LISTENERS.add(self)

    def _watch(self, param: ShardedParam) -> torch.utils.hooks.RemovableHandle:
        def note(_: object) -> None:
            if self._unshared is None and _collectives_begun() == self._not_the_models:
                self._unshared = param

        with as_plain_tensors():
            hook = torch.Tensor.register_hook(param.unsharded.requires_grad_(), note)  # type: ignore[no-untyped-call]
            param.unsharded.requires_grad_(param.trainable)
        return hook  # type: ignore[no-any-return]

    def note_inputs(self, inputs: object) -> None:
        plain = (
            each for each in nested.tensors_in(inputs) if type(each) is torch.Tensor and each.layout == torch.strided
        )
        self._inputs = "".join(str(checksum(each)) for each in plain)

    def before_pass(self, roots: Sequence[torch.Tensor]) -> None:
        is_loss = len(roots) == 1 and isinstance(roots[0], torch.Tensor) and roots[0].numel() == 1
        self._loss = roots[0].detach() if is_loss else None
        self._not_the_models, self._unshared = _collectives_begun(), None

    @contextlib.contextmanager
    def not_counting(self) -> Iterator[None]:
        before = _collectives_begun()
        try:
            yield
        finally:
            self._not_the_models += _collectives_begun() - before

    def finish(self) -> None:
        """On all ranks, after a backward that has averaged."""
        topology, unshared, loss = self._sharded.topology, self._unshared, self._loss
        line = unshared.outer.cut_data_line() if unshared and unshared.outer and loss is not None else []
        trains_uncut = any(each.local.requires_grad and not each.is_sliced for each in self._sharded.params)
        own = _Batch(self._inputs, None if loss is None or is_dtensor(loss) else float(loss), line, trains_uncut)
        found = values_of_peers(topology.roll_call, topology.data, _CALL, own)
        reports = {rank: _Batch(*report) for _, _, rank, report in found}
        for first, _, rank, _ in found:
            report, firsts = reports[rank], reports[first]
            if report.line and not any(
                report.has_other_inputs(reports[other]) or report.has_other_loss(reports[other])
                for other in report.line
            ):
                raise ShardingError(
                    f"Ranks {report.line} have one loss, and the gradients of their slices come from it alone, as "
                    "under tensor parallelism. By the mesh they get different batches, so those would be too small. "
                    "Leave the tensor axis out, as in mesh=mesh['dp']."
                )
            differs = report.has_other_inputs(firsts) if report.inputs else report.has_other_loss(firsts)
            if differs and not report.trains_uncut:
                raise ShardingError(
                    f"Ranks {first} and {rank} have different inputs, though by the mesh they work on one batch. "
                    f"{_PASS_BOTH}"
                )
        PASS_LISTENERS.discard(self)
        for hook in self._hooks:
            hook.remove()


def _collectives_begun() -> int:
    return sum(counting.read_named().values())
