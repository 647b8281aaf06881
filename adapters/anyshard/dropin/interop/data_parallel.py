"""torch's `DistributedDataParallel` around a model with global parameters, which averages its gradients itself.

The object stays torch's own, with that release's forward, `no_sync` and buffer broadcasts. Its constructor runs on a
placeholder, and then we put in the real module and a reducer of ours.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from anyshard.errors import MissingMemberError, ShardingError
from anyshard.patching import Function, Patches, either
from anyshard.plan.ignored import ignored_names, is_ignored, listed_parameters
from anyshard.plan.packed import is_packed
from anyshard.ranks.topology import Team
from anyshard.state import ShardedState, find_param, parameters_of, sharded_states_among, sharded_states_in
from anyshard.tensors.bypasses import make_copies_plain
from anyshard.translate import ddp
from anyshard.versions.transforms import outside_compiler

SIGNATURE = inspect.signature(DistributedDataParallel.__init__)
_FOUND_SHARDED = "_anyshard_found_sharded"
_REDUCE_DTYPES = {
    default_hooks.allreduce_hook: torch.float32,
    default_hooks.fp16_compress_hook: torch.float16,
    default_hooks.bf16_compress_hook: torch.bfloat16,
}


class SyncingReducer:
    """Answers what torch's forward, and code such as Lightning's and mmcv's, asks of the real one."""

    def __init__(self, wrapper: DistributedDataParallel, model: Any = None) -> None:
        self._wrapper, self._model = weakref.ref(wrapper), model
        #: The number of backward passes at the last forward that asked for averaged gradients.
        self._asked_at: int | None = None

    def reduce_in(self, dtype: torch.dtype) -> None:
        if dtype != self._model._sharded.config.reduce_dtype:
            raise ShardingError(f"The model is sharded already. Drop the hook, and shard with reduce_dtype={dtype}.")

    @outside_compiler
    def _rebuild_buckets(self) -> bool:
        """Each forward that autograd records starts with this. As in torch, forward decides whether backward syncs."""
        self._start_forward()
        if self._model is not None:
            will_ask = self._wrapper().require_backward_grad_sync  # type: ignore[union-attr]
            self._model._is_syncing = will_ask or self._asked_at == self._model._backward_passes
        return False

    @outside_compiler
    def prepare_for_backward(self, outputs: object) -> None:
        if self._model is not None:
            self._asked_at, self._model._is_syncing = self._model._backward_passes, True

    def _set_static_graph(self) -> None:
        self._model._find_unused_parameters()  # a static graph may have some

    def _set_forward_pass_work_handle(self, count_of_ranks: Any, divides_by_all: bool) -> None:
        """Within `join()`."""
        count_of_ranks.wait()
        if count_of_ranks.result()[0].item() < dist.get_world_size(self._wrapper().process_group):  # type: ignore[union-attr]
            _refuse_uneven_inputs()

    def _start_forward(self) -> None:
        pass

    def _should_finalize_after_backward(self) -> bool:
        """The gradients are averaged by then, whoever was to finalize them."""
        return True

    def _do_nothing(self, *args: object) -> None:
        pass

    prepare_for_forward = _delay_all_reduce = _check_reducer_finalized = _do_nothing
    _set_manual_finalization_required = _finalize_backward_manual = _do_nothing

    def __getattr__(self, name: str) -> NoReturn:
        raise MissingMemberError("DistributedDataParallel's reducer", name)


def _refuse_uneven_inputs() -> NoReturn:
    raise ShardingError(
        "In join(), a rank has run out of inputs before the others. It holds a part of each weight, which only its own "
        "optimizer can update, so they cannot go on. Give all ranks as many batches, as DistributedSampler does."
    )


class _EvenInputs(JoinHook):
    def __init__(self, wrapper: Any) -> None:
        self._wrapper, wrapper._divide_by_initial_world_size = wrapper, True

    def main_hook(self) -> None:
        _refuse_uneven_inputs()

    def post_hook(self, is_last_joiner: bool) -> None:
        if self._wrapper.broadcast_buffers and self._wrapper.modules_buffers:
            self._wrapper._sync_module_buffers(dist.get_world_size(self._wrapper.process_group) - 1)


def _placeholder(module: nn.Module, left_alone: set[str], device: torch.device) -> nn.Module:
    """It has the module's buffers, which torch's constructor may broadcast."""
    placeholder = nn.Module()
    trains = any(parameter.requires_grad and not is_ignored(parameter) for parameter in module.parameters())
    placeholder.weight = nn.Parameter(torch.zeros(1, device=device), trains)
    for index, (name, buffer) in enumerate(module.named_buffers()):
        if name not in left_alone and buffer.device == device:
            placeholder.register_buffer(str(index), buffer)
    return placeholder


