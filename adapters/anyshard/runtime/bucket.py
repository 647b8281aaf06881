"""One flat buffer at run time: its holder, its weights and their gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from anyshard.backends.protocol import Holder
from anyshard.plan.layout import BucketPlan
from anyshard.runtime.edits import Edits
from anyshard.runtime.pieces import Weight, read_grad, write_grad
from anyshard.versions import optim

if TYPE_CHECKING:
    from anyshard.runtime.engine import Engine


class Bucket:
    def __init__(
        self,
        engine: Engine,
        label: str,
        plan: BucketPlan,
        holder: Holder,
        reduce_dtype: torch.dtype,
        originals: Mapping[str, nn.Parameter],
    ) -> None:
        self.engine, self.label, self.plan, self.holder, self.reduce_dtype = engine, label, plan, holder, reduce_dtype
        self.index, self.device = len(engine.buckets), engine.topology.device
        self.shard = holder.shard.view(plan.dtype)
        #: Casting while the gradients are flattened saves the backend a copy.
        wide = torch.promote_types(plan.compute_dtype, reduce_dtype)
        self.gradient_dtype = wide if holder.takes_wide_gradients else plan.compute_dtype
        rank = engine.topology.shard.rank
        self.weights = [Weight(self, slot, originals[slot.name], rank) for slot in plan.slots]
        self.is_gathered = False
        #: The engine's epoch at the last gather. In a later one the shard may have changed.
        self.epoch = -1
        #: The calls that need it gathered.
        self.users: set[object] = set()
        #: Those of them that may edit its weights through `.data`.
        self.editors: set[object] = set()
        #: What to wait for while a gather is under way.
        self.ready: Any = None
        #: Whole gradients that wait for a reduction, and the weights that they came from.
        self.pending: torch.Tensor | None = None
        self.used: set[Weight] = set()
        self._flat: torch.Tensor | None = None
        self._edits = Edits((), (), is_transient=False)
        ends = [slot.offset for slot in plan.slots[1:]] + [plan.length]
        self._gaps = [end - slot.offset - slot.numel for slot, end in zip(plan.slots, ends)]

    @property
    def is_trainable(self) -> bool:
        return any(weight.trainable for weight in self.weights)

    def gather(self) -> None:
        for weight in self.weights:
            weight.refresh_shard()
        flat = self.holder.gather().view(self.plan.compute_dtype)
        if self._flat is None or self._flat.data_ptr() != flat.data_ptr():
            self._flat = flat
            views = [flat.narrow(0, slot.offset, slot.numel).view(slot.shape) for slot in self.plan.slots]
            for weight, view in zip(self.weights, views):
                weight.whole.data = view
            self._edits = Edits(self.weights, views, is_transient=flat.data_ptr() != self.shard.data_ptr())
        for weight in self.weights:
            weight.pass_on_version()
        self._edits.restart(is_watching=bool(self.editors))
        self.is_gathered = True

    def expect_edit(self) -> None:
        """What was fetched ahead of its use must be fetched again."""
        if not self.users:
            self.epoch = -1

    def free(self) -> None:
        if self.is_gathered:
            self.holder.free()
            self.is_gathered = False

    def contains(self, address: int) -> bool:
        flat = self._flat
        return flat is not None and 0 <= address - flat.data_ptr() < flat.numel() * flat.element_size()

    def add_editor(self, call: object) -> None:
        self.editors.add(call)
        self._edits.watch()

    def keep_edits(self) -> None:
        if self.is_gathered:
            self._edits.keep(goes_on_watching=bool(self.editors))

    def has_gradients(self) -> bool:
        return any(read_grad(weight.whole) is not None for weight in self.weights)

    def has_every_gradient(self) -> bool:
        return all(read_grad(weight.whole) is not None or not weight.trainable for weight in self.weights)

    def _flatten_gradients(self, buffer: torch.Tensor | None = None) -> torch.Tensor:
        parts = []
        zero = torch.zeros((), dtype=self.plan.compute_dtype, device=self.device)
        for weight, gap in zip(self.weights, self._gaps):
            gradient = read_grad(weight.whole)
            write_grad(weight.whole, None)
            if gradient is None:
                gap += weight.slot.numel
            else:
                self.used.add(weight)
                parts.append((gradient.to_dense() if gradient.is_sparse else gradient).reshape(-1))
            if gap:
                parts.append(zero.expand(gap))
        if len(parts) == 1 and (buffer is None or not buffer.is_cuda):  # on a GPU it must lie in the buffer's pool
            return parts[0].detach().contiguous()  # type: ignore[no-any-return]
        return torch.cat(parts) if buffer is None else optim.concatenate(parts, buffer)

    def set_aside(self) -> None:
        """Add the new gradients to those that wait, in the reduce dtype."""
        flat = self._flatten_gradients()
        self.pending = flat.to(self.reduce_dtype) if self.pending is None else self.pending.add_(flat)

    def add_pending(self, weight: Weight, gradient: torch.Tensor) -> None:
        if self.pending is None:
            self.pending = torch.zeros(self.plan.length, dtype=self.reduce_dtype, device=self.device)
        self.pending.narrow(0, weight.slot.offset, weight.slot.numel).add_(gradient.reshape(-1).to(self.device))
        self.used.add(weight)

    def take_gradients(self, buffer: torch.Tensor | None, is_mine: bool) -> tuple[list[torch.Tensor], set[Weight]]:
        """All local gradients as one flat tensor, in a list for `Holder.reduce` to pop. Zeros, for others' sake."""
        if not is_mine:
            empty = torch.empty(self.plan.length, dtype=self.gradient_dtype, device=self.device)
            return [(empty if buffer is None else buffer).zero_()], set()
        flat = self._flatten_gradients(buffer)
        if self.pending is not None:
            total, self.pending = self.pending.add_(flat), None
            flat = total.to(self.gradient_dtype) if buffer is None or not buffer.is_cuda else buffer.copy_(total)
        used, self.used = self.used, set()
        return [flat], used

    def deliver(self, reduced: torch.Tensor, receivers: Sequence[Weight]) -> None:
        for weight in receivers:
            gradient, earlier = weight.part_of(reduced), read_grad(weight.piece)
            if earlier is None:
                write_grad(weight.piece, gradient.data)
            else:
                earlier.add_(gradient)
