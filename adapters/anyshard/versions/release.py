"""Which torch this is, and how we reach names that it does not promise to keep."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from anyshard.errors import MovedNameError

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])
OLDEST_KNOWN, NEWEST_KNOWN = (1, 13), (2, 16)
#: With no `reduce_dtype`. Later releases take the dtype in which the weights are stored.
FSDP2_REDUCES_IN_PARAM_DTYPE = TORCH < (2, 15)
FSDP2_RESET_DROPS_GRADIENTS = TORCH >= (2, 15)


def private(owner: Any, *paths: str) -> Any:
    """The first of the dotted attribute `paths` that `owner`, an object or a module's name, has."""
    label = owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
    for path in paths:
        try:
            found = importlib.import_module(owner) if isinstance(owner, str) else owner
            for name in path.split("."):
                found = getattr(found, name)
        except (AttributeError, ImportError):
            continue
        return found
    raise MovedNameError(f"anyshard relies on {label}.{paths[0]}, which it cannot find with torch {torch.__version__}.")
