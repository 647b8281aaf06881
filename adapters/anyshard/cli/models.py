"""The MODEL argument: a factory, or a transformers name or folder."""

from __future__ import annotations

import importlib
import math
import os
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from anyshard.cli.factory import as_module, as_users_code, find_function, names_a_function
from anyshard.errors import ShardingError
from anyshard.plan.meta import parameters_on_meta, replacing_parameters
from anyshard.plan.packed import stored_tensor, will_be_packed
from anyshard.state import move_to

_CONSTRUCTORS = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
_LARGE = 1 << 24
_MAX_REAL_BYTES = 1 << 30


def model_with_weights(spec: str) -> Any:
    if names_a_function(spec):
        return find_function(spec)()
    with as_users_code(f"Loading {spec!r} as a transformers model"):
        model_class, config = _read_config(spec)
        if getattr(config, "quantization_config", None):
            raise ShardingError(f"{spec!r} is quantised, and so cannot train. Name a factory that adds adapters to it.")
        importlib.import_module("transformers").logging.disable_progress_bar()  # each rank loads it many times
        model = model_class.from_pretrained(os.path.expanduser(spec), config=config, trust_remote_code=False)
        return model.float().train()


def model_without_weights(spec: str) -> nn.Module:
    if not names_a_function(spec):
        with as_users_code(f"Reading {spec!r} as a transformers name or folder"):
            model_class, config = _read_config(spec)
            build = getattr(model_class, "from_config", None) or model_class._from_config
            with _LargeTensorsOnMeta(), parameters_on_meta():
                model = as_module(build(config).float(), spec)
            if getattr(config, "quantization_config", None):
                importlib.import_module("anyshard.dropin.transformers.quantising").quantise_blanks(model)
            return model
    factory, action = find_function(spec), f"Calling {spec!r} with no arguments"
    try:
        with as_users_code(action), _LargeTensorsOnMeta(), parameters_on_meta():
            model = factory()
            if any(
                will_be_packed(each) and stored_tensor(each).is_meta for each in as_module(model, spec).parameters()
            ):
                raise ShardingError(f"{spec!r} has quantised weights, whose size is known only once they have values.")
    except ShardingError as error:  # it may read its weights, which a small model can afford
        with as_users_code(action), replacing_parameters(_Allowance(error).spend):
            model = factory()
    move_to(as_module(model, spec), torch.device("cpu"))  # which some weights are quantised by
    return as_module(model, spec)


def _read_config(name: str) -> tuple[Any, Any]:
    if name.startswith((".", "~", os.sep)) and not os.path.exists(os.path.expanduser(name)):
        raise ShardingError(f"{name!r} does not exist.")
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise ShardingError(
            f"{name!r} is not file.py:factory or package.module:factory, and a transformers name or folder needs "
            "anyshard's 'transformers' extra."
        ) from error
    try:
        config = transformers.AutoConfig.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
    except ValueError as error:
        if "trust_remote_code" in str(error):  # its advice is an argument that these commands lack
            raise _needs_own_code(name) from error
        raise
    kind = type(config)
    is_decoder = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    has_head = is_decoder and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    saved_class = (config.architectures or ["AutoModelForCausalLM" if has_head else "AutoModel"])[0]
    model_class = getattr(transformers, saved_class, None)
    # The file chooses this name, so it must lead to a model and to nothing else that the package exports.
    is_model = isinstance(model_class, type) and issubclass(model_class, nn.Module)
    if config.architectures and not is_model:
        raise _needs_own_code(name)
    return model_class, config


def _needs_own_code(name: str) -> ShardingError:
    return ShardingError(
        f"{name!r} needs a class that transformers lacks, and remote code is never run. Build the model in a "
        "function, and name that as file.py:factory."
    )


class _LargeTensorsOnMeta(TorchFunctionMode):
    """A weight is made before it is registered, and a single one can be larger than this machine's memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CONSTRUCTORS:
            shape = kwargs.get("size", args[0] if args and isinstance(args[0], (tuple, list)) else args)
            if math.prod(shape) >= _LARGE:
                kwargs = {**kwargs, "device": "meta"}
        return func(*args, **kwargs)


class _Allowance:
    """Stops a factory that needs real weights before they fill the memory."""

    def __init__(self, error_on_meta: Exception) -> None:
        self._left, self._error_on_meta = _MAX_REAL_BYTES, error_on_meta

    def spend(self, parameter: nn.Parameter) -> nn.Parameter:
        self._left -= parameter.numel() * parameter.element_size()
        if self._left < 0:
            raise ShardingError(
                f"The model has over {_MAX_REAL_BYTES >> 30} GiB of weights, and cannot be built without them. Name a "
                f"factory that neither loads, reads nor moves its weights. On the meta device: {self._error_on_meta}"
            )
        return parameter
