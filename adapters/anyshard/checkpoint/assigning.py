"""`load_state_dict(assign=True)`. Sharded parameters stay the objects that they are, and get the values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.state import find_param

_ASSIGN = "assign_to_params_buffers"


def copy_in_place_of_assigning(root: nn.Module) -> None:
    """Gives a load hook to each module that has a sharded parameter of its own."""
    for module in root.modules():
        if any(map(find_param, dict.values(module._parameters))):
            module._register_load_state_dict_pre_hook(_CopyingHook(module._parameters))  # type: ignore[no-untyped-call]


class _CopyingHook:
    def __init__(self, parameters: dict[str, nn.Parameter | None]) -> None:
        self._parameters = parameters

    def __call__(self, state: Mapping[str, Any], prefix: str, metadata: dict[str, Any], *rest: object) -> None:
        if metadata.get(_ASSIGN):
            refuse_other_dtypes(dict(dict.items(self._parameters)), state, prefix)
            metadata[_ASSIGN] = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module is not sharded, and a pickle must open without us.

        So they get `"".format`, a builtin that takes any arguments and has no effect.
        """
        return getattr, ("", "format")


def refuse_other_dtypes(parameters: Mapping[str, Any], state: Mapping[str, Any], prefix: str = "") -> None:
    """With `assign`, a plain model would take on the dtypes of the state dict."""
    for name, parameter in parameters.items():
        value = state.get(prefix + name)
        if isinstance(value, torch.Tensor) and parameter is not None and value.dtype != parameter.dtype:
            raise ShardingError(
                f"assign=True would make {prefix + name!r} a {value.dtype}, and it is sharded as a {parameter.dtype}. "
                "Convert the model before wrapping it, or drop assign."
            )
