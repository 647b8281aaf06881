"""torch's own wrappers, given a sharded model. Each either works or is an error."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from anyshard.dropin.interop.data_parallel import global_state_of, wrap_sharded
from anyshard.dropin.interop.hugging_face import patch_hugging_face
from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.plan.ignored import ignored_names
from anyshard.state import (
    STAND_IN,
    ShardedParam,
    find_param,
    parameters_of,
    read_grad,
    shard_what_waits,
    sharded_states_among,
    sharded_states_in,
)
from anyshard.tensors.bypasses import make_copies_plain
from anyshard.versions import ddp, fsdp2
from anyshard.versions.subclasses import write_grad


def _refuse_sharded(module: object, wrapper: str, left_alone: Collection[str] = ()) -> None:
    for name, parameter in parameters_of(module).items() if isinstance(module, nn.Module) else ():
        if find_param(parameter) is not None and name not in left_alone:
            raise ShardingError(f"{name!r} is sharded, and its gradient averaged already. Drop {wrapper}.")


def _leave_buffers_to_ddp(module: nn.Module) -> None:
    """It broadcasts all that it does not ignore, and only it knows of its `no_sync()`."""
    states, ignored = sharded_states_in(module), ignored_names(module)
    if states:
        covered = {buffer for name, buffer in module.named_buffers() if name not in ignored}
        for sharded in states:
            if not covered.isdisjoint(sharded.root.buffers()):
                sharded.broadcasts_buffers = False


def _start_ddp(stock: Function, wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    make_copies_plain(module)
    _leave_buffers_to_ddp(module)
    if (sharded := global_state_of(module)) is not None:
        wrap_sharded(stock, wrapper, sharded, module, *args, **kwargs)
        return
    for each in sharded_states_in(module):
        each.settle()  # which names adapters that came late
    advice = ", or give it the whole of one model with parameters='global'"
    _refuse_sharded(module, f"DistributedDataParallel{advice}", ignored_names(module))
    stock(wrapper, module, *args, **kwargs)


def _check_late(wrapper: Any, module: nn.Module) -> None:
    """In `super().__init__(shard(module))`, Python has found the stock constructor before it was patched."""
    advice = "DistributedDataParallel, or shard the model before the line that calls its constructor"
    _refuse_sharded(module, advice, ignored_names(module) | set(getattr(wrapper, "parameters_to_ignore", ())))


def _start_fsdp1(stock: Function, wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    _refuse_sharded(module, "FullyShardedDataParallel")
    stock(wrapper, module, *args, **kwargs)


def _start_fsdp2(stock: Function, module: Any, *args: Any, **kwargs: Any) -> Any:
    for each in module if isinstance(module, list) else [module]:
        _refuse_sharded(each, "fully_shard")
    return stock(module, *args, **kwargs)


def _summon_full_params(stock: Function, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    shard_what_waits(given["module"])
    is_ours = sharded_states_in(given["module"]) or any(STAND_IN in vars(each) for each in given["module"].modules())
    return summon_full_params(**given) if is_ours else stock(*args, **kwargs)


@contextlib.contextmanager
def summon_full_params(
    module: nn.Module,
    recurse: bool = True,
    writeback: bool = True,
    rank0_only: bool = False,
    offload_to_cpu: bool = False,
    with_grads: bool = False,
) -> Iterator[None]:
    if writeback and rank0_only:
        raise ShardingError("summon_full_params cannot write back with rank0_only. Pass writeback=False.")
    wraps = [vars(each)[STAND_IN] for each in module.modules() if STAND_IN in vars(each)]
    inner = {each for wrap in wraps if not recurse and _is_within(wrap, wraps) for each in wrap.parameters()}
    parameters = [parameter for parameter in parameters_of(module).values() if parameter not in inner]
    with contextlib.ExitStack() as stack:
        held = []  # so that one rank can read them alone
        for sharded in sharded_states_among(parameters):
            params = [param for param in filter(None, map(find_param, parameters)) if param.owner is sharded]
            sharded.scheduler.finish_gradients(averages=with_grads)
            summoned = stack.enter_context(sharded.summon("summon_full_params()", writeback))
            for param in params:
                held.append(copy := summoned.look_up(param))
                if with_grads:
                    stack.enter_context(_whole_gradient(param, copy, writeback))
                elif offload_to_cpu:
                    copy.data = copy.data.cpu()
            if len(params) == len(sharded.params):
                summoned.open_all()
        for wrap in wraps:
            stack.enter_context(wrap.summoned())
        yield


def _is_within(wrap: Any, wraps: list[Any]) -> bool:
    return wrap.outer in wraps or any(wrap in other.apart() for other in wraps if wrap.is_apart)


@contextlib.contextmanager
def _whole_gradient(param: ShardedParam, copy: torch.Tensor, writeback: bool) -> Iterator[None]:
    part = read_grad(param.local)
    write_grad(copy, None if part is None else param.gather(part))
    yield
    if writeback and part is not None and (whole := read_grad(copy)) is not None:
        with param.owner.writing_shards("summon_full_params()"):  # type: ignore[attr-defined]
            part.view(-1).copy_(param.cut(whole))


def _guard_fsdp1(patches: Patches, package: Any) -> None:
    patches.wrap(package.FullyShardedDataParallel, "__init__", _start_fsdp1)
    patches.wrap(package.FullyShardedDataParallel, "summon_full_params", _summon_full_params)


@functools.cache
def guard_other_wrappers() -> None:
    patches = Patches()
    patches.wrap(nn.parallel.DistributedDataParallel, "__init__", _start_ddp)
    ddp.check_in_constructor(patches, _check_late)
    patch_hugging_face(patches)
    patches.after_import("torch.distributed.fsdp", functools.partial(_guard_fsdp1, patches))
    if not fsdp2.why_missing():
        patches.after_import(fsdp2.PUBLIC, lambda api: patches.wrap(api, "fully_shard", _start_fsdp2))
