"""Serves a stand-in under torch's own names."""

from __future__ import annotations

from typing import Any, Callable

from anyshard.backends import registry
from anyshard.backends.wrapping import FlatModule
from anyshard.config import ShardConfig
from anyshard.dropin.interop.other_wrappers import guard_other_wrappers
from anyshard.patching import Patches


class Installation:
    def __init__(self, patch: Callable[[Patches], None]) -> None:
        self._patch, self._patches = patch, Patches()
        #: They override what a script's own arguments say.
        self.options: dict[str, Any] = {}

    def install(self, backend: str = "auto", **options: Any) -> None:
        """From now on torch's own names give this drop-in, which runs with these `ShardConfig` options."""
        self.uninstall()
        registry.find(ShardConfig(backend=backend, **options).backend)
        self.options.update(options, backend=backend)
        guard_other_wrappers()  # first, so that it guards what is left of torch's
        self._patch(self._patches)

    def uninstall(self) -> None:
        """Undo `install`. The models that it has sharded stay so."""
        self.options.clear()
        self._patches.undo()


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
    ours = vars(ShardConfig()).keys() - {"process_group", "mesh", "find_unused_parameters", "limit_all_gathers"}
    return {k: v for k, v in keywords.items() if k not in ours}, {k: v for k, v in keywords.items() if k in ours}
