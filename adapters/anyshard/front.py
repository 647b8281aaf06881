"""A module that stands in front of another, and adds no part to any name."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

import torch
from torch import nn

from anyshard.patching import require_names

require_names(nn.Module, "_apply", "_load_from_state_dict")

_Self = TypeVar("_Self", bound="Front")

# These are read from the module behind, so that code that walks a parent finds everything at its plain path. They
# are looked up at each use, since sharding replaces some of them.
_SHARED = (
    *("training", "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"),
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


class Front(nn.Module):
    """It has the other's children, parameters, buffers and state dict, and any attribute that it lacks itself."""

    _behind: nn.Module

    def _stand_in_front_of(self, module: nn.Module) -> None:
        """Call it after `nn.Module.__init__`."""
        for name in _SHARED:
            vars(self).pop(name, None)
        vars(self)["_behind"] = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._behind(*args, **kwargs)

    def train(self: _Self, mode: bool = True) -> _Self:
        self._behind.train(mode)
        return self

    # torch's own two look for the tables in `__dict__`.
    def register_buffer(self, name: str, tensor: torch.Tensor | None, persistent: bool = True) -> None:
        self._behind.register_buffer(name, tensor, persistent)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._behind.register_parameter(name, param)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._behind.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._behind._load_from_state_dict(*args, **kwargs)

    def _apply(self: _Self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> _Self:
        self._behind._apply(fn)  # type: ignore[no-untyped-call]
        return self

    def __getattr__(self, name: str) -> Any:
        if "_behind" not in vars(self) or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._behind, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_behind" in vars(self) and self._belongs_behind(name, value):
            setattr(self._behind, name, value)
        else:
            object.__setattr__(self, name, value)

    def _belongs_behind(self, name: str, value: object) -> bool:
        """Whether an assignment goes to the module behind."""
        is_member = name in self._parameters or name in self._buffers or name in self._modules
        return is_member or name in _SHARED or isinstance(value, (nn.Parameter, nn.Module))

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self._behind, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """That of `nn.Module` would add the tables that are shared."""
        vars(self).update(state)


def behind_fronts(module: nn.Module) -> nn.Module:
    return behind_fronts(module._behind) if isinstance(module, Front) else module
