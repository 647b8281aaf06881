"""torch's `weight_norm` and `spectral_norm`, whose hooks compute a weight from parameters."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from anyshard.errors import ShardingError
from anyshard.state.local import LocalParameter
from anyshard.state.tables import ParameterTable


def guard_normalised_weights(root: nn.Module) -> None:
    for prefix, module in root.named_modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, (WeightNorm, SpectralNorm)):
                name = f"{prefix}.{hook.name}".lstrip(".")
                vars(hook).update(
                    compute_weight=functools.partial(_compute_weight, hook, name),
                    remove=functools.partial(_remove, hook, name),
                )


def _compute_weight(hook: Any, name: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """torch's kernel trusts the shapes, and would write past the end of a piece."""
    parts = [getattr(module, key) for key in module._parameters if key.startswith(f"{hook.name}_")]
    if any(type(each) is LocalParameter and each._anyshard_param.is_split for each in parts):
        raise ShardingError(
            f"{name!r} is normalised from sharded parameters, which are only pieces here. Call its module from "
            "within the model, or in `with model.gathered()`."
        )
    return type(hook).compute_weight(hook, module, *args, **kwargs)


def _remove(hook: Any, name: str, module: nn.Module) -> None:
    """Refuses before torch has taken the module half apart. A copy of the model is plain."""
    if isinstance(module._parameters, ParameterTable):
        raise ShardingError(
            f"{name!r} is normalised from sharded parameters, which cannot be replaced. Remove the norm before "
            "wrapping, or from a plain model that has loaded this one's state_dict()."
        )
    type(hook).remove(hook, module)
