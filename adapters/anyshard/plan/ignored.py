"""The parameters and buffers that are left as they are: each rank has its own, with a gradient of its own."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

DDP_IGNORE_LIST = "_ddp_params_and_buffers_to_ignore"
_IGNORED, _OWNED, _OWN_NAMES = "_anyshard_ignored", "_anyshard_owned", "_anyshard_own_names"
#: A drop-in sets this attribute on a root if its original is an FSDP. Those do not read DDP's list, and leave a
#: state dict from before the wrap as it was.
FOLLOWS_FSDP = "_anyshard_follows_fsdp"
#: A drop-in sets this attribute on modules whose buffers stay on their device.
KEEPS_BUFFERS = "_anyshard_keeps_buffers"


def ignore(parameters: Iterable[torch.Tensor], is_on: bool = True) -> None:
    for parameter in parameters:
        vars(parameter)[_IGNORED] = is_on


def is_ignored(parameter: torch.Tensor) -> bool:
    return bool(vars(parameter).get(_IGNORED, False)) or is_owned(parameter)


def is_owned(parameter: torch.Tensor) -> bool:
    """Named by DDP's list or by the option. What a drop-in ignores may be another wrapper's to average."""
    return _OWNED in vars(parameter)


def mark_owned(root: nn.Module, names: set[str]) -> None:
    """Those names and DDP's list. The marks of an earlier attempt to wrap it go."""
    vars(root).pop(_OWN_NAMES, None)
    if names:
        vars(root)[_OWN_NAMES] = names
    for parameter in nn.Module.parameters(root):
        vars(parameter).pop(_OWNED, None)
    for parameter in listed_parameters(root):
        vars(parameter)[_OWNED] = True


def ignored_names(root: nn.Module) -> set[str]:
    """Those that the model asks DDP to leave alone."""
    return set(getattr(root, DDP_IGNORE_LIST, ()))


def kept_buffers(root: nn.Module) -> set[torch.Tensor]:
    return {
        each for module in root.modules() if KEEPS_BUFFERS in vars(module) for each in module.buffers(recurse=False)
    }


def own_names(root: nn.Module) -> set[str]:
    """Those that stay each rank's own when `root` is sharded."""
    listed = set() if FOLLOWS_FSDP in vars(root) else ignored_names(root)
    return listed.union(vars(root).get(_OWN_NAMES, ()))


def listed_parameters(root: nn.Module) -> set[nn.Parameter]:
    """Those with such names. As under DDP, a tied one is averaged unless all of its names are there."""
    names = own_names(root)
    if not names:
        return set()
    listed, unlisted = set[nn.Parameter](), set[nn.Parameter]()
    for prefix, module in root.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(prefix, recurse=False):
            (listed if name in names else unlisted).add(parameter)
    return listed - unlisted


def managed_parameters(root: nn.Module) -> dict[str, nn.Parameter]:
    listed = listed_parameters(root)
    named = nn.Module.named_parameters(root)  # torch's checkpoint_wrapper gives other names than the paths
    return {name: each for name, each in named if not is_ignored(each) and each not in listed}


def managed_buffers(root: nn.Module) -> dict[str, torch.Tensor]:
    names = own_names(root)
    return {name: buffer for name, buffer in root.named_buffers() if name not in names}
