"""What the drop-ins for torch's three wrappers share in telling their calls from those of the real ones."""

from __future__ import annotations

from typing import Any

from anyshard.backends.wrapping import FlatModule
from anyshard.config import ShardConfig


class LikeItsBase(type):
    """Code that has changed its import still finds the wrappers that a library has made with torch's own class."""

    def __instancecheck__(cls, instance: object) -> bool:
        is_ours = not any(isinstance(base, LikeItsBase) for base in cls.__bases__)
        return isinstance(instance, cls.__bases__) if is_ours else super().__instancecheck__(instance)


def is_a_backends(module: object) -> bool:
    """Our backends wrap only this class, and need torch's real wrappers for it."""
    return isinstance(module, FlatModule)


def split_keywords(keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of torch's wrapper, and the options of ours. Where both have a name, it means the same."""
    shared = {"process_group", "mesh", "find_unused_parameters", "limit_all_gathers", "broadcast_buffers"}
    ours = vars(ShardConfig()).keys() - shared
    return {k: v for k, v in keywords.items() if k not in ours}, {k: v for k, v in keywords.items() if k in ours}
