"""A model of diffusers, such as a UNet, a diffusion transformer or an autoencoder. A pipeline has several."""

from __future__ import annotations

import importlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.utils.hub import cached_file

from anyshard.dropin.transformers.stored import open_weights
from anyshard.errors import ShardingError, did_you_mean
from anyshard.formats.contents import StoredTensor
from anyshard.plan.meta import parameters_on_meta

_FILES = [f"diffusion_pytorch_model.{kind}{index}" for kind in ("safetensors", "bin") for index in ("", ".index.json")]


def saved_config(name: str, hub: Mapping[str, Any]) -> dict[str, Any] | None:
    """None unless diffusers has written it."""
    found = cached_file(name, "config.json", _raise_exceptions_for_missing_entries=False, **hub)
    if found is None and cached_file(name, "model_index.json", _raise_exceptions_for_missing_entries=False, **hub):
        raise ShardingError(f"{name!r} is a pipeline. Name one of its models, as with subfolder='unet'.")
    config = json.loads(Path(found).read_bytes()) if found else {}
    return config if "_class_name" in config else None


def build(name: str, config: dict[str, Any], model_class: Any, dtype: torch.dtype, settings: Mapping[str, Any]) -> Any:
    diffusers = importlib.import_module("diffusers")
    if model_class in (None, getattr(diffusers, "AutoModel", None)):
        model_class = getattr(diffusers, config["_class_name"], None)
    if model_class is None or config.get("quantization_config"):
        raise ShardingError(f"{name!r} is quantised, or of a class that diffusers lacks. Pass model_class.")
    with parameters_on_meta():
        model, unused = model_class.from_config(config, return_unused_kwargs=True, **settings)
    for key in settings.keys() & unused.keys():
        raise ShardingError(
            f"{key!r} is no option of anyshard or of {model_class.__name__}.{did_you_mean(key, config)}"
        )
    kept = getattr(model, "_keep_in_fp32_modules", None) or ()
    stored = model.state_dict(keep_vars=True)
    for key, tensor in stored.items():
        if tensor.is_floating_point() and set(key.split(".")).isdisjoint(kept):
            tensor.data = tensor.data.to(dtype)
    return model


def open_by_model_name(name: str, model: Any, hub: Mapping[str, Any]) -> dict[str, StoredTensor]:
    stored = dict(open_weights(name, hub, _FILES))
    if hasattr(model, "_fix_state_dict_keys_on_load"):  # the old names of attention layers
        model._fix_state_dict_keys_on_load(stored)
    return stored
