"""By the mesh, a rank's *peers* work on its batch. If their inputs or gradients differ, a mean would hide that.

A first step may be unlike the rest, with dummy data, an overflow or adapters that are still zero. So they are compared
in passes 1, 2, 4, 8 and so on, in which the host waits for the device.
"""

from __future__ import annotations

import collections
import math

import torch

from anyshard import nested
from anyshard.errors import ShardingError
from anyshard.plan.outer import sources_of
from anyshard.plan.packed import inner_tensors, is_wrapper
from anyshard.ranks.axes import values_of_peers
from anyshard.runtime.handle import Handle
from anyshard.runtime.traffic import sketch, sketches_differ
from anyshard.state.sharded import ShardedState
from anyshard.tensors.expressions import checksum
from anyshard.tensors.tensor import GlobalTensor
from anyshard.versions.subclasses import as_plain_tensors, is_dtensor, local_of, once_arrived

CALL = "backward()"
PASS_BOTH = "If they get different batches, as with experts, pass a mesh that has both."
TRUST = "If the mesh is right, pass trust_mesh=True."
#: Of the largest gradient in a flat parameter. Rounding stays far below.
_FLOOR = 1e-3


def fingerprint(inputs: object, with_results: bool = True) -> str:
    """Of the tensors in a call's arguments, or empty. `with_results` counts those that come from `DTensor` weights."""
    found: list[str] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, GlobalTensor) and (with_results or not any(sources_of(tensor))):
            found.append(_fingerprint_of(tensor))
        return tensor

    nested.replace_in_place(inputs, note)
    return "".join(sorted(found))


def _fingerprint_of(tensor: torch.Tensor) -> str:
    if is_dtensor(tensor) and not all(each.is_replicate() for each in tensor.placements):  # type: ignore[attr-defined]
        return "cut"
    local = once_arrived(local_of(tensor))
    if is_wrapper(local):
        return "".join(_fingerprint_of(each.value) for each in inner_tensors(local))
    if local.is_meta or local.is_mkldnn or isinstance(local, GlobalTensor):
        return ""
    with as_plain_tensors():
        if local.is_nested:
            return "".join(map(_fingerprint_of, local.detach().unbind()))
        if local.layout == torch.strided:
            return str(checksum(local))
        sparse = local.detach().to_sparse().coalesce()
        return f"{checksum(sparse.indices())} {checksum(sparse.values())}"


def _is_due(earlier_passes: int) -> bool:
    return (earlier_passes + 1).bit_length() > earlier_passes.bit_length()


class GradientCheck:
    """For weights that are not cut. Their gradients differ too if the script has cut one by hand."""

    def __init__(self) -> None:
        self._reductions: collections.Counter[Handle] = collections.Counter()

    def before_reduction(self, handle: Handle, flat: torch.Tensor) -> None:
        """On all ranks."""
        if not handle.layout.slice_indices:
            if _is_due(self._reductions[handle]):
                _require_same_gradients(handle, flat)
            self._reductions[handle] += 1


def _require_same_gradients(handle: Handle, flat: torch.Tensor) -> None:
    topology = handle.params[0].topology
    gradients = [sketch(flat.narrow(0, slot.offset, slot.numel)) for slot in handle.layout.slots]
    for first, firsts, rank, others in values_of_peers(topology.roll_call, topology.data, CALL, gradients):
        if not math.isfinite(sum(each[0] for each in (*firsts, *others))):
            continue
        floor = _FLOOR * max(each[0] for each in firsts)
        for param, ours, theirs in zip(handle.params, firsts, others):
            if sketches_differ(ours, theirs, floor):
                raise ShardingError(
                    f"Ranks {first} and {rank} have different gradients of {param.name!r}, though by the mesh they "
                    f"work on one batch. {PASS_BOTH} Otherwise seed them alike, and make each weight that they cut "
                    "or sum over a DTensor."
                )


class InputCheck:
    """Equal gradients prove nothing where weights are cut: the sums along the tensor axis mix the peers' batches."""

    def __init__(self, sharded: ShardedState) -> None:
        self._topology, self._passes = sharded.topology, 0
        #: By method, since the last pass.
        self._inputs: dict[str, str] = {}

    def note_inputs(self, method: str, inputs: object) -> None:
        """At the start of a call that backward may follow."""
        if _is_due(self._passes):
            # A later call may get an earlier one's result, of which each peer has a part.
            found = fingerprint(inputs, with_results=not any(self._inputs.values()))
            self._inputs[method] = self._inputs.get(method, "") + found

    def finish(self, may_differ: bool) -> None:
        """On all ranks, after a backward that has averaged."""
        if _is_due(self._passes):
            own, self._inputs = self._inputs, {}
            found = values_of_peers(self._topology.roll_call, self._topology.data, CALL, own)
            if not all(inputs for *_, inputs in found):  # the forward came before the last pass
                return
            for first, firsts, rank, others in found:
                if first != rank and not may_differ:
                    _require_same_inputs(f"Ranks {first} and {rank}", firsts, others)
        self._passes += 1


def _require_same_inputs(ranks: str, ours: dict[str, str], theirs: dict[str, str]) -> None:
    shared = sorted(method for method in ours.keys() & theirs.keys() if ours[method] or theirs[method])
    if not shared:
        raise ShardingError(
            f"{ranks} work on one batch by the mesh, and their inputs have no tensor to check that by. {PASS_BOTH} "
            f"{TRUST}"
        )
    for method in shared:
        if ours[method] != theirs[method]:
            raise ShardingError(
                f"{ranks} have different inputs of {method}, though by the mesh they work on one batch. {PASS_BOTH} "
                "Under tensor parallelism, give the sampler and the seeds the data-parallel rank. If they are to "
                "differ, as slices of one batch or of a state do, pass trust_mesh=True."
            )
