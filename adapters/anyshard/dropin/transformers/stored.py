"""A hub model's weights, opened but not read, under the names that the model has."""

from __future__ import annotations

import importlib
import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Callable

from transformers.utils.hub import cached_file

from anyshard.checkpoint.contents import StoredTensor
from anyshard.checkpoint.detect import open_pretrained
from anyshard.errors import ShardingError

_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def open_weights(name: str, hub: Mapping[str, Any]) -> dict[str, StoredTensor]:
    for file in _FILES:
        found = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
        if found is not None:
            if file.endswith(".json"):
                for part in sorted(set(json.loads(Path(found).read_bytes())["weight_map"].values())):
                    cached_file(name, part, **hub)
            return open_pretrained(Path(found)).tensors
    raise ShardingError(f"{name!r} has none of {', '.join(_FILES)}. Pass a model that has PyTorch weights.")


def by_model_name(model: Any, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """A name that the model has no place for stays as it is."""
    known, rename, prefix = model.state_dict(keep_vars=True), _renamer(model), f"{model.base_model_prefix}."

    def place(key: str) -> str:
        # A checkpoint with a head also loads into the bare model, and the other way round.
        guesses = (each for name in (rename(key), key) for each in (name, name.removeprefix(prefix), prefix + name))
        return next((guess for guess in guesses if guess in known), key)

    return {place(key): tensor for key, tensor in stored.items()}


def _renamer(model: Any) -> Callable[[str], str]:
    if importlib.util.find_spec("transformers.conversion_mapping") is None:  # before transformers 5
        return lambda key: next((key.replace(old, new) for old, new in _OLD_ENDINGS.items() if key.endswith(old)), key)
    loading = importlib.import_module("transformers.core_model_loading")
    steps = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    model._weight_conversions = steps  # save_pretrained goes by these to write the names that it read
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]

    def rename(key: str) -> str:
        renamed, converted = loading.rename_source_key(key, renamings, converters)
        if converted is not None:
            raise ShardingError(
                f"transformers splits or merges {key!r} while it loads this model, which needs whole tensors. Load it "
                "with transformers' own from_pretrained, and wrap that in ShardedModel."
            )
        return str(renamed)

    return rename
