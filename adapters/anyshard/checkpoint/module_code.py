"""The code that a module has of its own for loading and saving, which a load must run.

Our saves hold the tensors as the modules do. So where a part of the model has code for both saving and loading, a load
passes the tensors through that part's `state_dict()` first, which with local parameters gathers the part. Our saves
without versions, and distributed checkpoints, count as current. Other files without `_metadata` have none, as in torch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator
from typing import Any, Callable

from torch import nn

from anyshard.front import behind_fronts as behind_fronts
from anyshard.plan.names import WRAPPED

_Code = Callable[..., Any]
#: A batch norm's buffer, which old state dicts lack.
COUNTER = "num_batches_tracked"
#: Under this attribute, a function that we set on a module has the one that the module had there.
REPLACES = "_anyshard_replaces"


def plain_modules(root: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each after the prefix of its keys in the plain model's state dict."""
    yield prefix, root
    for name, child in root._modules.items():
        if child is not None:
            yield from plain_modules(child, prefix if name in WRAPPED else f"{prefix}{name}.")


def is_wrapper(module: nn.Module) -> bool:
    """One of torch's. Its own code only adds its part to the names, and ours are the plain ones."""
    return any(name in module._modules for name in WRAPPED)


def _is_ours(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith("anyshard.")


def _overrides(module: nn.Module, method: str) -> list[_Code]:
    if is_wrapper(module):
        return []
    module = behind_fronts(module)
    classes = type(module).__mro__
    found = (vars(owner).get(method) for owner in (module, *classes[: classes.index(nn.Module)]))
    found = (getattr(code, REPLACES, code) for code in found)
    return [code for code in found if code is not None and not _is_ours(code)]


def pre_hooks(module: nn.Module) -> list[_Code]:
    hooks = [hook for hook in module._load_state_dict_pre_hooks.values() if not _is_ours(hook)]
    if hooks and is_wrapper(module):
        renaming = getattr(type(module), "_pre_load_state_dict_hook", None)
        return [hook for hook in hooks if getattr(hook, "hook", hook) is not renaming]
    return hooks


def post_hooks(module: nn.Module) -> list[_Code]:
    return [hook for hook in module._load_state_dict_post_hooks.values() if not _is_ours(hook)]


def edits_keys(module: nn.Module, prefix: str, keys: Container[str]) -> bool:
    """Whether it has code that gets the state dict. A batch norm's only adds the counter, if that is missing."""
    overrides = _overrides(module, "_load_from_state_dict")
    is_batch_norm = overrides == [nn.BatchNorm1d._load_from_state_dict]
    if is_batch_norm and (prefix + COUNTER in keys or not module.track_running_stats):
        overrides = []
    return bool(overrides or pre_hooks(module))


def overrides_loading(module: nn.Module) -> bool:
    return bool(_overrides(module, "_load_from_state_dict"))


def entry_overrides(module: nn.Module) -> list[_Code]:
    """Of `load_state_dict` itself. torch runs only those of the module that it is called on."""
    return _overrides(module, "load_state_dict")


def sets_extra_state(module: nn.Module) -> bool:
    return type(behind_fronts(module)).set_extra_state is not nn.Module.set_extra_state


def edits_state_dict(module: nn.Module) -> bool:
    """Whether its state dict may be other than its parameters and buffers."""
    if is_wrapper(module):
        return False
    has_hooks = not all(map(_is_ours, module._state_dict_hooks.values()))
    return has_hooks or bool(_overrides(module, "_save_to_state_dict") or _overrides(module, "state_dict"))


@contextlib.contextmanager
def after_pre_hooks(module: nn.Module, hook: _Code) -> Iterator[None]:
    """In this block `hook` runs after the user's hooks, and before our others."""
    hooks = module._load_state_dict_pre_hooks
    ours = [key for key, each in hooks.items() if _is_ours(each)]
    with module._register_load_state_dict_pre_hook(hook):  # type: ignore[no-untyped-call]
        for key in ours:
            hooks.move_to_end(key)  # type: ignore[attr-defined]
        yield
