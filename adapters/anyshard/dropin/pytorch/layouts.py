"""Where stock `fully_shard` would have put a parameter's elements. The script sees that, whatever a rank holds."""

from __future__ import annotations

import math
from typing import Any

import torch

from anyshard.plan.outer import Outer, slicing_of
from anyshard.slicing import Slicing
from anyshard.tensors.storage import Split
from anyshard.tensors.tensor import VIEW
from anyshard.versions import dtensors, fsdp2

_LAYOUT = "_dropin_layout"


class Layout:
    def __init__(self, data_mesh: Any, placement: Any = None, outer: Outer | None = None, shape: Any = None) -> None:
        """`placement` is that along the last axis of `data_mesh`. With no `shape`, it suits any tensor."""
        package = fsdp2.dtensors()
        self.data_mesh, self.shape = data_mesh, shape
        own = [*[package.Replicate()] * (data_mesh.ndim - 1), placement or package.Shard(0)]
        #: In the order in which they cut.
        self._axes = [*([(outer.mesh, outer.placements)] if outer else []), (data_mesh, own)]
        self.mesh, self.placements = data_mesh, tuple(own)
        if outer is not None:
            count = len(outer.slicing.parts[own[-1].dim])
            last = dtensors.strided_shard(own[-1].dim, count) if count > 1 else own[-1]
            self.mesh, self.placements = dtensors.joined(data_mesh, outer.mesh), (*own[:-1], last, *outer.placements)
        #: The mesh's axes along which ranks have different elements.
        self.cutting = [axis for axis, each in enumerate(self.placements) if not each.is_replicate()]
        self.count = math.prod(map(self.mesh.size, self.cutting))

    def slicing(self, shape: torch.Size) -> tuple[Slicing, int]:
        return slicing_of(shape, *self._axes)

    def give_to(self, split: Split) -> None:
        """All that is derived from a parameter has its very `Split`."""
        vars(split)[_LAYOUT] = self


def layout_of(tensor: torch.Tensor) -> Layout | None:
    """None unless it passes for a DTensor."""
    view = vars(tensor).get(VIEW)
    if view is None or not view.shape:
        return None
    layout: Layout | None = vars(view.cell.storage.split).get(_LAYOUT)
    return layout if layout is None or layout.shape == view.shape else Layout(layout.data_mesh)
