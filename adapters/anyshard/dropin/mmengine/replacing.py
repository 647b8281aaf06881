"""Makes the code that would replicate a model build a sharded one."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NoReturn

from anyshard.dropin.installation import Installation
from anyshard.dropin.mmengine import runners
from anyshard.dropin.openmmlab.launching import join_torchrun
from anyshard.dropin.openmmlab.options import check_installed_options, split_options
from anyshard.dropin.openmmlab.wrapper import ddp_keywords, take_over
from anyshard.errors import ShardingError
from anyshard.patching import Patches


def _patch(patches: Patches) -> None:
    options = dict(INSTALLATION.options)
    patches.after_import("mmengine.model", functools.partial(_replace_wrappers, patches, options))
    patches.after_import("mmengine.dist.utils", lambda m: patches.wrap(m, "_init_dist_pytorch", join_torchrun))
    if split_options(options)[0] == "sharded":
        patches.after_import("mmengine._strategy", lambda m: patches.wrap(m.DDPStrategy, "_wrap_model", _refuse))
    runners.support()


def _replace_wrappers(patches: Patches, options: Mapping[str, Any], models: Any) -> None:
    from anyshard.dropin.mmengine.wrappers import InPlaceOfDDP, MMShardedModel

    def joint(module: Any, detect_anomalous_params: bool = False, **kwargs: Any) -> dict[str, Any]:
        return {**ddp_keywords(module, **kwargs), "detect_anomalous_params": detect_anomalous_params}

    def separate(
        module: Any, broadcast_buffers: bool = False, find_unused_parameters: bool = False, **kwargs: Any
    ) -> Any:
        kwargs.update(broadcast_buffers=broadcast_buffers, find_unused_parameters=find_unused_parameters)
        return ddp_keywords(module, **kwargs)

    take_over(patches, models.MMDistributedDataParallel, InPlaceOfDDP, joint, options)
    take_over(patches, models.MMSeparateDistributedDataParallel, MMShardedModel, separate, options)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise ShardingError(
        "FlexibleRunner saves through its strategy, which needs checkpoint_format='stock'. Use mmengine's Runner, or "
        "drop that option."
    )


INSTALLATION = Installation(_patch, check_installed_options, runners.PATCHES)
