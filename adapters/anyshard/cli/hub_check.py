"""Whether transformers or diffusers would load these tensors into the model that a config describes.

Both leave a weight that they do not find at random, so the names are compared with those of a model with no memory.
It is built by the installed library's own class, or by `--model`. Nothing from beside the checkpoint is imported.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
from typing import Any, Callable

from anyshard.cli.factory import as_users_code
from anyshard.errors import ShardingError, some_of
from anyshard.formats.contents import Contents, StateDict, StoredTensor
from anyshard.formats.equality import same_bits
from anyshard.formats.export.hub_folder import CONFIG, DIFFUSERS_CLASS, is_hub_model
from anyshard.formats.export.peft_adapter import has_adapter
from anyshard.plan.meta import parameters_on_meta

# These can name code on the hub, and none changes a weight's name.
_CODE_KEYS = re.compile(r"auto_map|_?\w+_implementation\w*")
# Earlier releases saved these, and later ones compute them.
_COMPUTED = (r"rotary_emb\.inv_freq$", r"position_ids$", r"\.attn\.(masked_)?bias$")


def require_loadable(contents: Contents, settings: dict[str, Any], given: Any) -> None:
    """`settings` is the config, and `given` is `--model` or None."""
    problems, notes = [], []
    for build in _builders(settings, given):
        try:
            model = build()
            unused = _fit(model, contents)
        except ShardingError as problem:
            problems.append(problem)
            continue
        if not unused:
            return
        notes.append(f"{type(model).__name__} has no place for {some_of(unused)}, and ignores them.")
    if not notes:
        raise problems[0]
    contents.notes.append(notes[0])


def find_embedding(settings: dict[str, Any]) -> tuple[str, int] | None:
    """The input embedding's name within the model's trunk, and its length. None if that cannot be told."""
    try:
        model = _builders({key: each for key, each in settings.items() if key != "quantization_config"}, None)[0]()
        embedding = model.get_input_embeddings()
        name = next(name for name, module in model.base_model.named_modules() if module is embedding)
        return name, len(embedding.weight)
    except (ShardingError, NotImplementedError, AttributeError, StopIteration):
        return None


def _fit(model: Any, contents: Contents) -> list[str]:
    """Returns the tensors that it does without."""
    stored = _by_model_name(model, contents.tensors)
    if problem := _problem(model, stored):
        raise ShardingError(f"{problem} {_repair(contents, model)}")
    return _unused(model, stored)


def _builders(settings: dict[str, Any], given: Any) -> list[Callable[[], Any]]:
    """At least one. There are several if the config does not say which head was saved."""
    if is_hub_model(given):
        return [lambda: given]
    owner = "diffusers" if DIFFUSERS_CLASS in settings else "transformers"
    is_installed = importlib.util.find_spec(owner) is not None
    if is_installed and not settings.get("quantization_config"):
        with as_users_code(f"Looking up the class of {CONFIG} in {owner}"):
            classes = _diffusers_classes(settings) if owner == "diffusers" else _transformers_classes(settings)
        if classes:
            return [functools.partial(_build, each, settings) for each in classes]
    if given is None:
        cause = f"{CONFIG} describes no unquantised model of {owner}" if is_installed else f"{owner} is not installed"
        raise ShardingError(
            f"The folder might not open, and that cannot be checked: {cause}. Pass the model as --model, or write a "
            ".safetensors file."
        )
    if inner := [name for name, module in given.named_modules() if is_hub_model(module)]:
        raise ShardingError(f"--model only holds a model of {owner}. Pass --select {inner[0]}.")
    return [lambda: given]


def _build(model_class: Any, settings: dict[str, Any]) -> Any:
    with as_users_code(f"Building {model_class.__name__} from {CONFIG}"), parameters_on_meta():
        if DIFFUSERS_CLASS in settings:
            return model_class.from_config(_without_code(settings))
        config_class = importlib.import_module("transformers").CONFIG_MAPPING[settings["model_type"]]
        return model_class._from_config(config_class.from_dict(_without_code(settings)), attn_implementation="eager")


def _diffusers_classes(settings: dict[str, Any]) -> list[Any]:
    diffusers = importlib.import_module("diffusers")
    found = getattr(diffusers, settings[DIFFUSERS_CLASS], None)
    return [found] if isinstance(found, type) and issubclass(found, diffusers.ModelMixin) else []


def _transformers_classes(settings: dict[str, Any]) -> list[Any]:
    if "model_type" not in settings:
        return []
    transformers = importlib.import_module("transformers")
    kind, names = settings["model_type"], list(settings.get("architectures") or ())
    if kind not in transformers.CONFIG_MAPPING:
        return []
    if not names:
        tables = vars(importlib.import_module("transformers.models.auto.modeling_auto"))
        for key, table in tables.items():
            if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", key) and kind in table:
                names += [table[kind]] if isinstance(table[kind], str) else table[kind]
    found = [getattr(transformers, name, None) for name in dict.fromkeys(names)]
    return [each for each in found if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)]


def _without_code(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_code(item) for key, item in value.items() if not _CODE_KEYS.fullmatch(key)}
    return value


def _by_model_name(model: Any, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Each library renames the keys of older releases as it loads."""
    if hasattr(model, "base_model_prefix"):
        from anyshard.dropin.transformers.stored import by_model_name

        with as_users_code(f"Fitting the tensors to {type(model).__name__}"):
            return by_model_name(model, StateDict(tensors))
    renamed = dict(tensors)
    if hasattr(model, "_fix_state_dict_keys_on_load"):
        model._fix_state_dict_keys_on_load(renamed)
    return renamed