def arguments_by_name(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """Of torch's constructor, from `module` on."""
    return dict(list(SIGNATURE.bind(None, *args, **kwargs).arguments.items())[1:])


def start_wrapper(
    stock: Function, wrapper: Any, module: nn.Module, arguments: Mapping[str, Any], device: torch.device
) -> None:
    """All but its reducer."""
    left_alone = ignored_names(module)
    stock(wrapper, _placeholder(module, left_alone, device), **ddp.without_delays(arguments))
    wrapper.module, wrapper.parameters_to_ignore = module, left_alone
    wrapper._module_parameters = [parameter for parameter in module.parameters() if not is_ignored(parameter)]
    patch_methods()


def global_state_of(module: object) -> ShardedState | None:
    """If all that `module` trains is in whole models with global parameters, within it: the first that trains."""
    states = sharded_states_in(module)
    if not states or not isinstance(module, nn.Module):
        return None
    if any(find_param(each) for each in listed_parameters(module)):  # the wrapper is to leave the sharded ones alone
        return None
    members, trained = set(module.modules()), [each for each in parameters_of(module).values() if each.requires_grad]
    if any(each.config.exposes_shards or members.isdisjoint((each.root, each.front)) for each in states):
        return None
    if not all(find_param(each) or is_ignored(each) for each in trained):
        return None
    return (sharded_states_among(trained) or states)[0]


def wrap_sharded(stock: Function, wrapper: Any, sharded: ShardedState, *args: Any, **kwargs: Any) -> None:
    arguments = arguments_by_name(*args, **kwargs)
    module, options = arguments.pop("module"), ddp.options_for(arguments)
    start_wrapper(stock, wrapper, module, arguments, sharded.topology.device)
    ours, its = sharded.topology.data.ranks, Team.of(wrapper.process_group).ranks
    if ours != its:
        raise ShardingError(
            f"The model is sharded for ranks {ours}, and DistributedDataParallel is for ranks {its}. Give both the "
            "same process_group."
        )
    for frozen in parameters_of(module).values():
        if not (find_param(frozen) or is_ignored(frozen) or is_packed(frozen)):
            sharded.topology.data.broadcast(frozen.detach(), 0, sharded.topology.device)
    for each in sharded_states_in(module) if options["find_unused_parameters"] else ():
        each.front._find_unused_parameters()
    vars(wrapper).update({_FOUND_SHARDED: True}, reducer=SyncingReducer(wrapper, sharded.front))
    wrapper._assign_modules_buffers()


def _register_comm_hook(wrapper: Any, state: Any, hook: Any) -> None:
    if hook not in _REDUCE_DTYPES or state not in (None, wrapper.process_group):
        raise ShardingError(
            f"register_comm_hook got {getattr(hook, '__name__', hook)!r}, and a sharded model has no buckets to give "
            "it. allreduce_hook, fp16_compress_hook and bf16_compress_hook work, on the model's own process group."
        )
    wrapper.reducer.reduce_in(_REDUCE_DTYPES[hook])


def _register_builtin_comm_hook(wrapper: Any, kind: Any) -> None:
    wrapper.reducer.reduce_in(torch.float16 if kind.name == "FP16_COMPRESS" else torch.float32)


def _set_state(stock: Function, wrapper: Any, state: dict[str, Any]) -> None:
    """A copy gets torch's reducer, which needs plain parameters."""
    if state.pop(_FOUND_SHARDED, False):
        make_copies_plain(state["_modules"]["module"])
    stock(wrapper, state)


def _stream_weights(wrapper: Any) -> Function:
    """Any other wrapper lacks the attribute, as in torch."""
    states = sharded_states_in(wrapper.module)
    if len(states) != 1 or wrapper.module not in (states[0].root, states[0].front):
        raise AttributeError("stream_weights")
    return states[0].front.stream_weights  # type: ignore[no-any-return]


def _is_ours(wrapper: Any) -> bool:
    return isinstance(vars(wrapper).get("reducer"), SyncingReducer)


@functools.cache
def patch_methods() -> None:
    """These would hand our reducer to C++. They are changed in torch's class, so that `type(model)` stays."""
    patches = Patches()
    patches.wrap(DistributedDataParallel, "register_comm_hook", either(_is_ours, _register_comm_hook))
    patches.wrap(DistributedDataParallel, "_register_builtin_comm_hook", either(_is_ours, _register_builtin_comm_hook))
    patches.wrap(DistributedDataParallel, "join_hook", either(_is_ours, lambda wrapper, **_: _EvenInputs(wrapper)))
    patches.wrap(DistributedDataParallel, "__setstate__", _set_state)
    patches.set(DistributedDataParallel, "stream_weights", property(_stream_weights))
