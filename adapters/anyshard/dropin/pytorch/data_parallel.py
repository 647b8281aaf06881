"""torch's `DistributedDataParallel` around a sharded module.

The object stays torch's own, with that release's forward, `no_sync` and buffer broadcasts. Its constructor runs on a
placeholder, and then we put in the real module and a reducer of ours.
"""

from __future__ import annotations

import abc
import functools
import gc
import inspect
import weakref
from collections.abc import Mapping
from typing import Any, Callable, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel as TorchDataParallel

from anyshard.config import ShardConfig
from anyshard.dropin.pytorch.installation import Installation, LikeItsBase, either, is_a_backends, split_keywords
from anyshard.dropin.sharding import Sharding, sharding_of
from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.plan.build import ignore, is_ignored
from anyshard.ranks import topology
from anyshard.state import sharded_states_in
from anyshard.tensors.doors import make_copies_plain
from anyshard.translate import ddp
from anyshard.versions.subclasses import can_swap
from anyshard.versions.transforms import outside_compiler

_OPTIONS, _WRAPPER = "_anyshard_options", "_ddp_wrapper"
_SIGNATURE = inspect.signature(TorchDataParallel.__init__)
_REDUCE_DTYPES = {
    default_hooks.allreduce_hook: torch.float32,
    default_hooks.fp16_compress_hook: torch.float16,
    default_hooks.bf16_compress_hook: torch.bfloat16,
}


class Reducer:
    """Answers what torch's forward, and code such as Lightning's and mmcv's, asks of the real one."""

    def __init__(self, wrapper: TorchDataParallel) -> None:
        self._wrapper, self._module, self._options = weakref.ref(wrapper), wrapper.module, vars(wrapper)[_OPTIONS]
        self._sharding: Sharding | None = None
        #: The number of backward passes at the last forward that asked for averaged gradients.
        self._asked_at: int | None = None

    def shard(self, **options: Any) -> None:
        """Also a module that an earlier wrapper has sharded, since trainers wrap it anew for each run."""
        self._options.update(options)
        wrapper: Any = self._wrapper()
        earlier = [each for each in map(sharding_of, sharded_states_in(self._module)) if each and self._may_take(each)]
        parked = {parameter: param for each in earlier for parameter, param in each.undo().items()}
        config = ShardConfig(**{**self._options, "process_group": wrapper.process_group})
        self._sharding, self._asked_at = Sharding(self._module, config, parked, syncs_buffers=False), None
        vars(self._sharding)[_WRAPPER] = self._wrapper
        wrapper._assign_modules_buffers()
        if parked:
            del parked, earlier
            gc.collect()  # the old shards are in reference cycles

    def _may_take(self, earlier: Sharding) -> bool:
        """All of its model, or a part if its wrapper is gone, which would no longer average the rest."""
        if any(module is earlier.sharded.root for module in self._module.modules()):
            return _WRAPPER in vars(earlier)
        gc.collect()
        return _WRAPPER in vars(earlier) and vars(earlier)[_WRAPPER]() is None

    @outside_compiler
    def _rebuild_buckets(self) -> bool:
        """Each forward that autograd records starts with this. As in torch, forward decides whether backward syncs."""
        if self._sharding is None and any(parameter.requires_grad for parameter in self._module.parameters()):
            self.shard()  # a copy that trains
        if self._sharding is not None:
            self._sharding = self._sharding.latest
            self._sharding.model._is_syncing = self._asked_at == self._sharding.model._backward_passes
        return False

    @outside_compiler
    def prepare_for_backward(self, outputs: object) -> None:
        if self._sharding is not None:
            self._asked_at, self._sharding.model._is_syncing = self._sharding.model._backward_passes, True

    def _set_static_graph(self) -> None:
        if not self._options["find_unused_parameters"]:  # a static graph may have some
            self.shard(find_unused_parameters=True)

    def _set_forward_pass_work_handle(self, count_of_ranks: Any, divides_by_all: bool) -> None:
        """Within `join()`."""
        count_of_ranks.wait()
        if count_of_ranks.result()[0].item() < dist.get_world_size(self._wrapper().process_group):  # type: ignore[union-attr]
            _refuse_uneven_inputs()

    def _do_nothing(self) -> None:
        pass

    prepare_for_forward = _delay_all_reduce = _check_reducer_finalized = _do_nothing

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"DistributedDataParallel is sharded by anyshard here, and its reducer has no {name!r}.")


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


