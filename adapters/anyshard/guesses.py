"""Every guess that we make from names, bytecode or stack frames. Names match as whole words.

Local parameters look like plain tensors and are not, so we must guess what the code that touches them means.
"""

from __future__ import annotations

import enum
import functools
import inspect
import re
import sys
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Any

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_SETS_WEIGHTS = {"init", "reinit", "initialize", "initialise", "reinitialize", "reinitialise", "reset", "load", "tie"}
_LOSS = {"loss", "losses", "balance", "balancing", "penalty"}
_AVERAGE = {"ema", "momentum", "teacher"}
_EVALUATION = {
    *("val", "valid", "validate", "validation", "eval", "evaluate", "evaluation", "test", "testing", "predict"),
    *("prediction", "decode", "decoder", "decoding", "generate", "generation", "generator", "infer", "inference"),
    *("sample", "sampler", "sampling"),
}
_OPTIMIZER = {
    *("optim", "optims", "optimizer", "optimizers", "optimiser", "optimisers", "optimize", "optimise", "optimization"),
    *("sgd", "asgd", "adam", "adamw", "adamax", "nadam", "radam"),
}
_NEEDS_WHOLE_TENSORS = {
    *(
        "adafactor",
        "muon",
        "lamb",
        "nvlamb",
        "lars",
        "larc",
        "lbfgs",
        "shampoo",
        "soap",
        "novograd",
        "prodigy",
        "dadapt",
    )
}
_LOSS_SCALERS = ("torch.amp.grad_scaler", "torch.cuda.amp.grad_scaler")
# These walk every parameter for torch's own records, and compute nothing with them.
_BOOKKEEPING = frozenset(("_save_to_state_dict", "_load_from_state_dict", "_apply", "__dir__"))
_AVERAGES_GRADIENTS = frozenset(("allreduce_grads", "_allreduce_coalesced"))


def has_word(name: str, wanted: Collection[str]) -> bool:
    """Words end at underscores, digits and capitals. Two may be spelled as one, as in NovoGrad."""
    words = [word.lower() for word in _WORD.findall(name)]
    return any(word in wanted for word in (*words, *map("".join, zip(words, words[1:]))))


def base_named(value: object, names: Collection[str]) -> str | None:
    """`isinstance`, for classes of packages that need not be installed."""
    return next((base.__name__ for base in type(value).__mro__ if base.__name__ in names), None)


def is_defined_in(definition: Any, *packages: str) -> bool:
    return _is_within(definition.__module__, packages)


def _is_within(module: str, packages: Collection[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def names_in(function: Any) -> set[str]:
    def names(code: CodeType) -> set[str]:
        return set(code.co_names).union(*(names(inner) for inner in code.co_consts if inspect.iscode(inner)))

    code = getattr(inspect.unwrap(function), "__code__", None)
    return set() if code is None else names(code)


# A model's methods and children


def is_initialiser(name: str) -> bool:
    return has_word(name, _SETS_WEIGHTS) and not has_word(name, _LOSS)


def is_average(name: str) -> bool:
    return has_word(name, _AVERAGE)


def updates_average(name: str) -> bool:
    return is_average(name) and has_word(name, ("update", "updates"))


def is_named_step(name: str) -> bool:
    return has_word(name, ("step",))


def is_training_step(name: str) -> bool:
    return is_named_step(name) and (has_word(name, ("train", "training")) or not has_word(name, _EVALUATION))


def handles_optimizers(name: str, function: Any) -> bool:
    return any(has_word(each, _OPTIMIZER) for each in (name, *names_in(function)))


def handles_gradients(function: Any) -> bool:
    """Gradients live on the local parameters, so such code must find those in `parameters()`."""
    names = names_in(function)
    return bool({"zero_grad", "clip_grad_norm_", "clip_grad_value_"} & names) or (
        "grad" in names and "autograd" not in names
    )


@functools.cache
def touches_data(cls: type) -> bool:
    """Whether the class's own methods name `.data`, through which they can edit weights unseen."""
    own = [base for base in cls.__mro__ if not is_defined_in(base, "torch", "transformers", "builtins")]
    methods = [each for base in own for name, each in vars(base).items() if not is_initialiser(name)]
    return any("data" in names_in(method) for method in methods if inspect.isfunction(method))


def needs_whole_tensors(optimizer_class: Any) -> bool:
    names = [base.__name__ for base in getattr(optimizer_class, "__mro__", ())]
    return any(has_word(name, _NEEDS_WHOLE_TENSORS) or name.lower() in ("sam", "asam") for name in names)


# Whoever called the function that calls one of these


def caller() -> FrameType:
    return sys._getframe(2)


def caller_keeps_records() -> bool:
    return sys._getframe(2).f_code.co_name in _BOOKKEEPING


def caller_is_in(*packages: str) -> bool:
    return _is_within(str(sys._getframe(2).f_globals.get("__name__")), packages)


# Whoever reads a local parameter's gradient


class Reader(enum.Enum):
    CLIPPER = enum.auto()
    LOSS_SCALER = enum.auto()
    TORCHS_ZERO_GRAD = enum.auto()
    TORCHS_OPTIMIZER = enum.auto()
    OTHER_OPTIMIZER = enum.auto()
    OTHER = enum.auto()


_READERS: dict[CodeType, Reader] = {}


def reader_in(frame: FrameType) -> Reader:
    return _READERS.get(frame.f_code) or _READERS.setdefault(frame.f_code, _classify(frame))


def _classify(frame: FrameType) -> Reader:
    module = frame.f_globals.get("__name__", "")
    is_torchs = _is_within(module, ["torch.optim"])
    if module == "torch.nn.utils.clip_grad":
        return Reader.CLIPPER
    if module in _LOSS_SCALERS:
        return Reader.LOSS_SCALER
    if has_word(frame.f_code.co_name, ("zerograd", "zerograds")):
        return Reader.TORCHS_ZERO_GRAD if is_torchs else Reader.OTHER
    if optimizer_in(frame) is None:
        return Reader.OTHER
    return Reader.TORCHS_OPTIMIZER if is_torchs else Reader.OTHER_OPTIMIZER


def _function_of(frame: FrameType) -> FrameType:
    """From a comprehension, the function is one frame up."""
    return frame.f_back if frame.f_code.co_name.startswith("<") and frame.f_back else frame


def optimizer_in(frame: FrameType) -> Any:
    frame = _function_of(frame)
    owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
    is_optimizer = hasattr(type(owner), "step") and hasattr(owner, "param_groups") and hasattr(owner, "state")
    return owner if is_optimizer else None


def sets_to_none(zero_grad: FrameType) -> bool:
    return bool(zero_grad.f_locals.get("set_to_none"))


# OpenMMLab's hooks and runners


def mentions_the_model(function: Any) -> bool:
    return not names_in(function).isdisjoint(("model", "optimizer", "optim_wrapper", "state_dict", "save_checkpoint"))


def own_gradient_averaging(function: Any) -> str | None:
    """The name by which it averages gradients, unless that is mmcv's own, which is patched to leave shards alone."""
    known = inspect.unwrap(function).__globals__
    return next((n for n in names_in(function) & _AVERAGES_GRADIENTS if not hasattr(known.get(n), "__wrapped__")), None)
