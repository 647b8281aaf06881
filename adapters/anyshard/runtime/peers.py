"""Under tensor parallelism several ranks get one batch, and so one gradient of each weight that is not cut.

If they do not, the mesh is wrong or the weight is cut by hand, and a mean would hide that. So it is checked, once.
"""

from __future__ import annotations

import math

import torch

from anyshard.errors import ShardingError
from anyshard.ranks.axes import values_of_peers
from anyshard.runtime.handle import Handle

_SAMPLES = 16
#: Of a gradient's own size, and of the largest in its flat parameter. Rounding stays far below both.
_TOLERANCE, _FLOOR = 0.1, 1e-3


def require_same_gradients(handle: Handle, flat: torch.Tensor) -> None:
    """On all ranks. The host waits for the device."""
    topology, gradients = handle.params[0].topology, []
    for slot in handle.layout.slots:
        gradient = flat.narrow(0, slot.offset, slot.numel)
        gradient = (gradient.abs() if gradient.is_complex() else gradient).float()
        gradients.append([gradient.norm().item(), *gradient[:: slot.numel // _SAMPLES + 1].tolist()])
    for first, firsts, rank, others in values_of_peers(topology.roll_call, topology.data, "backward()", gradients):
        largest = max(each[0] for each in firsts)
        for param, (norm, *ours), (other_norm, *theirs) in zip(handle.params, firsts, others):
            floor = _FLOOR * largest
            differs = abs(norm - other_norm) > _TOLERANCE * norm + floor
            if differs or math.dist(ours, theirs) > _TOLERANCE * math.hypot(*ours) + floor:
                raise ShardingError(
                    f"Ranks {first} and {rank} have different gradients of {param.name!r}, though by the mesh they "
                    "work on one batch. If they get different batches, as with experts, pass a mesh that has both. "
                    "Otherwise seed them alike, and make each weight that they cut or sum over a DTensor."
                )
