"""What other code has of a parameter from before the wrap: its memory, as a `state_dict()` does, its gradient, or a
graph that leads to it. They all stay true.
"""

from __future__ import annotations

import collections
import functools
import gc
import weakref
from collections.abc import Mapping

import torch

from anyshard.errors import ShardingError
from anyshard.state.global_weight import weight_of
from anyshard.state.param import ShardedParam
from anyshard.state.sharded import Former, ShardedState, state_of_param
from anyshard.state.slices import OneWayMirror
from anyshard.tensors.protocols import try_becoming_global
from anyshard.tensors.shared_memory import Mirror, bytes_reached, mirrors_in, overlap
from anyshard.tensors.tensor import GlobalView, Window
from anyshard.versions.autograd import after_backward
from anyshard.versions.storages import is_borrowed, is_resizable, storage_id, storage_of
from anyshard.versions.subclasses import is_held_by_torch, write_data, write_grad


@torch.no_grad()
def keep_earlier_aliases(sharded: ShardedState, leaves: Mapping[ShardedParam, torch.Tensor]) -> None:
    """Those that can, become global tensors. For any others a whole copy is kept in step.

    `leaves` are what the parameters have been to autograd so far.
    """
    former, sharded.former = sharded.former, {}
    shared = {}
    for param in _convert_aliases(former):
        old, storage = former[param].memory(), weight_of(param).storage
        if old is None:
            continue
        shared[param] = old
        if param.is_sliced:
            OneWayMirror(param, storage, old).follow()
        elif param.is_split:
            Mirror(storage, old.view(-1) if old.is_contiguous() else old, is_behind=True).follow()
        else:
            param.assign_with_aliases(old.copy_(param.local))
    for param, (_, gradient) in former.items():
        if param in leaves and leaves[param].requires_grad and is_held_by_torch(leaves[param]):
            _follow_graphs(param, leaves[param], shared.get(param))
        if gradient is not None:
            dense = gradient.to_dense() if gradient.is_sparse else gradient
            weight_of(param).start_with_gradient(dense.detach().to(param.shard.device, param.shard.dtype))


def _follow_graphs(param: ShardedParam, leaf: torch.Tensor, memory: torch.Tensor | None) -> None:
    """A view such as `weight.t()` gives its gradients to the old leaf, in every step that uses it."""
    if memory is not None:
        write_data(leaf, memory)
    hook = functools.partial(_pass_on_gradient, weakref.ref(param), weakref.ref(leaf), memory is not None)
    leaf.register_hook(hook)  # type: ignore[no-untyped-call]


def _pass_on_gradient(
    of_param: weakref.ref[ShardedParam], of_leaf: weakref.ref[torch.Tensor], has_value: bool, gradient: torch.Tensor
) -> torch.Tensor | None:
    param, leaf = of_param(), of_leaf()
    if param is None or gradient is None:
        return None
    if not has_value:
        raise ShardingError(
            f"This backward goes through a result that was computed from {param.name!r} before the model was "
            "wrapped. Compute it again."
        )
    if leaf is not None:
        after_backward(functools.partial(write_grad, leaf, None))
    hooked = weight_of(param).hooks.run_early(gradient)
    return state_of_param(param).scheduler.divert_gradient(param, gradient if hooked is None else hooked)


def _convert_aliases(former: Mapping[ShardedParam, Former]) -> list[ShardedParam]:
    """Returns the parameters that may have other aliases."""
    olds = {param: old for param, (revive, _) in former.items() if (old := revive()) is not None and old.numel()}
    tensors, left = _tensors_sharing(list(olds.values())) if olds else {}, []
    for param, old in olds.items():
        reach = bytes_reached(old)
        aliases = [each for each in tensors[storage_id(old)] if overlap(bytes_reached(each), reach)]
        # The whole copy stays anyway, and some of these may be the insides of another sharded model.
        if (
            param.outer is not None
            or is_borrowed(old)
            or mirrors_in(old)
            or any(isinstance(each, torch.nn.Parameter) for each in aliases)
        ):
            left.append(param)
            continue
        converted = [_try_converting(alias, old, param) for alias in aliases]
        # A larger storage, such as a mapped file, also lives on for what else lies in it.
        is_alone_in_storage = storage_of(old).nbytes() == old.numel() * old.element_size()
        if is_alone_in_storage or not all(converted):
            left.append(param)
    return left


def _tensors_sharing(olds: list[torch.Tensor]) -> dict[int, list[torch.Tensor]]:
    found: dict[int, list[torch.Tensor]] = collections.defaultdict(list)
    wanted, own = set(map(storage_id, olds)), set(map(id, olds))
    for each in gc.get_objects():
        if type(each) in (torch.Tensor, torch.nn.Parameter) and id(each) not in own:
            try:
                key = storage_id(each)
            except RuntimeError:  # it is sparse, say
                continue
            if key in wanted:
                found[key].append(each)
    return found


def _try_converting(alias: torch.Tensor, old: torch.Tensor, param: ShardedParam) -> bool:
    reach, room = bytes_reached(alias), bytes_reached(old)
    is_within = alias.dtype == old.dtype and room.start <= reach.start and reach.stop <= room.stop
    is_whole = (reach, alias.shape, alias.stride()) == (room, old.shape, old.stride())
    if type(alias) is not torch.Tensor or alias.requires_grad or not is_within or not (is_whole or old.is_contiguous()):
        return False
    if not is_resizable(storage_of(alias)):  # a NumPy array may depend on this very object
        return False
    window = None if is_whole else Window(alias.shape, alias.stride(), (reach.start - room.start) // old.element_size())
    own = param.parameter._anyshard_view  # type: ignore[attr-defined]
    view = GlobalView(own.cell, alias.shape, window, own.base)
    if not param.is_split:
        write_data(alias, view.of(param.shard))
        param.track_alias(alias)
        return True
    return try_becoming_global(alias, view)
