"""The private steps of FSDP1's forward, for subclasses that write that forward out.

A module gathers its unit when it is called, so the steps only prepare the inputs, and show whole weights in between.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import nn

from anyshard.dropin.pytorch.wraps import TorchWrap
from anyshard.errors import MissingMemberError
from anyshard.local.view import LocalView
from anyshard.patching import Patches, either
from anyshard.state import STAND_IN, ShardedParam, find_param
from anyshard.versions import fsdp1


class _FlatParameterFacts:
    """There is none. This answers what is true of all of a wrap's parameters."""

    def __init__(self, wrap: TorchWrap) -> None:
        self.requires_grad = any(each.requires_grad for each in wrap.parameters())
        is_offloaded = wrap.config.offload and _shown_whole(wrap).isdisjoint(_params_of(wrap))
        self.device = torch.device("cpu") if is_offloaded else wrap.device

    def __getattr__(self, name: str) -> NoReturn:
        raise MissingMemberError("FSDP1's flat parameter", name)


class Fsdp1Handle:
    """What a wrapper's `_handle` is. It is false, so code that asks first finds no flat parameter."""

    def __init__(self, wrap: TorchWrap) -> None:
        self._wrap = wrap

    @property
    def flat_param(self) -> _FlatParameterFacts:
        return _FlatParameterFacts(self._wrap)

    def reshard(self, free_unsharded_flat_param: bool) -> None:
        """Nothing is left gathered that a backward will not free."""

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        raise MissingMemberError("FSDP1's handle", name)


def _wrap_of(wrapper: nn.Module) -> TorchWrap:
    return vars(wrapper)[STAND_IN]  # type: ignore[no-any-return]


def _params_of(wrap: TorchWrap) -> list[ShardedParam]:
    return [param for param in map(find_param, wrap.parameters()) if param is not None]


def _shown_whole(wrap: TorchWrap) -> set[ShardedParam]:
    view = wrap.sharding().sharded.view
    return view.state_dicts.shown_whole if isinstance(view, LocalView) else set()  # global parameters always are


def _root_pre_forward(state: nn.Module, module: nn.Module, args: Any, kwargs: Any) -> Any:
    wrap = _wrap_of(state)
    wrap.sharding()
    return wrap.prepare_inputs((args, kwargs)) if wrap.outer is None else (args, kwargs)


def _pre_forward(
    state: nn.Module, handle: object, unshard_fn: object, module: nn.Module, args: Any, kwargs: Any
) -> Any:
    wrap = _wrap_of(state)
    _shown_whole(wrap).update(_params_of(wrap))
    return wrap.cast_inputs((args, kwargs), is_root=False)


def _post_forward(
    state: nn.Module, handle: object, reshard_fn: object, module: nn.Module, input: object, output: Any
) -> Any:
    wrap = _wrap_of(state)
    _shown_whole(wrap).difference_update(_params_of(wrap))
    return output


def _reshard(state: nn.Module, *args: Any, **kwargs: Any) -> None:
    """As `Fsdp1Handle.reshard`."""


def patch_forward_steps(patches: Patches) -> None:
    runtime = fsdp1.runtime_functions()
    for step in _root_pre_forward, _pre_forward, _post_forward, _reshard:
        if hasattr(runtime, step.__name__):
            patches.wrap(runtime, step.__name__, either(lambda state: STAND_IN in vars(state), step))
