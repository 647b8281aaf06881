"""All of a folder for transformers or peft: the weights, with the config, the tokenizer and the chat templates."""

from __future__ import annotations

import dataclasses
import fnmatch
import json
import tempfile
from pathlib import Path
from typing import Any

from anyshard.errors import ShardingError
from anyshard.formats import adapters
from anyshard.formats.contents import Contents
from anyshard.formats.export.pretrained import write_adapter, write_pretrained
from anyshard.formats.manifest import read_json, reading
from anyshard.formats.sink import write_file
from anyshard.formats.storage import Location

CONFIG = "config.json"
_COMPANIONS = (
    *("*config.json", "*tokenizer*", "*vocab*.json", "vocab.*", "merges.txt", "*_tokens*.json", "chat_template*"),
    *("*.model", "*.tiktoken", "*.spm", "bpe.codes", "normalizer.json", "tekken.json"),
    *("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py", "feature_extraction_*.py"),
)
_TEMPLATES = "additional_chat_templates"


def write_hub_folder(contents: Contents, folder: Location, model: Any = None, dtype_name: str | None = None) -> None:
    """The weights come last, as their presence is what makes a folder in an object store a model."""
    with tempfile.TemporaryDirectory() as scratch:
        sources = _beside(contents)
        files = sources | _from_model(model, Path(scratch))
        is_adapter = _is_adapter_alone(contents) or (
            adapters.CONFIG in files and any(map(adapters.is_adapters, contents.tensors))
        )
        config = adapters.CONFIG if is_adapter else CONFIG
        # transformers takes any folder with an adapter's config for an adapter, and peft the other way round.
        files.pop(CONFIG if is_adapter else adapters.CONFIG, None)
        settings = read_json(files[config]) if config in files else {}
        if config not in files:
            owner = "peft" if is_adapter else "transformers"
            contents.notes.append(f"The folder has no {config}. Copy yours there, or pass a {owner} model as --model.")
        for name, source in files.items():
            with reading(source):
                data = _edited(settings, model, dtype_name) if name == CONFIG else source.read_bytes()
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_file(folder / name, data)
    copied = [sources[name] for name in files if name in sources]
    contents.left_out[:] = [p for p in contents.left_out if not any(p in (each, each.parent) for each in copied)]
    if is_adapter:
        write_adapter(_adapter_of(contents, settings), folder)
    else:
        write_pretrained(contents, folder)


def _is_adapter_alone(contents: Contents) -> bool:
    """peft's own file is one, whatever names its method gives the tensors."""
    is_pefts = any(path.name.lower().startswith("adapter_model.") for path in contents.files)
    return (is_pefts and contents.folder is not None) or adapters.is_adapter_alone(contents.tensors)


def _beside(contents: Contents) -> dict[str, Location]:
    found: dict[str, Location] = {}
    for home in (
        (contents.folder / "huggingface", contents.folder) if contents.folder else ()
    ):  # verl has that subfolder
        with reading(home):
            listed = {path.name: path for path in home.iterdir()} if home.is_dir() else {}
            if not listed.keys() & {CONFIG, adapters.CONFIG, "tokenizer_config.json"}:
                continue
            for name, path in listed.items():
                if name == _TEMPLATES and path.is_dir():
                    found |= {f"{name}/{each.name}": each for each in path.iterdir() if each.is_file()}
                elif any(fnmatch.fnmatchcase(name, pattern) for pattern in _COMPANIONS) and path.is_file():
                    found[name] = path
    return found


def _from_model(model: Any, scratch: Path) -> dict[str, Location]:
    configs = getattr(model, "peft_config", None) or {}
    active = getattr(model, "active_adapter", None)
    for config in (getattr(model, "config", None), configs.get(active if isinstance(active, str) else "default")):
        if config is not None and hasattr(config, "save_pretrained"):
            config.save_pretrained(str(scratch))
    return {path.name: path for path in scratch.iterdir()}


def _edited(settings: dict[str, Any], model: Any, dtype_name: str | None) -> bytes:
    changes: dict[str, Any] = {key: dtype_name for key in ("dtype", "torch_dtype") if dtype_name and key in settings}
    if hasattr(getattr(model, "config", None), "save_pretrained"):
        changes["architectures"] = [type(model).__name__]
    return json.dumps({**settings, **changes}, indent=2).encode()


def _adapter_of(contents: Contents, settings: dict[str, Any]) -> Contents:
    """What peft's `save_pretrained` would keep of it."""
    names = list(contents.tensors)
    if not _is_adapter_alone(contents):
        if any(name.startswith("prompt_encoder.") and not adapters.is_adapters(name) for name in names):
            raise ShardingError(
                "peft computes this adapter's prompt with a network when it saves. Load the checkpoint into the model, "
                "and call its save_pretrained()."
            )
        bias = {"all": ".bias", "lora_only": ".base_layer.bias"}.get(settings.get("bias", ""), ())
        names = [name for name in names if adapters.is_adapters(name) or name.endswith(bias)]
        contents.notes.append("The frozen model under the adapter is left out. A .safetensors output has both.")
    tensors = {adapters.saved_name(name): contents.tensors[name] for name in names}
    if len(tensors) < len(names):
        raise ShardingError("The checkpoint has several adapters, and a folder holds one. Write a .safetensors file.")
    return dataclasses.replace(contents, tensors=tensors, versions={})
