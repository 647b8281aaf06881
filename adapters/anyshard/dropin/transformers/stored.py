"""A hub model's weights, opened but not read, under the names that the model has."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Callable

from transformers.utils.hub import cached_file

from anyshard.dropin.transformers.converted import Conversion, ConverterInput
from anyshard.dropin.transformers.hooks import through_modules
from anyshard.errors import ShardingError
from anyshard.formats.contents import StateDict, StoredTensor, as_stored
from anyshard.formats.detect import open_pretrained
from anyshard.formats.manifest import read_json
from anyshard.formats.memory import is_tensor

_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_OTHER_ENDINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}


def open_weights(name: str, hub: Mapping[str, Any], files: Sequence[str] = _FILES) -> StateDict:
    for file in files:
        found = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
        if found is not None:
            if file.endswith(".json"):
                for part in sorted(set(read_json(Path(found))["weight_map"].values())):
                    cached_file(name, part, **hub)
            contents = open_pretrained(Path(found))
            extra = {key: as_stored(each) for key, each in contents.module_state.items() if is_tensor(each)}
            stored = StateDict(contents.tensors | extra)
            stored.versions, stored.files = contents.versions, contents.files
            return stored
    raise ShardingError(f"{name!r} has none of {', '.join(files)}. Pass a model that has PyTorch weights.")


def _placing(model: Any) -> Callable[..., Any]:
    """A function that gives the first of some names that the model has a place for."""
    known, prefix = model.state_dict(keep_vars=True), f"{model.base_model_prefix}."

    def place(*names: str) -> str | None:
        # A checkpoint with a head also loads into the bare model, and the other way round.
        guesses = (each for name in names for each in (name, name.removeprefix(prefix), prefix + name))
        return next((guess for guess in guesses if guess in known), None)

    return place


def by_model_name(model: Any, stored: StateDict) -> dict[str, StoredTensor]:
    """A name that the model has no place for stays as it is."""
    if importlib.util.find_spec("transformers.conversion_mapping") is None:  # before transformers 5
        place = _placing(model)
        placed = {place(_with_new_ending(key), key) or key: tensor for key, tensor in stored.items()}
        return through_modules(model, placed, stored.versions)
    steps = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    conversions, tensors = find_conversions(model, stored, steps)
    # save_pretrained goes by these to write the names that it read.
    model._weight_conversions = [step for step in steps if not hasattr(step, "was_used") or step.was_used()]
    return tensors | {name: each for conversion in conversions.values() for name, each in conversion.results().items()}


def _with_new_ending(key: str) -> str:
    return next((key.replace(old, new) for old, new in _OTHER_ENDINGS.items() if key.endswith(old)), key)


def find_conversions(
    model: Any, stored: Mapping[str, StoredTensor], steps: Sequence[Any]
) -> tuple[dict[str, Conversion], dict[str, StoredTensor]]:
    """What those steps of transformers 5 convert, and the other tensors. Both are by their names in the model."""
    loading, place = importlib.import_module("transformers.core_model_loading"), _placing(model)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    tensors, conversions = {}, dict[str, Conversion]()
    for key in sorted(stored, key=loading.dot_natural_key):  # experts are stacked in this order
        renamed, pattern = loading.rename_source_key(key, renamings, converters)
        if pattern is not None and (target := place(renamed)) is not None:
            conversion = conversions.setdefault(target, Conversion(model, converter_of[pattern], target))
            conversion.sources.append(ConverterInput(key, pattern, stored[key]))
        else:
            tensors[place(renamed, key) or key] = stored[key]
    return conversions, tensors
