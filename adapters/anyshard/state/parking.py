"""`model.to("cpu")` and back. A rank moves its own shards and gradients, and needs no other rank for that."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.plan import packed
from anyshard.plan.ignored import FOLLOWS_FSDP
from anyshard.ranks.signals import SIGNALS
from anyshard.state.global_weight import weight_of
from anyshard.state.packed import packed_modules, param_behind
from anyshard.state.param import find_param
from anyshard.state.sharded import FlatGroup, ShardedState
from anyshard.tensors.tensor import GlobalTensor, show_device
from anyshard.versions.autograd import is_backward_running, outside_autograd
from anyshard.versions.storages import count_users, storage_id, storage_of
from anyshard.versions.subclasses import read_data, write_data

Convert = Callable[[torch.Tensor], torch.Tensor]


class Parking:
    def __init__(self, sharded: ShardedState) -> None:
        """Once the backends have made their views of the shards."""
        self._sharded = sharded
        #: How many tensors of ours and the backend's lie in each flat shard. Memory that others have too is not freed.
        self._users = {group: _count_untracked(group) for group in sharded.groups}
        #: The shards on the host, each with its bytes on the device and its other users there.
        self._parked: dict[FlatGroup, tuple[torch.Tensor, int, int]] = {}
        root = sharded.root
        if not sharded.config.exposes_shards and FOLLOWS_FSDP not in vars(root):  # wrappers reach the module by this
            vars(root)["_apply"] = _Applying(self, root)

    def changes_only_the_place(self, convert: Convert) -> bool:
        return self._target(convert)[1] is None

    def _target(self, convert: Convert) -> tuple[torch.device, str | None]:
        """Where `convert` puts the weights, and what it asks for that cannot be done."""
        sharded, device = self._sharded, self._sharded.topology.device
        now = target = torch.device("cpu") if sharded.is_parked else device
        places = (device,) if sharded.config.exposes_shards else (device, torch.device("cpu"))
        for dtype in {bucket.dtype for bucket in sharded.plan.buckets() if bucket.slots[0].packs is None} or {
            torch.uint8
        }:
            result = convert(torch.empty(0, dtype=dtype, device=now))
            target = result.device
            if result.dtype != dtype or target not in places:
                return target, f"as {dtype} on {device}, and cannot change to {result.dtype} on {target}"
        return target, None

    def apply(self, convert: Convert, always_to_others: bool = False) -> None:
        """`to`, `cuda`, `half` and the like. Buffers follow if the weights move, or `always_to_others`."""
        sharded = self._sharded
        target, problem = self._target(convert)
        if problem is not None:
            raise ShardingError(
                f"The model is sharded {problem}. Convert the module before wrapping, or use the param_dtype and "
                "device options."
            )
        moves = sharded.is_parked == (target == sharded.topology.device)
        if moves:
            self._move(target)
        if moves or always_to_others:
            _apply_to_others(sharded.root, convert)

    def _move(self, target: torch.device) -> None:
        sharded = self._sharded
        sharded.refuse_while_summoned("Moving the model")
        if sharded.scheduler.is_busy or is_backward_running():
            raise ShardingError("A sharded model cannot be moved during its forward or backward.")
        with SIGNALS, outside_autograd():
            sharded.settle()
            sharded.scheduler.finish_gradients()
            sharded.scheduler.reshard_all()
            for param in sharded.params:
                weight_of(param).before_move()
            sharded.is_parked = target != sharded.topology.device
            for group in () if sharded.config.offload else sharded.groups:
                (self._park if sharded.is_parked else self._bring_back)(group)
            for _, module in packed_modules(sharded.root):
                for scale in packed.scales_of(module).values():
                    write_data(scale, read_data(scale).to(target))
                for each in (
                    each for owner in (module, *packed.packed_in(module).values()) for each in _payloads(owner)
                ):
                    show_device(each)

    def _park(self, group: FlatGroup) -> None:
        for param in group.params:
            param.leave_memory()
        others, storage = count_users(storage_id(group.shard)) - self._users[group], storage_of(group.shard)
        host = torch.empty_like(group.shard, device="cpu", pin_memory=True).copy_(group.shard)
        self._parked[group] = host, storage.nbytes(), max(others, 0)
        _point_at(group, host)
        if others <= 0:
            storage.resize_(0)

    def _bring_back(self, group: FlatGroup) -> None:
        for param in group.params:
            param.leave_memory()
        host, size, others = self._parked[group]
        if not others:
            storage_of(group.shard).resize_(size)
        _point_at(group, group.shard.copy_(host))
        del self._parked[group]
        self._users[group] = count_users(storage_id(group.shard)) - others


def _count_untracked(group: FlatGroup) -> int:
    return count_users(storage_id(group.shard)) - sum(param.count_aliases() for param in group.params)


def _point_at(group: FlatGroup, flat_shard: torch.Tensor) -> None:
    for param in group.params:
        param.move_into(flat_shard)
        weight_of(param).follow_move()


def _payloads(owner: Any) -> list[GlobalTensor]:
    values = (owner, *(each.value for each in packed.attributes_of(owner)))
    return [each for each in values if isinstance(each, GlobalTensor) and param_behind(each) is not None]


def _apply_to_others(root: nn.Module, convert: Convert) -> None:
    """Buffers, ignored parameters, and whatever the modules' own `_apply` moves."""
    ours = {id(each.grad) for each in root.parameters() if find_param(each)}

    def convert_other(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if find_param(tensor) or packed.is_packed(tensor) or id(tensor) in ours else convert(tensor)

    if FOLLOWS_FSDP not in vars(root):
        type(root)._apply(root, convert_other)  # type: ignore[no-untyped-call]
        return
    for module in root.modules():  # whose `_apply` would come back here
        nn.Module._apply(module, convert_other, recurse=False)  # type: ignore[no-untyped-call]


class _Applying:
    """The root's `_apply`. A copy of the module gets its plain one."""

    def __init__(self, parking: Parking, root: nn.Module) -> None:
        self._parking, self._root = parking, root

    def __call__(self, convert: Convert, recurse: bool = True) -> nn.Module:
        self._parking.apply(convert, always_to_others=True)
        return self._root

    def __reduce__(self) -> Any:
        return getattr, (self._root, "_apply")
