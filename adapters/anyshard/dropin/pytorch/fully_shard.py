"""torch's `fully_shard`, with global parameters."""

from __future__ import annotations

import functools
import inspect
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from anyshard.dropin.installation import Installation
from anyshard.dropin.interop.other_wrappers import guard_other_wrappers
from anyshard.dropin.pytorch import as_dtensor
from anyshard.dropin.pytorch.fsdp2_state import PrivateState
from anyshard.dropin.pytorch.fsdp2_wrap import FullyShardCall
from anyshard.dropin.pytorch.wrapper_classes import is_a_backends, split_keywords
from anyshard.dropin.sharding import Convert
from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.ranks import launch
from anyshard.state import (
    STAND_IN,
)
from anyshard.versions import composable, fsdp2
from anyshard.versions.autograd import is_backward_running
from anyshard.versions.release import FSDP2_RESET_DROPS_GRADIENTS
from anyshard.versions.transforms import skip_frame

API = fsdp2.api()
_SIGNATURE = inspect.signature(API.fully_shard)
#: These choose when and where torch's communication runs, and change no value.
_HINTS = """
    set_is_last_backward set_reshard_after_backward set_modules_to_forward_prefetch
    set_modules_to_backward_prefetch set_post_optim_event set_unshard_in_backward set_force_sum_reduction_for_comms
    set_allocate_memory_from_process_group_for_comm set_symm_mem_for_comm
    set_reduce_scatter_max_input_buffers set_separate_reduce_scatter_group set_unshard_in_current_stream
    set_manual_backward_finalization set_keep_unsharded_storage _set_unshard_async_op""".split()  # noqa: SIM905


def _wrap_of(module: Any) -> FullyShardCall:
    return vars(module)[STAND_IN]  # type: ignore[no-any-return]


def _plain(module: Any) -> Any:
    """Its methods from before `fully_shard`."""
    return super(API.FSDPModule, module)


def _leaves_meta(convert: Convert) -> bool:
    """The same on each rank, whatever its module holds."""
    try:
        return not convert(torch.empty(0, device="meta")).is_meta
    except NotImplementedError:  # a copy
        return True


class _ModuleMethods:
    """They go into a class whose bases are torch's `FSDPModule` and the module's own, which libraries count on."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wrap = vars(self)[STAND_IN]
        args, kwargs = wrap.start_forward((args, kwargs))
        as_dtensor.PLAIN_RESULTS.append(None)  # with no context manager, which torch.compile would try to trace
        try:
            return _plain(self).__call__(*args, **kwargs)
        finally:
            as_dtensor.PLAIN_RESULTS.pop()

    def _apply(self, fn: Convert, recurse: bool = True) -> Any:
        if not _wrap_of(self).is_sharded and not _leaves_meta(fn):
            return _plain(self)._apply(fn, recurse)
        _wrap_of(self).convert(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        _wrap_of(self).shard_if_waiting()
        _wrap_of(self).set_unsharded(False)
        return _plain(self).state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        _wrap_of(self).shard_if_waiting()
        _wrap_of(self).set_unsharded(False)
        _plain(self)._load_from_state_dict(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise ShardingError("A module cannot be copied after fully_shard, as in torch. Copy it first.")

    def unshard(self, async_op: bool = False) -> Any:
        """The parameters are whole already. Between calls they now show the dtype that they compute in."""
        sharded = _wrap_of(self).sharding().sharded
        if not sharded.scheduler.is_busy and not is_backward_running():
            params = (param for wrap in _wrap_of(self).group for param in wrap.params())
            sharded.shown_cast.update(each for each in params if each.layout.compute_dtype != each.layout.dtype)
        _wrap_of(self).set_unsharded(True)
        return fsdp2.finished_handle("UnshardHandle") if async_op else None

    def reshard(self) -> None:
        if _wrap_of(self).is_sharded:
            sharding = _wrap_of(self).sharding()
            sharding.sharded.shown_cast.difference_update(*(wrap.params() for wrap in _wrap_of(self).group))
            _wrap_of(self).set_unsharded(False)
            if not sharding.sharded.scheduler.is_busy and not is_backward_running():
                sharding.model.reshard()

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        _set(self, recurse, syncs=requires_gradient_sync, all_reduces=requires_gradient_sync)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        _set(self, recurse, all_reduces=requires_all_reduce)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise ShardingError(f"set_reshard_after_forward got {reshard_after_forward!r}. Pass a bool.")
        _set(self, recurse, reshards=reshard_after_forward)

    def set_gradient_divide_factor(self, factor: float) -> None:
        for wrap in _wrap_of(self).group:
            wrap.divisor = factor
            wrap.scale_gradients()

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_reduce_scatter_unused_params(self, reduce_scatter_unused_params: bool, *, recurse: bool = True) -> None:
        """The ranks may always use different ones. This adds that those which none has used get zeros."""
        _set(self, recurse, zeroes_unused=reduce_scatter_unused_params)

    def reset_iter_state(self) -> None:
        for wrap in _family_of_root(self, "reset_iter_state()"):
            wrap.holder.reshard()
            for parameter in wrap.parameters() if FSDP2_RESET_DROPS_GRADIENTS else ():
                parameter.grad = None

    def finalize_backward(self, *, async_op: bool = False) -> Any:
        """Each backward has finalized itself. This averages what is left of those that did not sync."""
        family = _family_of_root(self, "finalize_backward()")
        if any(wrap.syncs for wrap in family):
            family[0].sharding().sharded.scheduler.finish_gradients(averages=True)
        return fsdp2.finished_handle("GradientReductionHandle") if async_op else None

    def get_all_gather_copy_in_stream(self) -> Any:
        """No copies are made apart from the gathers, so a wait for it holds nothing up."""
        device = _wrap_of(self).device
        return torch.cuda.current_stream(device) if device.type == "cuda" else torch.cpu.current_stream()

    def set_custom_all_reduce(self, comm: object) -> None:
        if comm is not None:
            _refuse("set_custom_all_reduce")

    def set_reduce_scatter_input_fn(self, fn: object, /, *, recurse: bool = True) -> None:
        if fn is not None:
            _refuse("set_reduce_scatter_input_fn")

    def _get_fsdp_state(self) -> PrivateState:
        return PrivateState(_wrap_of(self))


def _family_of_root(module: Any, call: str) -> list[Any]:
    if _wrap_of(module).outer is not None:
        raise ShardingError(f"{call} works on the whole model. Call it on the outermost module of fully_shard.")
    return _wrap_of(module).family()


def _set(module: Any, recurse: bool, **settings: Any) -> None:
    for first in _wrap_of(module).group:
        wraps: list[Any] = list(first.all_within()) if recurse else [first]
        for wrap in wraps:
            vars(wrap).update(settings)
        for wrap in wraps:
            if wrap is first or wrap.is_apart:
                wrap.configure()


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise ShardingError(f"FSDPModule.{name} has no equivalent here, since the backend communicates. Drop the call.")


@functools.cache
def _class_for(cls: Any) -> type:
    public = (name for name, each in vars(API.FSDPModule).items() if inspect.isfunction(each) and name[0] != "_")
    methods: dict[str, Any] = {name: functools.partial(_refuse, name) for name in public}
    methods |= dict.fromkeys(_HINTS, lambda *args, **kwargs: None)
    methods |= {name: each for name, each in vars(_ModuleMethods).items() if inspect.isfunction(each)}
    skip_frame(_ModuleMethods.__call__)
    return type(f"FSDP{cls.__name__}", (API.FSDPModule, cls), methods)


def _default_mesh() -> Any:
    """Making it also chooses this rank's GPU, which some scripts never do themselves."""
    if not dist.is_initialized():
        launch.init()
    return init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (dist.get_world_size(),))


