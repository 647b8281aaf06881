"""What peft's `save_pretrained` would keep of a checkpoint.

Resized embeddings are kept if the base model's config is in a folder or in the hub's cache. With `--model`, so are
layers that were unfrozen by hand.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
from pathlib import Path
from typing import Any, Callable, Optional

from anyshard.errors import ShardingError, some_of
from anyshard.formats import adapters
from anyshard.formats.contents import Contents
from anyshard.formats.manifest import read_json

# The methods that peft saves by choosing and renaming tensors, with what the names of those have in them.
_METHODS = {
    "LORA": ".lora_",
    "IA3": ".ia3_",
    "LOHA": ".hada_",
    "LOKR": ".lokr_",
    "OFT": ".oft_",
    "BOFT": ".boft_",
    "PROMPT_TUNING": adapters.PROMPT,
    "PREFIX_TUNING": adapters.PROMPT,
}
#: From a model's config, the name of its input embedding within its trunk, and that one's length.
FindEmbedding = Callable[[dict[str, Any]], Optional[tuple[str, int]]]
_ASK_PEFT = "Load the checkpoint into the model, and call its save_pretrained()."


def has_adapter(contents: Contents) -> bool:
    """Of any method. Some models have such names of their own, so this is no proof."""
    return _is_pefts_file(contents) or any(
        adapters.is_adapters(name) or ".base_layer." in name or name.startswith((adapters.PREFIX, "prompt_encoder."))
        for name in contents.tensors
    )


def adapter_of(contents: Contents, settings: dict[str, Any], model: Any, find_embedding: FindEmbedding) -> Contents:
    """`settings` is the adapter's config. `model` is the one that was trained, or None."""
    names = list(contents.tensors)
    if not _is_pefts_file(contents):
        _require_known_method(names, settings)
        if not adapters.is_adapter_alone(names):
            names = _without_frozen(contents, settings, model, find_embedding)
            contents.notes.append(
                "The model under the adapter is left out, as peft leaves it out. Load the adapter onto that very model."
            )
    if model is not None:
        _require_trained(contents, model)
    prefix = _missing_prefix(names, model)
    tensors = {prefix + adapters.saved_name(name): contents.tensors[name] for name in names}
    if len(tensors) < len(names):
        raise ShardingError("The checkpoint has several adapters, and a folder holds one. Write a .safetensors file.")
    return dataclasses.replace(contents, tensors=tensors, versions={})


def _is_pefts_file(contents: Contents) -> bool:
    return any(path.name.lower().startswith("adapter_model.") for path in contents.files)


def _require_known_method(names: list[str], settings: dict[str, Any]) -> None:
    method = str(settings.get("peft_type"))
    if method not in _METHODS:
        raise ShardingError(f"Only peft knows how to save an adapter whose peft_type is {method}. {_ASK_PEFT}")
    if any(name.startswith("prompt_encoder.") and not adapters.is_adapters(name) for name in names):
        raise ShardingError(f"peft computes this adapter's prompt with a network when it saves. {_ASK_PEFT}")
    if not any(_METHODS[method] in adapters.saved_name(name) for name in names):
        raise ShardingError(
            f"{adapters.CONFIG} describes a {method} adapter, and the checkpoint has none. Pass the peft model that "
            "was trained as --model."
        )


def _without_frozen(
    contents: Contents, settings: dict[str, Any], model: Any, find_embedding: FindEmbedding
) -> list[str]:
    names, bias = list(contents.tensors), str(settings.get("bias"))
    kept = {name for name in names if adapters.is_adapters(name)}
    if bias == "all":
        kept.update(name for name in names if name.endswith(".bias"))
    elif bias.endswith("_only"):
        kept.update(name for name in names if name.endswith(".base_layer.bias"))
    if model is not None:  # peft loads whatever its file has, so a layer that was unfrozen by hand can stay
        kept.update(name for name, parameter in model.named_parameters() if parameter.requires_grad)
    if config := _base_config(str(settings.get("base_model_name_or_path") or "")):
        length = _new_vocabulary(contents, config, find_embedding)
        # peft saves resized embeddings too.
        resized = [name for name, tensor in contents.tensors.items() if tensor.shape[:1] == (length,)]
        kept.update(name for name in resized if ".original_module." not in name)
    return [name for name in names if name in kept]


def _new_vocabulary(contents: Contents, config: dict[str, Any], find_embedding: FindEmbedding) -> int | None:
    """None if the embeddings have the length that `config` gives them."""
    lengths = {name: tensor.shape[0] for name, tensor in contents.tensors.items() if len(tensor.shape) == 2}
    if embedding := find_embedding(config):
        layer, first = embedding
        own = {
            length for name, length in lengths.items() if f".{layer}." in f".{name}" and not adapters.is_adapters(name)
        }
        if own:
            return None if first in own else max(own)
    # A model with its own code cannot be built here. The nearest length is the likeliest.
    size = (config.get("text_config") or config).get("vocab_size")
    if not isinstance(size, int) or size in lengths.values():
        return None
    return min(lengths.values(), key=lambda each: abs(each - size), default=None)


def _base_config(base: str) -> dict[str, Any] | None:
    """That of the model under the adapter, if it is in a folder or in the hub's cache."""
    if not base:
        return None
    path: object = os.path.join(base, "config.json")
    if not os.path.isdir(base):
        with contextlib.suppress(ImportError, ValueError):
            path = importlib.import_module("huggingface_hub").try_to_load_from_cache(base, "config.json")
    config = read_json(Path(path)) if isinstance(path, str) and os.path.isfile(path) else None
    return config if isinstance(config, dict) else None


def _require_trained(contents: Contents, model: Any) -> None:
    if not getattr(model, "peft_config", None):
        return
    found = {adapters.saved_name(name) for name in contents.tensors}
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    lacking = [name for name in trained if adapters.is_adapters(name) and adapters.saved_name(name) not in found]
    if lacking:
        raise ShardingError(f"The checkpoint lacks {some_of(lacking, 3)} of --model. Build it as it was trained.")


def _missing_prefix(names: list[str], model: Any) -> str:
    """peft ignores a tensor that is not named as in a `PeftModel`."""
    if any(name.startswith("base_model.") or adapters.saved_name(name) == adapters.PROMPT for name in names):
        return ""
    if getattr(model, "peft_config", None):  # the adapter was put into the model itself
        return adapters.PREFIX
    owners = [name.partition(f".{adapters.PREFIX}")[0] for name in names if f".{adapters.PREFIX}" in name]
    repair = f"Pass --select {owners[0]}" if owners else "Pass the model with its adapter as --model"
    raise ShardingError(
        f"peft would load none of {some_of(names, 3)}: its names start with {adapters.PREFIX!r}. {repair}."
    )