class _NoLogger:
    """torch's belongs to a real reducer, which a copy lacks."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args: None


def _placeholder(module: nn.Module, left_alone: set[str], device: torch.device) -> nn.Module:
    """It has the module's buffers, which torch's constructor may broadcast."""
    placeholder = nn.Module()
    trains = any(parameter.requires_grad and not is_ignored(parameter) for parameter in module.parameters())
    placeholder.weight = nn.Parameter(torch.zeros(1, device=device), trains)
    for index, (name, buffer) in enumerate(module.named_buffers()):
        if name not in left_alone and buffer.device == device:
            placeholder.register_buffer(str(index), buffer)
    return placeholder


def _construct(stock: Function, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    kwargs, own = split_keywords(kwargs)
    arguments = dict(list(_SIGNATURE.bind(wrapper, *args, **kwargs).arguments.items())[1:])
    module = arguments.pop("module")
    if not isinstance(module, nn.Module):
        raise ShardingError(f"DistributedDataParallel wraps an nn.Module, and got {module!r}. Pass the model.")
    left_alone = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    ignore(parameter for name, parameter in module.named_parameters() if name in left_alone)
    parameters = [parameter for parameter in module.parameters() if not is_ignored(parameter)]
    place = next((parameter.device for parameter in parameters if not parameter.is_meta), None)
    options = {"device": place, **ddp.options_for(arguments), **INSTALLATION.options, **own}
    config = ShardConfig(**options)
    device = config.device or topology.init()
    stock(wrapper, _placeholder(module, left_alone, device), **ddp.without_delays(arguments))
    wrapper.module, wrapper.parameters_to_ignore, wrapper._module_parameters = module, left_alone, parameters
    vars(wrapper)[_OPTIONS] = options
    _serve_methods()
    wrapper.reducer = Reducer(wrapper)
    wrapper.reducer.shard()


def _register_comm_hook(wrapper: Any, state: Any, hook: Any) -> None:
    if hook not in _REDUCE_DTYPES or state not in (None, wrapper.process_group):
        raise ShardingError(
            f"register_comm_hook got {getattr(hook, '__name__', hook)!r}, and a sharded model has no buckets to give "
            "it. allreduce_hook, fp16_compress_hook and bf16_compress_hook work, on the model's own process group."
        )
    wrapper.reducer.shard(reduce_dtype=_REDUCE_DTYPES[hook])


def _register_builtin_comm_hook(wrapper: Any, kind: Any) -> None:
    wrapper.reducer.shard(reduce_dtype=torch.float16 if kind.name == "FP16_COMPRESS" else torch.float32)


def _set_state(stock: Function, wrapper: Any, state: Mapping[str, Any]) -> None:
    if _OPTIONS not in state:
        stock(wrapper, state)
        return
    nn.Module.__setstate__(wrapper, state)
    vars(wrapper).update(process_group=dist.group.WORLD, logger=_NoLogger(), reducer=Reducer(wrapper))
    if not can_swap():  # sharding it later would need new parameters, which its optimizer would not know
        make_copies_plain(wrapper.module)


@functools.cache
def _serve_methods() -> None:
    """These would hand our reducer to C++. They are changed in torch's class, so that `type(model)` stays."""
    patches, is_ours = Patches(), lambda wrapper: _OPTIONS in vars(wrapper)
    patches.wrap(TorchDataParallel, "register_comm_hook", either(is_ours, _register_comm_hook))
    patches.wrap(TorchDataParallel, "_register_builtin_comm_hook", either(is_ours, _register_builtin_comm_hook))
    patches.wrap(TorchDataParallel, "join_hook", either(is_ours, lambda wrapper, **_: _EvenInputs(wrapper)))
    patches.wrap(TorchDataParallel, "__setstate__", _set_state)


class _LikeItsAbstractBase(LikeItsBase, abc.ABCMeta):
    pass


class DistributedDataParallel(TorchDataParallel, metaclass=_LikeItsAbstractBase):
    """Takes torch's arguments, and by keyword any option of `ShardConfig`, such as `backend`."""

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        _construct(inspect.unwrap(TorchDataParallel.__init__), self, module, *args, **kwargs)

    __init__.__signature__ = _SIGNATURE  # type: ignore[attr-defined]


def _construct_unless_a_backends(stock: Function, wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    (stock if is_a_backends(module) else functools.partial(_construct, stock))(wrapper, module, *args, **kwargs)


def _patch(patches: Patches) -> None:
    _serve_methods()
    patches.wrap(TorchDataParallel, "__init__", _construct_unless_a_backends)


INSTALLATION = Installation(_patch)
