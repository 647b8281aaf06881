"""What a user's code is likely to do, from the names that it mentions."""

from __future__ import annotations

import functools
import inspect
import re
import types
from typing import Any

_INITIALISER = re.compile(r"(^|_)((re)?init(iali[sz]e)?|reset|load|tie)(_|$)")
_AVERAGE = re.compile(r"(?=.*(^|_)(ema|momentum|teacher)(_|$)).*update")
_STEP = re.compile(r"(^|_)step(_|$)")
_EVALUATION = re.compile(r"val|test|predict|decod|generat|infer|sampl")
_OPTIMIZER = re.compile(r"optim|sgd|adam", re.IGNORECASE)
_LIBRARIES = ("torch.", "transformers.", "builtins")


def _names_in(function: Any) -> set[str]:
    def names(code: types.CodeType) -> set[str]:
        return set(code.co_names).union(*(names(inner) for inner in code.co_consts if inspect.iscode(inner)))

    code = getattr(inspect.unwrap(function), "__code__", None)
    return set() if code is None else names(code)


@functools.cache
def touches_data(cls: type) -> bool:
    """Whether the class's own methods name `.data`, through which they can edit weights unseen."""
    own = [base for base in cls.__mro__ if not base.__module__.startswith(_LIBRARIES)]
    methods = [each for base in own for name, each in vars(base).items() if not is_initialiser(name)]
    return any("data" in _names_in(method) for method in methods if inspect.isfunction(method))


def is_initialiser(name: str) -> bool:
    return bool(_INITIALISER.search(name))


def is_moving_average(name: str) -> bool:
    return bool(_AVERAGE.search(name))


def is_named_step(name: str) -> bool:
    return bool(_STEP.search(name))


def is_training_step(name: str) -> bool:
    return is_named_step(name) and ("train" in name or not _EVALUATION.search(name))


def handles_optimizers(name: str, function: Any) -> bool:
    return any(map(_OPTIMIZER.search, (name, *_names_in(function))))


def handles_gradients(function: Any) -> bool:
    """Gradients live on the pieces, so such code must find those in `parameters()`."""
    names = _names_in(function)
    return bool({"zero_grad", "clip_grad_norm_", "clip_grad_value_"} & names) or (
        "grad" in names and "autograd" not in names
    )
