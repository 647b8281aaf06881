"""Builds a model with no memory for its parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable

from torch import nn

from anyshard.patching import Function, Patches


def parameters_on_meta() -> contextlib.AbstractContextManager[None]:
    """Only parameters: constructors often compute with other tensors, which `torch.device("meta")` breaks."""
    return replacing_parameters(blank_for)


def blank_for(parameter: nn.Parameter) -> nn.Parameter:
    blank = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
    # Remembered on the original, so that registering it twice still ties.
    return vars(parameter).setdefault("_anyshard_blank", blank)  # type: ignore[no-any-return]


@contextlib.contextmanager
def replacing_parameters(replace: Callable[[nn.Parameter], nn.Parameter], only_new: bool = False) -> Iterator[None]:
    """Each real parameter that a module registers in this block goes through `replace`.

    With `only_new`, one that takes another's place does not.
    """

    def register(stock: Function, module: nn.Module, name: str, param: Any) -> None:
        if type(param) is nn.Parameter and not param.is_meta and (not only_new or module._parameters.get(name) is None):
            param = replace(param)
        stock(module, name, param)

    with Patches() as patches:
        patches.wrap(nn.Module, "register_parameter", register)
        yield