def fully_shard(module: Any, **kwargs: Any) -> Any:
    """Takes torch's arguments, and any option of `ShardConfig`, such as `backend`."""
    kwargs, own = split_keywords(kwargs)
    bound = _SIGNATURE.bind(module, **kwargs)
    bound.apply_defaults()
    given = dict(list(bound.arguments.items())[1:])
    given["mesh"] = given["mesh"] or _default_mesh()
    group: list[FullyShardCall] = []
    for each in module if isinstance(module, list) else [module]:
        if not isinstance(each, nn.Module) or STAND_IN in vars(each):
            raise ShardingError(f"fully_shard takes a module that it has not had yet, and got a {type(each).__name__}.")
        wrap = FullyShardCall(each, given, {**INSTALLATION.options, **own})
        composable.note_applied("fully_shard", each)
        wrap.group = group
        group.append(wrap)
        if wrap.policy.output_dtype is not None:
            each.register_forward_hook(lambda module, _, result: _wrap_of(module).end_forward(result))
        each.__class__ = _class_for(type(each))  # type: ignore[arg-type]
        if wrap.is_meta_on_any_rank("fully_shard()"):
            wrap.show_waiting()
        else:
            wrap.shard_if_possible()
    return module


def _state_of(stock: Function, module: nn.Module) -> Any:
    return PrivateState(_wrap_of(module)) if isinstance(vars(module).get(STAND_IN), FullyShardCall) else stock(module)


vars(fully_shard).update(__signature__=_SIGNATURE, state=functools.partial(_state_of, API.fully_shard.state))


def share_comm_ctx(modules: list[Any]) -> None:
    """It only chooses streams."""
    if others := [each for each in modules if STAND_IN not in getattr(each, "__dict__", ())]:
        inspect.unwrap(API.share_comm_ctx)(others)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    if STAND_IN not in vars(module):
        inspect.unwrap(API.register_fsdp_forward_method)(module, method_name)
        return
    wrap, plain = _wrap_of(module), getattr(module, method_name)
    gathering = functools.lru_cache(1)(lambda sharding: sharding.model._as_forward(module, plain))

    @functools.wraps(plain)
    def method(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = wrap.start_forward((args, kwargs))
        with as_dtensor.plain_results():
            return wrap.end_forward(gathering(wrap.sharding())(*args, **kwargs))

    setattr(module, method_name, skip_frame(method))


def _shard_unless_a_backends(stock: Function, module: Any, **kwargs: Any) -> Any:
    return (stock if is_a_backends(module) else fully_shard)(module, **kwargs)


def _register(stock: Function, module: nn.Module, method_name: str) -> None:
    register_fsdp_forward_method(module, method_name)


def _patch(patches: Patches) -> None:
    guard_other_wrappers()  # first, so that it guards what is left of torch's
    patches.wrap(API, "fully_shard", _shard_unless_a_backends)
    patches.wrap(API, "register_fsdp_forward_method", _register)
    patches.wrap(API.fully_shard, "state", _state_of)
    patches.wrap(fsdp2.state_module(), "_get_module_fsdp_state", _state_of)
    if hasattr(API, "share_comm_ctx"):
        patches.wrap(API, "share_comm_ctx", lambda stock, modules: share_comm_ctx(modules))


INSTALLATION = Installation(_patch)
