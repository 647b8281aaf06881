"""A checkpoint as the nested dict that torch's own formats hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from anyshard.errors import some_of
from anyshard.formats.contents import Contents, StateDict, StoredTensor
from anyshard.formats.memory import is_instance, is_tensor


def as_tree(contents: Contents, keeps_versions: bool) -> dict[str, Any]:
    tree: dict[str, Any] = {"model": contents.tensors | contents.module_state}
    optimizers = {key: {"state": each.state, "param_groups": each.groups} for key, each in contents.optimizers.items()}
    if optimizers:
        tree["optimizer"] = optimizers.get("", optimizers) if len(optimizers) == 1 else optimizers
    tree["extra"] = {} if contents.extras[0] is None else contents.extras[0]
    if len(contents.extras) > 1:
        tree["extra_by_rank"] = contents.extras
    changed: set[str] = set()
    tree = _loadable(tree, changed)
    if changed:
        kinds = ", ".join(sorted(changed))
        contents.notes.append(f"Values of type {kinds} became lists, dicts or text, which weights_only=True opens.")
    if contents.metadata:
        contents.notes.append(
            f"The safetensors metadata {some_of(contents.metadata)} is left out: this format has none."
        )
    if keeps_versions:
        tree["model"] = StateDict(tree["model"])
        tree["model"].versions = contents.versions or contents.own_versions
    elif any(each.get("version", 1) != 1 for each in contents.versions.values()):
        contents.notes.append("The modules' versions (`_metadata`) are left out: this format has no place for them.")
    return dict(tree)


def _loadable(value: Any, changed: set[str]) -> Any:
    """Only types that `torch.load(weights_only=True)` takes on every release."""
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, StoredTensor) or is_tensor(value):
        return value
    if type(value) not in (dict, StateDict, list, tuple):
        changed.add(type(value).__name__)
    if is_instance(value, "numpy", "ndarray"):
        return _loadable(value.tolist(), changed)
    if isinstance(value, Mapping):
        keys = (_key(key, changed) for key in value)
        return {key: _loadable(item, changed) for key, item in zip(keys, value.values())}
    if isinstance(value, (list, tuple)):
        return type(value)(_loadable(item, changed) for item in value)
    if isinstance(value, (set, frozenset)):
        return _loadable(sorted(value, key=repr), changed)
    return list(value) if isinstance(value, bytes) else str(value)


def _key(key: Any, changed: set[str]) -> Any:
    loadable = _loadable(key, changed)
    return tuple(loadable) if isinstance(loadable, list) else loadable
