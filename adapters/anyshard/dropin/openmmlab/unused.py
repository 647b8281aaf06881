"""For the stock checks that list the parameters that a loss did not use."""

from __future__ import annotations

import types
from typing import Any

from torch import nn

from anyshard.state import find_param, parameters_of


def as_in_graph(model: nn.Module) -> Any:
    """A stand-in whose `named_parameters()` gives the gathered weights, which are what a graph holds."""
    leaves = {name: getattr(find_param(each), "unsharded", each) for name, each in parameters_of(model).items()}
    return types.SimpleNamespace(named_parameters=leaves.items)
