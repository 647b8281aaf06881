"""Tells the weights, the optimizers and the rest apart in what a trainer saved."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from anyshard.formats.contents import StateDict, StoredTensor
from anyshard.formats.foreign.conventions import has_word, is_random_state
from anyshard.formats.foreign.records import CLASS, is_unreadable_tensor
from anyshard.formats.hints import dotted

_WEIGHTS = ("model", "state_dict", "model_state_dict", "model_state", "module", "net", "network", "weights")
_WRAPPERS = frozenset(
    ("_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module", "_orig_mod", "_forward_module")
)
_FAIRSCALE_METADATA = ("shard_metadata", "fsdp_metadata")
_OPTIMIZER = ("state", "param_groups", "param_id_map", "uncollected_local_ids", "anyshard_whole_state")
_SEARCH_DEPTH = 3


@dataclasses.dataclass
class Sections:
    #: The state dict, with names as saved.
    weights: StateDict
    #: The keys of the state dicts, if they are none of the usual ones. With several, each prefixes its names.
    containers: list[str]
    optimizers: dict[str, dict[str, Any]]
    fairscale_metadata: Any
    extra: dict[Any, Any]


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def split(tree: Any) -> Sections:
    """Takes `tree` apart."""
    tree = tree if isinstance(tree, dict) else {}
    if isinstance(tree.get("param_groups"), list) and not _usual_key(tree):  # an optimizer's file
        tree = {"optimizer": tree}
    optimizers = take_optimizers(tree)
    metadata = next((tree.pop(key) for key in _FAIRSCALE_METADATA if isinstance(tree.get(key), dict)), None)
    weights, containers = (StateDict(), []) if is_random_state(tree) else _take_weights(tree)
    return Sections(weights, containers, optimizers, metadata, tree)


def tidied(extra: dict[Any, Any]) -> Any:
    """`convert` writes the extra under that key."""
    inner = extra["extra"] if extra.keys() in ({"extra"}, {"extra", "extra_by_rank"}) else extra
    return None if isinstance(inner, dict) and not inner else inner


def take_optimizers(tree: dict[Any, Any]) -> dict[str, dict[str, Any]]:
    found = dict(_take_optimizers(tree, ()))
    last_keys = [path[-1] for path in found]
    optimizers = {
        path[-1] if last_keys.count(path[-1]) == 1 else ".".join(path): optimizer for path, optimizer in found.items()
    }
    if len(found) == 1 and next(iter(found))[-2:-1] != ("optimizer",):
        optimizers = {"": next(iter(found.values()))}
    return optimizers


def _take_optimizers(parent: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """What else an optimizer's dict has, such as a loss scale, stays in the tree."""
    for key, value in list(parent.items() if isinstance(parent, dict) else enumerate(parent)):
        if not isinstance(value, (dict, list)) or not value or len(path) >= _SEARCH_DEPTH:
            continue
        if isinstance(value, dict) and type(value.get("param_groups")) is list:
            yield (*path, str(key)), {"state": {}, **{name: value.pop(name) for name in _OPTIMIZER if name in value}}
        elif isinstance(value, dict) and all(str(name).startswith(("state.", "param_groups.")) for name in value):
            yield (*path, str(key)), _unflattened(value)
            value.clear()
        elif type(value) is list or CLASS not in value:
            found = list(_take_optimizers(value, (*path, str(key))))
            yield from found
            if found and type(value) is list and all(item == {} for item in value):
                value.clear()
        if isinstance(parent, dict) and not value:
            del parent[key]


def _unflattened(flat: dict[str, Any]) -> dict[str, Any]:
    """torch's `flatten_optimizer_state_dict` has each setting once per parameter, and no groups."""
    tables: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        table, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        tables[table].setdefault(name, {})[field] = value
    groups = [{**settings, "params": [name]} for name, settings in tables["param_groups"].items()]
    return {"param_groups": groups, "state": tables["state"], "is_ungrouped": True}


def _is_tensor(value: Any) -> bool:
    return isinstance(value, StoredTensor) or is_unreadable_tensor(value)


def _is_entry(key: Any, value: Any) -> bool:
    return type(key) is str and (_is_tensor(value) or key.endswith("_extra_state"))


def _has_tensors(value: Any) -> bool:
    if not isinstance(value, dict) or CLASS in value or not all(type(key) is str for key in value):
        return False
    return any(_is_tensor(item) or _has_tensors(item) for item in value.values())


def flattened(state: dict[str, Any], prefix: str = "") -> StateDict:
    flat = StateDict()
    if isinstance(state, StateDict):
        flat.versions = {dotted(prefix, path): each for path, each in state.versions.items()}
        flat.metadata = dict(state.metadata)
    for key, value in state.items():
        if _has_tensors(value) and not key.endswith("_extra_state"):
            flat.update(inner := flattened(value, dotted(prefix, key)))
            flat.versions.update(inner.versions)
        else:
            flat[dotted(prefix, key)] = value
    return flat


def _take_weights(tree: dict[Any, Any]) -> tuple[StateDict, list[str]]:
    if key := _usual_key(tree):
        return flattened(tree.pop(key)), []
    direct = [key for key, value in tree.items() if _is_entry(key, value)]
    if not any("." in key for key in direct):
        # As in {"app": {"model": ...}}.
        outer = [name for name, value in tree.items() if isinstance(value, dict) and _usual_key(value)]
        if len(outer) == 1:
            inner = tree[outer[0]]
            weights = flattened(inner.pop(_usual_key(inner)))
            if not inner:
                del tree[outer[0]]
            return weights, []
        states = {str(name): tree[name].pop(_usual_key(tree[name])) for name in outer}
        states = states or {key: tree.pop(key) for key, value in list(tree.items()) if _is_state_dict(key, value)}
        if states:
            return flattened(states if len(states) > 1 else next(iter(states.values()))), list(states)
    weights = StateDict({key: tree.pop(key) for key in direct})
    if isinstance(tree, StateDict):
        weights.versions, weights.metadata = tree.versions, tree.metadata
    return weights, []


def _usual_key(tree: dict[Any, Any]) -> str | None:
    return next((key for key in _WEIGHTS if _has_tensors(tree.get(key))), None)


def _is_state_dict(key: Any, value: Any) -> bool:
    if type(key) is not str or has_word(key, ("rng", "rngs", "random")) or not _has_tensors(value):
        return False
    return all(_is_entry(name, item) for name, item in flattened(value).items())
