"""Makes the code that would build `MMDistributedDataParallel` build a sharded model."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from anyshard.dropin.installation import Installation
from anyshard.dropin.mmcv import runners
from anyshard.dropin.openmmlab.launching import join_torchrun
from anyshard.dropin.openmmlab.options import check_installed_options
from anyshard.dropin.openmmlab.wrapper import ddp_keywords, take_over
from anyshard.patching import Function, Patches


def _patch(patches: Patches) -> None:
    options = dict(INSTALLATION.options)
    patches.after_import("mmcv.parallel", functools.partial(_replace_wrapper, patches, options))
    patches.after_import("mmcv.runner.dist_utils", lambda m: patches.wrap(m, "_init_dist_pytorch", join_torchrun))
    patches.after_import("mmcls.utils.distribution", lambda m: patches.wrap(m, "wrap_distributed_model", _wrap_mmcls))
    runners.support()


def _replace_wrapper(patches: Patches, options: Mapping[str, Any], parallel: Any) -> None:
    from anyshard.dropin.mmcv.wrappers import FSDP2Wrapper, MMShardedModel

    def register(stock: Function, registry: Any, module: Any, module_name: Any = None, force: bool = False) -> None:
        """A code base that has an FSDP2Wrapper of its own must still import."""
        is_ours = registry.module_dict.get(getattr(module, "__name__", None)) is FSDP2Wrapper
        stock(registry, module, module_name, force or is_ours)

    patches.wrap(type(parallel.MODULE_WRAPPERS), "_register_module", register)
    take_over(patches, parallel.MMDistributedDataParallel, MMShardedModel, ddp_keywords, options)


def _wrap_mmcls(stock: Function, model: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> Any:
    """The stock function refuses the CPU, and first moves the whole model to the GPU."""
    from mmcv.parallel import MMDistributedDataParallel

    if device not in ("cpu", "cuda"):
        return stock(model, device, *args, **kwargs)
    device_ids = [torch.cuda.current_device()] if device == "cuda" else None
    return MMDistributedDataParallel(model, *args, device_ids=device_ids, **kwargs)


INSTALLATION = Installation(_patch, check_installed_options, runners.PATCHES)
