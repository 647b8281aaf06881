"""As much of FSDP2's private state as code bases reach for. The rest is refused by name."""

from __future__ import annotations

import functools
import types
from typing import Any, Callable

from anyshard.errors import ShardingError
from anyshard.versions import fsdp2


class _ReadOnly:
    """Of one call of `fully_shard`. Each read gives the present value."""

    #: By name, how to read it from the wrap.
    _READS: dict[str, Callable[[Any], Any]]

    def __init__(self, wrap: Any) -> None:
        vars(self)["_wrap"] = wrap

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in self._READS:
            raise ShardingError(f"FSDP2's private state has no {name!r} here. Use the public methods of FSDPModule.")
        return self._READS[name](self._wrap)

    def __setattr__(self, name: str, value: Any) -> None:
        raise ShardingError(f"FSDP2's private {name!r} cannot be set here. Use the public methods of FSDPModule.")


def _is_unsharded(wrap: Any) -> bool:
    is_in_call = wrap.is_sharded and wrap.sharding().sharded.scheduler.is_busy
    return bool(wrap.is_unsharded or (is_in_call and any(param.is_in_use for param in wrap.params())))


def _finish_backward(wrap: Any) -> None:
    """torch's pipelines run each backward without syncing, and then reduce by hand."""
    if wrap.syncs:
        wrap.sharding().sharded.scheduler.finish_gradients(averages=True)


class _ParamGroup(_ReadOnly):
    _READS = {  # noqa: RUF012
        "modules": lambda wrap: tuple(each.module for each in wrap.group),
        "device": lambda wrap: wrap.device,
        "mp_policy": lambda wrap: wrap.policy,
        "offload_policy": lambda wrap: wrap.offload_policy,
        "mesh_info": lambda wrap: fsdp2.mesh_info(wrap.mesh),
        "post_forward_mesh_info": lambda wrap: None if wrap.reshards is False else fsdp2.mesh_info(wrap.mesh),
        "is_sharded": lambda wrap: not _is_unsharded(wrap),
        "is_unsharded": _is_unsharded,
        "reduce_grads": lambda wrap: wrap.syncs,
        "post_backward": lambda wrap: functools.partial(_finish_backward, wrap),
        "lazy_init": lambda wrap: wrap.shard_if_waiting,
    }

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "post_forward_mesh_info":
            self._wrap.holder.set_reshard_after_forward(value is not None, recurse=False)
        else:
            super().__setattr__(name, value)


def _groups(wrap: Any) -> list[_ParamGroup]:
    return [_ParamGroup(wrap)] if any(each.parameters() for each in wrap.group) else []


class PrivateState(_ReadOnly):
    _READS = {  # noqa: RUF012
        "_modules": _ParamGroup._READS["modules"],
        "_device": lambda wrap: wrap.device,
        "_mp_policy": lambda wrap: wrap.policy,
        "_is_root": lambda wrap: wrap.is_outermost,
        "_state_ctx": lambda wrap: types.SimpleNamespace(all_states=[*map(PrivateState, wrap.root.all_within())]),
        "_root_post_backward_final_callback": lambda wrap: functools.partial(_finish_backward, wrap),
        "_fsdp_param_group": lambda wrap: next(iter(_groups(wrap)), None),
        "_fsdp_param_groups": _groups,
        "_lazy_init": lambda wrap: wrap.shard_if_waiting,
    }
