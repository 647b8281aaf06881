"""What the drop-ins keep about each sharded model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Callable

import torch
from torch import nn

from anyshard.config import ShardConfig
from anyshard.errors import ShardingError, did_you_mean
from anyshard.runtime.engine import Engine
from anyshard.runtime.pieces import Weight, find_weight

_FORMATS = ("stock", "sharded")

#: Tensors that are split as weights are, such as moving averages, by their keys in a state dict.
Shadows = Callable[[], Mapping[str, "tuple[Weight, torch.Tensor]"]]


@dataclasses.dataclass
class Extras:
    checkpoint_format: str = "stock"
    shadows: list[Shadows] = dataclasses.field(default_factory=list)


def extras_of(engine: Engine) -> Extras:
    return vars(engine).setdefault("_openmmlab", Extras())  # type: ignore[no-any-return]


def split_options(options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Checks them, and gives the checkpoint format apart from the options of `ShardedModel`."""
    rest = dict(options)
    spelled = rest.pop("checkpoint_format", "stock")
    if str(spelled).lower() not in _FORMATS:
        raise ShardingError(
            f"checkpoint_format={spelled!r} is not valid: it must be 'stock' or 'sharded'."
            + did_you_mean(spelled, _FORMATS)
        )
    ShardConfig(**rest)
    return spelled.lower(), rest


def engines_among(tensors: Iterable[object]) -> list[Engine]:
    return list(dict.fromkeys(weight.bucket.engine for weight in map(find_weight, tensors) if weight))


def pieces_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters by name, with nothing gathered. A tied one has its first name."""
    first: dict[torch.Tensor, str] = {}
    for prefix, module in model.named_modules():
        for name, parameter in dict.items(module._parameters):
            if parameter is not None:
                first.setdefault(parameter, f"{prefix}.{name}".lstrip("."))
    return {name: parameter for parameter, name in first.items()}


def engines_of(model: object) -> list[Engine]:
    """There are several where a code base wraps each child by itself, as mmgeneration does."""
    return engines_among(pieces_of(model).values()) if isinstance(model, nn.Module) else []


def members_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
