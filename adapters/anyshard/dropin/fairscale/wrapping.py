"""`enable_wrap` and the functions that wrap within it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterator
from typing import Any, Callable

import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from anyshard.dropin.fairscale.wrapper import FullyShardedDataParallel, get_fsdp_instances
from anyshard.errors import ShardingError

Policy = Callable[..., bool]


@dataclasses.dataclass(frozen=True)
class _Context:
    wrapper_cls: Callable[..., nn.Module]
    policy: Policy
    arguments: dict[str, Any]
    moves_to_cuda_half: bool


_ACTIVE: list[_Context] = []


def default_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    module_is_root: bool,
    min_num_params: float = 100_000_000,
    force_leaf_modules: Collection[type] | None = None,
    exclude_wrap_modules: Collection[type] | None = None,
    skip_params_check_for_root: bool = False,
) -> bool:
    """By size. With `recurse` it says whether to look inside `module`, and otherwise whether to wrap it."""
    defaults = vars(default_auto_wrap_policy)
    if recurse:
        barred = defaults["FORCE_LEAF_MODULES"] if force_leaf_modules is None else force_leaf_modules
    else:
        barred = defaults["EXCLUDE_WRAP_MODULES"] if exclude_wrap_modules is None else exclude_wrap_modules
    is_exempt = module_is_root and skip_params_check_for_root and not recurse
    return (is_exempt or unwrapped_params >= min_num_params) and not isinstance(module, tuple(barred))


vars(default_auto_wrap_policy).update(
    EXCLUDE_WRAP_MODULES={nn.ModuleList, nn.ModuleDict}, FORCE_LEAF_MODULES={nn.MultiheadAttention}
)


def config_auto_wrap_policy(module: nn.Module, recurse: bool, unwrapped_params: int, module_is_root: bool) -> bool:
    """Wraps the modules that have a `wrapper_config`."""
    return recurse or hasattr(module, "wrapper_config")


@contextlib.contextmanager
def enable_wrap(auto_wrap_policy: Policy | None = None, **wrapper_kwargs: Any) -> Iterator[None]:
    """Within the block, `wrap` and `auto_wrap` call `wrapper_cls` with the other keywords."""
    if _ACTIVE:
        raise ShardingError("enable_wrap cannot be nested. Leave the outer block first, or pass overrides to wrap().")
    if "wrapper_cls" not in wrapper_kwargs:
        raise ShardingError("enable_wrap does not know what to wrap with. Pass wrapper_cls=FullyShardedDataParallel.")
    wrapper_cls, moves = wrapper_kwargs.pop("wrapper_cls"), wrapper_kwargs.pop("move_module_cuda_half", False)
    _ACTIVE.append(_Context(wrapper_cls, auto_wrap_policy or default_auto_wrap_policy, wrapper_kwargs, moves))
    try:
        yield
    finally:
        _ACTIVE.clear()


def wrap(module: nn.Module, **wrap_overrides: Any) -> nn.Module:
    """Outside `enable_wrap` it returns `module` as it is."""
    if not _ACTIVE:
        return module
    context = _ACTIVE[0]
    arguments = context.arguments | getattr(module, "wrapper_config", {}) | wrap_overrides
    return context.wrapper_cls(module.cuda().half() if context.moves_to_cuda_half else module, **arguments)


def auto_wrap(module: nn.Module, auto_wrap_policy: Policy | None = None, **kwargs: Any) -> nn.Module:
    """Wraps what the policy picks, children first. Outside `enable_wrap` it returns `module` as it is."""
    if not _ACTIVE:
        return module
    if get_fsdp_instances(module):
        raise ShardingError("auto_wrap found parts that are wrapped already. Call it first, or use wrap() throughout.")
    FullyShardedDataParallel._only_marks = True
    try:
        module, _ = _wrap_tree(module, auto_wrap_policy or _ACTIVE[0].policy, True, kwargs)
    finally:
        FullyShardedDataParallel._only_marks = False
    for wrapper in dict.fromkeys(_outermost(module)):
        wrapper._wrap.shard_if_possible()
    return module


def _wrap_tree(module: nn.Module, policy: Policy, is_root: bool, overrides: dict[str, Any]) -> tuple[nn.Module, int]:
    """Returns the module or its wrapper, and how many elements within it are wrapped."""
    size, taken = sum(parameter.numel() for parameter in module.parameters()), 0
    if not policy(module=module, recurse=True, unwrapped_params=size, module_is_root=is_root):
        return module, 0
    for name, child in list(module.named_children()):
        if not isinstance(child, FullyShardedDataParallel):  # a shared module's, wrapped on the way through another
            module._modules[name], count = _wrap_tree(child, policy, False, overrides)
            taken += count
    if policy(module=module, recurse=False, unwrapped_params=size - taken, module_is_root=is_root):
        return wrap(module, **overrides), size
    return module, taken


def _outermost(module: nn.Module) -> Iterator[FullyShardedDataParallel]:
    if isinstance(module, FullyShardedDataParallel):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def auto_wrap_bn(
    module: nn.Module,
    single_rank_pg: bool = False,
    process_group: Any = None,
    fsdp_config: dict[str, Any] | None = None,
    wrap_it: bool = True,
    assert_on_collision: bool = True,
) -> nn.Module:
    """Gives each batch norm a wrap of its own, in full precision. Without `wrap_it` it only sets `wrapper_config`."""
    if single_rank_pg and dist.is_initialized() and dist.get_world_size() > 1:
        raise ShardingError("single_rank_pg would give each rank batch norms of its own, and no one model. Drop it.")
    if fsdp_config is None:
        fsdp_config = {"process_group": process_group, "mixed_precision": False, "fp32_reduce_scatter": False}
        fsdp_config.update(flatten_parameters=False, reshard_after_forward=False)
    for name, member in module.named_modules():
        if isinstance(member, _BatchNorm):
            if assert_on_collision and hasattr(member, "wrapper_config"):
                raise ShardingError(f"{name!r} has a wrapper_config. To replace it, pass assert_on_collision=False.")
            vars(member)["wrapper_config"] = fsdp_config
    if not wrap_it:
        return auto_wrap(module)
    with enable_wrap(config_auto_wrap_policy, wrapper_cls=FullyShardedDataParallel):
        return auto_wrap(module)
