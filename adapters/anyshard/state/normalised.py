"""torch's `weight_norm` and `spectral_norm`, whose hooks compute a weight from parameters."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from anyshard.errors import ShardingError
from anyshard.state.tables import ParameterTable


def normalising_hooks(root: nn.Module) -> Iterator[tuple[str, WeightNorm | SpectralNorm]]:
    """Each after the name of the weight that it computes."""
    for prefix, module in root.named_modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, (WeightNorm, SpectralNorm)):
                yield f"{prefix}.{hook.name}".lstrip("."), hook


def guard_normalised_weights(root: nn.Module) -> None:
    for name, hook in normalising_hooks(root):
        vars(hook)["remove"] = functools.partial(_remove, hook, name)


def _remove(hook: Any, name: str, module: nn.Module) -> None:
    """Refuses before torch has taken the module half apart. A copy of the model is plain."""
    if isinstance(module._parameters, ParameterTable):
        raise ShardingError(
            f"{name!r} is normalised from sharded parameters, which cannot be replaced. Remove the norm before "
            "wrapping, or from a plain model that has loaded this one's state_dict()."
        )
    type(hook).remove(hook, module)