def _problem(model: Any, stored: dict[str, StoredTensor]) -> str | None:
    owner = type(model).__name__
    state = {name: each for name, each in model.state_dict(keep_vars=True).items() if hasattr(each, "shape")}
    found: dict[int, str] = {}
    for name in (name for name in state if name in stored):
        if stored[name].shape != tuple(state[name].shape):
            return f"{name!r} has shape {stored[name].shape}, and {tuple(state[name].shape)} in {owner}."
        first = found.setdefault(id(state[name]), name)
        if first != name and not same_bits(stored[first], stored[name]):
            return f"{owner} ties {name!r} to {first!r}, and the checkpoint has them apart."
    optional = (*_COMPUTED, r"num_batches_tracked$", *(getattr(model, "_keys_to_ignore_on_load_missing", None) or ()))
    missing = [name for name, each in state.items() if id(each) not in found and not _matches(name, optional)]
    unused = _unused(model, stored)
    if missing:
        instead = f" It has {some_of(unused, 3)}, which that lacks." if unused else ""
        return f"{owner} would load without {some_of(missing, 3)}, which the checkpoint lacks.{instead}"
    if inner := [name for name in unused if not _is_of_a_head(model, name)]:
        return f"{owner} would load without the checkpoint's {some_of(inner, 3)}, and compute something else."
    return None


def _unused(model: Any, stored: dict[str, StoredTensor]) -> list[str]:
    known = {*model.state_dict(keep_vars=True), *dict(model.named_buffers())}
    ignored = (*_COMPUTED, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()))
    return [name for name in stored if name not in known and not _matches(name, ignored)]


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _is_of_a_head(model: Any, name: str) -> bool:
    """Whether it lies beside the model's layers, as a second head does, and not in them."""
    base, module, is_in_base = getattr(model, "base_model", model), model, False
    for part in name.split(".")[:-1]:
        if part not in module._modules or module._modules[part] is None:
            break
        is_in_base = is_in_base or module is base
        module = module._modules[part]
    return not is_in_base and bool(module._modules)


def _repair(contents: Contents, model: Any) -> str:
    if has_adapter(contents):
        return (
            "If that is an adapter of peft's, put its adapter_config.json beside the checkpoint, or pass the peft "
            "model as --model."
        )
    first = next(iter(model.state_dict(keep_vars=True)), "")
    if children := [name.removesuffix(f".{first}") for name in contents.tensors if name.endswith(f".{first}")]:
        return f"Pass --select {children[0]}."
    return "Pass the model that was trained as --model, or write a .safetensors file."
