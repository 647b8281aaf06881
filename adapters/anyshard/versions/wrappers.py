"""Where torch and fairscale keep their own wrappers. A class that nobody has imported has no instances."""

from __future__ import annotations

import sys

_CLASSES = (
    ("torch.nn.parallel.distributed", "DistributedDataParallel"),
    ("torch.nn.parallel.data_parallel", "DataParallel"),
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel"),
    ("torch.distributed.fsdp", "FSDPModule"),
    ("torch.distributed._composable.fsdp", "FSDPModule"),
    ("fairscale.nn.data_parallel.fully_sharded_data_parallel", "FullyShardedDataParallel"),
)


def wrapper_name(module: object) -> str | None:
    """That of the wrapper which `module` is, if any."""
    for path, name in _CLASSES:
        package = sys.modules.get(path)
        if package is not None and isinstance(module, vars(package).get(name, ())):
            return name
    return None
