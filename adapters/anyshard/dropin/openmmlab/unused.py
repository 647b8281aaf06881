"""For the stock checks that list the parameters that a loss did not use."""

from __future__ import annotations

import types
from typing import Any

from torch import nn

from anyshard.dropin.openmmlab.extras import pieces_of
from anyshard.runtime.pieces import find_weight


def as_in_graph(model: nn.Module) -> Any:
    """A stand-in whose `named_parameters()` gives the gathered weights, which are what a graph holds."""
    leaves = {name: getattr(find_weight(piece), "whole", piece) for name, piece in pieces_of(model).items()}
    return types.SimpleNamespace(named_parameters=leaves.items)
