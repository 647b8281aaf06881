"""What a rank holds of the parameters that an optimizer trains, under names that no wrapper has a part in."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard.backends.wrapping import FlatModule
from anyshard.plan.names import WRAPPED
from anyshard.state import find_param, read_grad, state_of_param
from anyshard.tensors.whole import value_of
from anyshard.training.optimizers import members_of
from anyshard.verification.watching import outermost_modules, own_parameters
from anyshard.versions.stock_shards import FlatRange, flat_ranges, is_real_dtensor, rows_of

#: With those of DDP and fairscale. A model's own child of such a name loses it in all runs alike.
_WRAPPERS_PARTS = {*WRAPPED, "module", "_fpw_module"}


class Piece(NamedTuple):
    """`elements` are those of the flattened parameter or gradient from `start` on. They share its memory."""

    name: str
    numel: int
    start: int
    elements: torch.Tensor


class TrainedParameter(NamedTuple):
    """One parameter of the plain model."""

    name: str
    #: What optimizers get for it.
    holder: torch.Tensor
    #: Where it lies in that, if that is flat.
    flat: FlatRange | None = None

    def piece(self, of_gradient: bool) -> Piece | None:
        """None for no gradient."""
        if param := find_param(self.holder):
            if of_gradient:
                state_of_param(param).scheduler.finish_gradients()
            part = param.gradient_part() if of_gradient else param.shard
            if part is not None and param.split.order is not None:  # it is no range of the parameter
                return Piece(self.name, param.shape.numel(), 0, param.gather(part))
            return None if part is None else Piece(self.name, param.shape.numel(), param.start, part.detach())
        tensor = self.holder.grad if of_gradient else self.holder
        if tensor is None:
            return None
        if flat := self.flat:
            return Piece(self.name, flat.numel, flat.start, tensor.detach().view(-1)[flat.offset :][: flat.length])
        start, part = rows_of(tensor) if is_real_dtensor(tensor) else (0, value_of(tensor, "verify"))
        return Piece(self.name, tensor.numel(), start, part.detach().to_dense())

    @property
    def is_sharded_by_us(self) -> bool:
        return find_param(self.holder) is not None

    def has_gradient(self) -> bool:
        param = find_param(self.holder)
        return read_grad(param.local if param else self.holder) is not None


def _identity(holder: torch.Tensor) -> int:
    return id(find_param(holder) or holder)


def _sources_in(root: nn.Module) -> Iterator[TrainedParameter]:
    paths = {
        id(module): [part for part in path.split(".") if part and part not in _WRAPPERS_PARTS]
        for path, module in root.named_modules()
        if not isinstance(module, FlatModule)
    }
    seen = set()
    for module in root.modules():
        for each in flat_ranges(module):
            seen.add(id(each.holder))
            if id(each.module) in paths:
                yield TrainedParameter(".".join([*paths[id(each.module)], each.name]), each.holder, each)
    for module in root.modules():
        for name, holder in own_parameters(module).items() if id(module) in paths else ():
            if id(holder) not in seen:
                seen.add(id(holder))
                yield TrainedParameter(".".join([*paths[id(module)], name]), holder)


class Numbering:
    """All optimizers share one, since a generator and its critic may both have a '0.weight'."""

    def __init__(self) -> None:
        self._models: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._tensors: dict[int, int] = {}
        self._count = 0

    def of_model(self, root: nn.Module) -> int:
        """It keeps its number when it is wrapped."""
        while len(root._modules) == 1 and root._modules.keys() <= _WRAPPERS_PARTS:
            root = next(root.children())
        self._count += root not in self._models
        return self._models.setdefault(root, self._count)

    def of_tensor(self, tensor: torch.Tensor) -> int:
        return self._tensors.setdefault(id(tensor), len(self._tensors) + 1)


def sources_of(optimizer: Any, numbering: Numbering) -> list[TrainedParameter]:
    """If it steps on copies, as for mixed precision, those of the models that have gradients."""
    models = [(root, list(_sources_in(root))) for root in outermost_modules()]
    models.sort(key=lambda model: (-len({each.name for each in model[1]}), [each.name for each in model[1]]))
    found: dict[int, tuple[int, list[TrainedParameter]]] = {}
    for index, (_, sources) in enumerate(models):  # where two share a parameter, the larger names it
        for each in sources:
            owner, held = found.setdefault(_identity(each.holder), (index, []))
            if owner == index:
                held.append(each)
    members = members_of(optimizer)
    wanted = [key for key in map(_identity, members) if key in found]
    loose = [each for each in members if _identity(each) not in found]
    if not wanted:
        wanted = [key for key, (_, held) in found.items() if held[0].holder.requires_grad]
        trained = {found[key][0] for key in wanted if found[key][1][0].has_gradient()}
        wanted = [key for key in wanted if found[key][0] in trained]
        loose = [] if wanted else loose
    named: dict[str, TrainedParameter] = {}
    for index, held in map(found.__getitem__, wanted):
        number = numbering.of_model(models[index][0])
        suffix = f" of model {number}" if number > 1 else ""
        for each in held:
            named.setdefault(each.name + suffix, each._replace(name=each.name + suffix))
    return [
        *named.values(),
        *(TrainedParameter(f"tensor {numbering.of_tensor(each)} of no module", each) for each in loose),
    ]
