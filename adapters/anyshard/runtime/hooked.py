"""The handle of a weight with FSDP2's gather hooks. Its module gets what the hooks make, and its leaf has no values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

import torch

from anyshard.backends.hooked import HookedHolder
from anyshard.errors import ShardingError
from anyshard.plan.packed import is_wrapper
from anyshard.runtime.handle import Handle, Residence
from anyshard.state.gather_hooks import in_graph
from anyshard.state.param import ShardedParam
from anyshard.tensors.whole import value_of
from anyshard.versions.storages import storage_id, storage_of


class HookedHandle(Handle):
    holder: HookedHolder

    @property
    def keys(self) -> list[int]:
        return [storage_id(each) for each in self.holder.memory if not is_wrapper(each)]

    def look_up(self, param: ShardedParam) -> torch.Tensor:
        """The hooks need all ranks. One that is alone, or has edited the weight since, computes as under DDP."""
        whole = self.holder.whole
        if whole is None or param in self.outdated:
            whole = param.hooks.wrap(value_of(param.parameter, "A forward").to(self.device, self.layout.compute_dtype))
        return in_graph(param.unsharded, whole)

    def fetch(self) -> None:
        self.move_to(Residence.FETCHED)
        self._show(self.holder.blank)

    def catch_up(self, params: Sequence[ShardedParam]) -> None:
        """`look_up` does."""

    def reshard(self) -> None:
        self.holder.free()
        self.move_to(Residence.SHARDED)

    def without_memory(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """For autograd to save. It gives that tensor again, over a later gather."""
        if is_wrapper(tensor):
            names, context = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
            inner = {name: self.without_memory(getattr(tensor, name)) for name in names}
            rebuild, form = type(tensor).__tensor_unflatten__, (tensor.shape, tensor.stride())  # type: ignore[attr-defined]
            return lambda: rebuild({name: each() for name, each in inner.items()}, context, *form)  # type: ignore[no-any-return]
        keys = [None if is_wrapper(each) else storage_id(each) for each in self.holder.memory]
        if storage_id(tensor) not in keys:
            return tensor.detach().detach
        place, blank = keys.index(storage_id(tensor)), tensor.new_empty(0)
        window = tensor.storage_offset(), tensor.shape, tensor.stride()
        return lambda: blank.new_empty(0).set_(storage_of(self._memory()[place]), *window)

    def _memory(self) -> list[torch.Tensor]:
        if not self.holder.memory:
            raise ShardingError(
                f"{self.params[0].name!r} has gather hooks, which need all ranks, and only this one asks for what "
                "autograd has saved of it. Run each backward on all ranks that ran its forward."
            )
        return self.holder.memory
