"""All of a folder for transformers, diffusers or peft: weights, config, tokenizer and chat templates."""

from __future__ import annotations

import fnmatch
import json
import tempfile
from pathlib import Path
from typing import Any, Callable

from anyshard.errors import ShardingError
from anyshard.formats import adapters
from anyshard.formats.contents import Contents
from anyshard.formats.export.folder import OutputFolder
from anyshard.formats.export.peft_adapter import FindEmbedding, adapter_of, has_adapter
from anyshard.formats.export.pretrained import write_pretrained, write_safetensors
from anyshard.formats.manifest import damaged, read_json, reading, refuse_lfs_pointer
from anyshard.formats.sink import write_file
from anyshard.formats.storage import Location

CONFIG = "config.json"
#: The key that only a config of diffusers has.
DIFFUSERS_CLASS = "_class_name"
_COMPANIONS = (
    *("*config.json", "*tokenizer*", "*vocab*.json", "vocab.*", "merges.txt", "*_tokens*.json", "chat_template*"),
    *("*.model", "*.tiktoken", "*.spm", "bpe.codes", "normalizer.json", "tekken.json"),
    *("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py", "feature_extraction_*.py"),
)
_TEMPLATES = "additional_chat_templates"
_VERLS_FOLDERS = ("huggingface", "lora_adapter")


def write_hub_folder(
    contents: Contents,
    folder: OutputFolder,
    model: Any,
    dtype_name: str | None,
    require_loadable: Callable[[Contents, dict[str, Any], Any], None],
    find_embedding: FindEmbedding,
) -> None:
    """The weights come last, as their presence is what makes a folder in an object store a model."""
    sources = _beside(contents)
    with tempfile.TemporaryDirectory() as scratch:
        paths = sources | _from_model(model, Path(scratch))
        is_adapter = adapters.CONFIG in paths and has_adapter(contents)
        # transformers takes any folder with an adapter's config for an adapter, and peft the other way round.
        paths.pop(CONFIG if is_adapter else adapters.CONFIG, None)
        settings = _settings(contents, paths.get(adapters.CONFIG if is_adapter else CONFIG))
        files = {name: _read(path) for name, path in paths.items()}
    if is_adapter:
        contents = adapter_of(contents, settings, model, find_embedding)
    else:
        settings = _edited(settings, model, dtype_name)
        require_loadable(contents, settings, model)
    # The libraries read UTF-8 only.
    files[adapters.CONFIG if is_adapter else CONFIG] = json.dumps(settings, indent=2).encode()
    for name, data in files.items():
        write_file(folder.new_file(name), data)
    copied = [sources[name] for name in files if name in sources]
    contents.left_out[:] = [p for p in contents.left_out if not any(p in (each, each.parent) for each in copied)]
    if is_adapter:
        write_safetensors(contents, folder.new_file("adapter_model.safetensors"))
    else:
        write_pretrained(contents, folder, "diffusion_pytorch_model" if DIFFUSERS_CLASS in settings else "model")


def is_hub_model(model: Any) -> bool:
    """Whether it is a model of transformers or diffusers."""
    return hasattr(model, "save_config") or _is_of_transformers(model)


def _is_of_transformers(model: Any) -> bool:
    return hasattr(model, "save_pretrained") and hasattr(getattr(model, "config", None), "save_pretrained")


def _settings(contents: Contents, config: Location | None) -> dict[str, Any]:
    if config is None:
        name = adapters.CONFIG if has_adapter(contents) else CONFIG
        raise ShardingError(
            f"The folder would not open without its {name}. Put that beside the checkpoint, or pass a model of "
            "transformers, diffusers or peft as --model. For the weights alone, write a .safetensors file."
        )
    settings = read_json(config)
    if not isinstance(settings, dict):
        raise damaged(config, "it holds no JSON object")
    return settings


def _read(path: Location) -> bytes:
    with reading(path):
        refuse_lfs_pointer(path)
        return path.read_bytes()


def _beside(contents: Contents) -> dict[str, Location]:
    found: dict[str, Location] = {}
    if contents.folder is None:
        return found
    for home in (*(contents.folder / name for name in _VERLS_FOLDERS), contents.folder):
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
    if _is_of_transformers(model):
        model.config.save_pretrained(str(scratch))
    elif is_hub_model(model):
        model.save_config(str(scratch))
    if configs := getattr(model, "peft_config", None):
        active = getattr(model, "active_adapter", None)  # a method, in transformers
        configs[active if isinstance(active, str) else next(iter(configs))].save_pretrained(str(scratch))
    return {path.name: path for path in scratch.iterdir()}


def _edited(settings: dict[str, Any], model: Any, dtype_name: str | None) -> dict[str, Any]:
    edited = settings | {key: dtype_name for key in ("dtype", "torch_dtype") if dtype_name and key in settings}
    edited.pop("transformers_weights", None)  # the name of the source's file
    if _is_of_transformers(model):
        edited["architectures"] = [type(model).__name__]
    return edited
