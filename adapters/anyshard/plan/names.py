"""The names of the plain model, which torch's wrappers add parts to."""

from __future__ import annotations

from torch import nn

#: Under these, the wrappers for recomputation, compiling and FSDP1 keep their one child.
WRAPPED = ("_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module")


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPED)


def unwrapped(module: nn.Module) -> nn.Module:
    return next((unwrapped(child) for name, child in module.named_children() if name in WRAPPED), module)


def drop_wrappers(root: nn.Module) -> nn.Module:
    """In place."""
    root = unwrapped(root)
    root._modules.update({name: drop_wrappers(child) for name, child in root._modules.items() if child is not None})
    return root
